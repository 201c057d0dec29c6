"""The neck of ASF-YOLO.

"ASF-YOLO: A Novel YOLO Model with Attentional Scale Sequence Fusion for Cell Instance Segmentation"
(Kang et al., 2024).
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.attention import CoordinateAttention, EfficientChannelAttention
from rsablate.models.blocks import Activation, Conv, leaky_relu
from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.builder import get_current_builder
from rsablate.models.necks.nodes import NodeBuilder, get_finer_channels


class ScaleSequenceFusion(nn.Module):
    """SSFF: enlarge every map to the finest, apply one shared 1×1 convolution, and take the maximum."""

    def __init__(self, channels: Sequence[int], width: int, activation: Activation) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Identity() if index == 0 and count == width else Conv(count, width, activation=activation)
            for index, count in enumerate(channels)
        )
        self.shared = nn.Sequential(Conv(width, width, activation=nn.Identity), leaky_relu())

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        enlarged = [
            F.interpolate(projection(x), scale_factor=2**index) if index else projection(x)
            for index, (projection, x) in enumerate(zip(self.projections, maps, strict=True))
        ]
        # Stacking along the batch axis pools the normalisation statistics, as the paper's 3-D layers do.
        first, *others = self.shared(torch.cat(enlarged)).unflatten(0, (len(maps), -1)).unbind()
        for other in others:
            first = torch.maximum(first, other)
        return first


class ChannelPositionAttention(nn.Module):
    """CPAM: coordinate attention, with ReLU and without biases, of ECA(`x`) + `scale_sequence`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(1, channels // 16)
        self.channel_gate = EfficientChannelAttention(channels)
        self.position_gate = gate = CoordinateAttention(channels)
        gate.add_module("squeeze", nn.Sequential(Conv(channels, hidden, activation=nn.Identity), nn.ReLU()))
        gate.row_gate = nn.Conv2d(hidden, channels, 1, bias=False)
        gate.column_gate = nn.Conv2d(hidden, channels, 1, bias=False)

    def forward(self, x: Tensor, scale_sequence: Tensor) -> Tensor:
        return self.position_gate(self.channel_gate(x) + scale_sequence)


class ASF(nn.Module):
    """A PAN whose top-down nodes join three levels, with SSFF and CPAM on the finest output."""

    revision = 1
    reads_stage_maps = True

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer) -> None:
        super().__init__()
        self.levels, self.out_channels = plan.levels, list(plan.widths)
        widths = dict(zip(self.levels, plan.widths, strict=True))
        self.top_down, self.bottom_up = nn.ModuleDict(), nn.ModuleDict()
        coarse_channels = plan.channels[-1]
        for level in reversed(self.levels[:-1]):
            node, width = NodeBuilder(plan, f"top_down.p{level}"), widths[level]
            self.top_down[f"p{level}"] = nn.ModuleDict(
                {
                    "reduce": node.build_projection("reduce", coarse_channels, width),
                    "upsampler": node.build_upsampler(upsampler, width),
                    "finer": node.build_projection("lateral", get_finer_channels(plan, level), width),
                    "fusion": node.build_fusion(2 * width + plan.stage_channels[level], width),
                }
            )
            coarse_channels = width
        for level in self.levels[1:]:
            node, finer_width = NodeBuilder(plan, f"bottom_up.p{level}"), widths[level - 1]
            self.bottom_up[f"p{level}"] = nn.ModuleDict(
                {
                    "downsampler": node.build_downsampler(finer_width, finer_width),
                    "fusion": node.build_fusion(2 * finer_width, widths[level]),
                }
            )
        build_part, stage, width = get_current_builder().build_part, f"neck.p{self.levels[0]}", plan.widths[0]
        channels = [plan.stage_channels[level] for level in self.levels]
        self.scale_sequence = build_part(
            stage, "scale_sequence", ScaleSequenceFusion, channels, width, plan.activation
        )
        self.output_gate = build_part(stage, "output_gate", ChannelPositionAttention, width)

    def forward(self, features: Sequence[Tensor], stage_maps: Mapping[int, Tensor]) -> list[Tensor]:
        x, reduced = features[-1], {}
        for level in reversed(self.levels[:-1]):
            reduce, upsampler, finer, fusion = self.top_down[f"p{level}"].children()
            reduced[level + 1], fine = reduce(x), finer(stage_maps[level - 1])
            pooled = F.max_pool2d(fine, 2) + F.avg_pool2d(fine, 2)
            x = fusion(torch.cat([pooled, stage_maps[level], upsampler(reduced[level + 1])], 1))
        outputs = [self.output_gate(x, self.scale_sequence([stage_maps[level] for level in self.levels]))]
        for level in self.levels[1:]:
            downsampler, fusion = self.bottom_up[f"p{level}"].children()
            x = fusion(torch.cat([downsampler(x), reduced[level]], 1))
            outputs.append(x)
        return outputs
