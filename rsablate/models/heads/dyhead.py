""" "Dynamic Head: Unifying Object Detection Heads with Attentions" (Dai et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blocks.deformable import DeformableConv, make_offset_conv
from rsablate.models.heads.anchor_free import AnchorFreeHead
from rsablate.models.heads.base import make_group_norm


class NormalizedDeformableConv(DeformableConv):
    """`DeformableConv`, then group normalisation."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__(channels, channels, stride)
        self.norm = make_group_norm(channels)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return self.norm(super().forward(x, offsets))


class DynamicBlock(nn.Module):
    """Attention over space, levels and channels. Maps a list of (B, channels, H, W), finest first."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = make_offset_conv(channels)
        self.same = NormalizedDeformableConv(channels)
        self.finer = NormalizedDeformableConv(channels, stride=2)
        self.coarser = NormalizedDeformableConv(channels)
        self.level_gate = nn.Linear(channels, 1)
        nn.init.normal_(self.level_gate.weight, std=0.01)
        nn.init.zeros_(self.level_gate.bias)
        hidden = max(1, channels // 4)
        self.coefficients = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, 4 * channels), nn.Hardsigmoid()
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [self._apply_dynamic_relu(self._fuse_neighbours(maps, index)) for index in range(len(maps))]

    def _fuse_neighbours(self, maps: Sequence[Tensor], index: int) -> Tensor:
        x = maps[index]
        offsets = self.offsets(x)
        terms = [self.same(x, offsets)]
        if index > 0:
            terms.append(self.finer(maps[index - 1], offsets))
        if index + 1 < len(maps):
            enlarged = F.interpolate(maps[index + 1], x.shape[2:], mode="bilinear", align_corners=True)
            terms.append(self.coarser(enlarged, offsets))
        gated = [
            term * F.hardsigmoid(self.level_gate(term.mean((2, 3))).relu())[..., None, None] for term in terms
        ]
        return sum(gated[1:], gated[0]) / len(terms)

    def _apply_dynamic_relu(self, x: Tensor) -> Tensor:
        coefficients = self.coefficients(x.mean((2, 3)))[..., None, None] - 0.5
        first_slope, first_shift, second_slope, second_shift = coefficients.chunk(4, 1)
        return torch.maximum((1 + 2 * first_slope) * x + first_shift, 2 * second_slope * x + second_shift)


class DynamicHead(AnchorFreeHead):
    """Project each level to the finest level's channel count, apply `depth` blocks, then YOLOv8's head."""

    revision = 1

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        activation: Activation = nn.SiLU,
        depth: int = 2,
    ) -> None:
        width = channels[0]
        super().__init__([width] * len(channels), strides, num_classes, activation)
        self.projections = self.build_level_modules(
            "projection", channels, lambda count, _: Conv(count, width, activation=activation)
        )
        self.blocks = nn.Sequential(*(DynamicBlock(width) for _ in range(depth)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        maps = [project(x) for project, x in zip(self.projections.values(), features, strict=True)]
        return super().forward(self.blocks(maps))
