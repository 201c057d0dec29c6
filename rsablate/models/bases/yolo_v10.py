""" "YOLOv10: Real-Time End-to-End Object Detection" (Wang et al., 2024)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.attention.psa import make_pool_attention
from rsablate.models.bases.yolo_11 import COARSE_STAGES
from rsablate.models.bases.yolo_v8 import yolov8
from rsablate.models.blocks import C2f, Conv, build_bottleneck
from rsablate.models.blueprint import Blueprint, set_revision
from rsablate.models.downsamplers.scdown import SCDown
from rsablate.models.heads import DualHead


class RepDepthwiseConv(nn.Module):
    """Parallel depthwise 7×7 and 3×3 convolutions that fold into one."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = Conv(channels, channels, 7, activation=nn.Identity, groups=channels)
        self.narrow: Conv | None = Conv(channels, channels, 3, activation=nn.Identity, groups=channels)
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.wide(x) if self.narrow is None else self.wide(x) + self.narrow(x))

    @torch.no_grad()
    def fold_for_inference(self) -> None:
        """Add the 3×3 branch to the 7×7 branch. Both must have folded their batch normalisation."""
        if self.narrow is not None:
            self.wide.conv.weight.add_(F.pad(self.narrow.conv.weight, (2, 2, 2, 2)))
            self.wide.conv.get_parameter("bias").add_(self.narrow.conv.get_parameter("bias"))
            self.narrow = None


class CompactInvertedBlock(nn.Module):
    """CIB: a residual inverted bottleneck between two depthwise convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            Conv(channels, channels, 3, groups=channels),
            Conv(channels, 2 * channels),
            RepDepthwiseConv(2 * channels),
            Conv(2 * channels, channels),
            Conv(channels, channels, 3, groups=channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def _build_cib(channels: int) -> nn.Module:
    default = partial(CompactInvertedBlock, channels)
    return build_bottleneck(channels, channels, 3, residual=True, default=default)


@set_revision(1)
def yolov10(
    widths: Sequence[int], depths: Sequence[int], neck_widths: Sequence[int], neck_depth: int
) -> Blueprint:
    """Return the blueprint of YOLOv10 at size n. The arguments are those of `yolov8`."""
    base = yolov8(widths, depths, neck_widths, neck_depth)
    cib_block = partial(C2f, depth=neck_depth, residual=True, make_unit=_build_cib)
    neck = replace(
        base.neck,
        stage_blocks=dict.fromkeys(COARSE_STAGES, cib_block),
        stage_downs=dict.fromkeys(COARSE_STAGES, SCDown),
        p6_block=None,
    )
    stages = [*base.stages[:3], *(replace(stage, down=SCDown) for stage in base.stages[3:])]
    return replace(base, stages=stages, neck=neck, head=DualHead, after_pool=make_pool_attention)
