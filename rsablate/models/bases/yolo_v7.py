"""YOLOv7 and YOLOv7-tiny.

"YOLOv7: Trainable Bag-of-Freebies Sets New State-of-the-Art for Real-Time Object Detectors"
(Wang et al., 2023).
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rsablate.models.blocks import (
    ELAN,
    Conv,
    CrossStage,
    ELANBlock,
    PoolPyramid,
    RepConv,
    leaky_relu,
    make_strided_conv,
)
from rsablate.models.blueprint import (
    Anchors,
    Blueprint,
    NeckPlan,
    StagePlan,
    get_neck_input_channels,
    set_revision,
)
from rsablate.models.heads import AnchorHead
from rsablate.models.pooling import SPPCSPC


class PoolAndStride(nn.Module):
    """Downsample by a strided convolution and by max pooling in parallel, and concatenate the results."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.strided = nn.Sequential(Conv(in_channels, half), make_strided_conv(half, half))
        self.pooled = nn.Sequential(nn.MaxPool2d(2), Conv(in_channels, half))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x)], 1)


def _make_stem(in_channels: int, out_channels: int) -> nn.Sequential:
    half = out_channels // 2
    return nn.Sequential(
        Conv(in_channels, half, 3), make_strided_conv(half, out_channels), Conv(out_channels, out_channels, 3)
    )


def _make_neck_elan(in_channels: int, out_channels: int) -> ELAN:
    return ELAN(in_channels, out_channels, hidden=out_channels, chain_channels=out_channels // 2, depth=4)


@set_revision(1)
def yolov7(neck_widths: Sequence[int], anchors: Anchors) -> Blueprint:
    """Return the blueprint of YOLOv7. `neck_widths` and `anchors` have one entry per level, finest first."""
    stages = [
        StagePlan(_make_stem, 64, nn.Identity, 64),
        StagePlan(make_strided_conv, 128, ELANBlock, 256),
        StagePlan(PoolAndStride, 256, ELANBlock, 512),
        StagePlan(PoolAndStride, 512, ELANBlock, 1024),
        StagePlan(PoolAndStride, 1024, ELANBlock, 1024),
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, 512, len(neck_widths)),
        widths=neck_widths,
        activation=nn.SiLU,
        block=_make_neck_elan,
        down=PoolAndStride,
        reduce=Conv,
        lateral=Conv,
        widen=RepConv,
        down_widens=True,
    )
    return Blueprint(stages, SPPCSPC, neck, partial(AnchorHead, anchors=anchors, implicit=True), anchors)


_make_leaky_conv = partial(Conv, activation=leaky_relu)
_make_leaky_downsampler = partial(make_strided_conv, activation=leaky_relu)


def _make_tiny_elan(in_channels: int, out_channels: int) -> ELAN:
    half = out_channels // 2
    return ELAN(in_channels, out_channels, hidden=half, chain_channels=half, depth=2, activation=leaky_relu)


def _make_tiny_sppcsp(in_channels: int, out_channels: int) -> CrossStage:
    body = [PoolPyramid(), _make_leaky_conv(4 * out_channels, out_channels)]
    return CrossStage(in_channels, out_channels, out_channels, body, leaky_relu)


def _make_max_pool(in_channels: int, out_channels: int) -> nn.MaxPool2d:
    return nn.MaxPool2d(2)


@set_revision(1)
def yolov7_tiny(neck_widths: Sequence[int], anchors: Anchors) -> Blueprint:
    """Return the blueprint of YOLOv7-tiny. The arguments are those of `yolov7`."""
    stages = [
        StagePlan(_make_leaky_downsampler, 32, nn.Identity, 32),
        StagePlan(_make_leaky_downsampler, 64, _make_tiny_elan, 64),
        *(
            StagePlan(_make_max_pool, width // 2, _make_tiny_elan, width, keeps_input_channels=True)
            for width in (128, 256, 512)
        ),
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, 256, len(neck_widths)),
        widths=neck_widths,
        activation=leaky_relu,
        block=_make_tiny_elan,
        down=_make_leaky_downsampler,
        reduce=_make_leaky_conv,
        lateral=_make_leaky_conv,
        widen=partial(_make_leaky_conv, kernel=3),
        down_widens=True,
    )
    return Blueprint(
        stages, _make_tiny_sppcsp, neck, partial(AnchorHead, anchors=anchors, implicit=True), anchors
    )
