"""AFPN, in its authors' form for YOLOv5, extended to any number of levels.

"AFPN: Asymptotic Feature Pyramid Network for Object Detection" (Yang et al., 2023).
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.builder import get_current_builder
from rsablate.models.necks.nodes import NodeBuilder

WIDTH_DIVISOR = 4
WEIGHT_CHANNELS = 8
RESIDUAL_UNIT_COUNT = 3


class Resampler(Conv):
    """Map to `out_channels` at a level that is `level_offset` coarser, or finer if that is negative."""

    def __init__(
        self, in_channels: int, out_channels: int, level_offset: int, activation: Activation
    ) -> None:
        stride = 2 ** max(level_offset, 0)
        super().__init__(in_channels, out_channels, stride, stride, activation=activation)
        self.conv.padding, self.scale = (0, 0), 2 ** max(-level_offset, 0)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        # CUDA autocast interpolates in float32.
        return F.interpolate(x, scale_factor=self.scale, mode="bilinear").to(x.dtype) if self.scale > 1 else x


class ResidualUnit(nn.Module):
    """ResNet's basic block: two 3×3 convolutions, with the last activation after the sum."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.body = nn.Sequential(
            Conv(channels, channels, 3, activation=activation),
            Conv(channels, channels, 3, activation=nn.Identity),
        )
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.body(x))


class AdaptiveFusion(nn.Module):
    """Resample maps with `widths` channels to the one at `index`, and mix them by a softmax at each pixel."""

    def __init__(self, widths: Sequence[int], index: int, activation: Activation) -> None:
        super().__init__()
        width = widths[index]
        self.resamplers = nn.ModuleList(
            nn.Identity() if source == index else Resampler(count, width, index - source, activation)
            for source, count in enumerate(widths)
        )
        self.compressors = nn.ModuleList(Conv(width, WEIGHT_CHANNELS, activation=activation) for _ in widths)
        self.logits = nn.Conv2d(WEIGHT_CHANNELS * len(widths), len(widths), 1)
        self.refine = nn.Sequential(
            Conv(width, width, 3, activation=activation),
            *(ResidualUnit(width, activation) for _ in range(RESIDUAL_UNIT_COUNT)),
        )

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        maps = [resampler(x) for resampler, x in zip(self.resamplers, maps, strict=True)]
        compressed = torch.cat(
            [compressor(x) for compressor, x in zip(self.compressors, maps, strict=True)], 1
        )
        weights = self.logits(compressed).softmax(1).to(compressed.dtype).split(1, 1)
        first, *others = (x * weight for x, weight in zip(maps, weights, strict=True))
        return self.refine(sum(others, first))


class AFPN(nn.Module):
    """Fuse the two finest levels, then add one coarser level in each round. It has no block or upsampler."""

    revision = 1

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer) -> None:
        super().__init__()
        builder, keys = get_current_builder(), [f"p{level}" for level in plan.levels]
        self.out_channels = list(plan.widths)
        widths = [count // WIDTH_DIVISOR for count in plan.widths]
        self.entries, self.rounds, self.exits = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        for key, in_channels, width, out_channels in zip(
            keys, plan.channels, widths, plan.widths, strict=True
        ):
            project = NodeBuilder(plan, f"neck.{key}").build_projection
            self.entries[key] = nn.Sequential(
                project("lateral", in_channels, width), project("reduce", width, width)
            )
            self.exits[key] = nn.Sequential(
                project("widen", width, out_channels), builder.build_insertions(f"neck.{key}", out_channels)
            )
        make_fusion = partial(AdaptiveFusion, activation=plan.activation)
        for count, last_key in enumerate(keys[1:], start=2):
            self.rounds[last_key] = nn.ModuleDict(
                {
                    key: builder.build_part(
                        f"neck.{key}", f"fusion_to_{last_key}", make_fusion, widths[:count], index
                    )
                    for index, key in enumerate(keys[:count])
                }
            )

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        maps = [entry(x) for entry, x in zip(self.entries.values(), features, strict=True)]
        for count, fusions in enumerate(self.rounds.values(), start=2):
            maps[:count] = [fusion(maps[:count]) for fusion in fusions.children()]
        return [layer(x) for layer, x in zip(self.exits.values(), maps, strict=True)]
