"""YOLOv3 in the form that Ultralytics ships: SiLU, more 3×3 convolutions, and YOLOv8's head."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from rsablate.models.bases.darknet import DARKNET_53
from rsablate.models.blocks import Conv, build_bottleneck, make_strided_conv
from rsablate.models.blueprint import Blueprint, NeckPlan, StagePlan, get_neck_input_channels, set_revision
from rsablate.models.heads import AnchorFreeHead


def _make_stem(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        Conv(in_channels, out_channels // 2, 3), make_strided_conv(out_channels // 2, out_channels)
    )


def _make_residual_stage(in_channels: int, out_channels: int, units: int) -> nn.Sequential:
    return nn.Sequential(
        *(build_bottleneck(out_channels, out_channels // 2, 3, residual=True) for _ in range(units))
    )


def _make_five_convs(in_channels: int, out_channels: int, kernels: tuple[int, int]) -> nn.Sequential:
    """Return a 3×3 convolution, then for each of `kernels` a 3×3 one to twice the channels and one back."""
    layers = nn.Sequential(Conv(in_channels, out_channels, 3))
    for kernel in kernels:
        layers.extend([Conv(out_channels, 2 * out_channels, 3), Conv(2 * out_channels, out_channels, kernel)])
    return layers


@set_revision(1)
def yolov3u(neck_widths: Sequence[int]) -> Blueprint:
    """Return the blueprint of YOLOv3u. `neck_widths` has one entry per level, finest first."""
    stages = [
        StagePlan(
            make_strided_conv if index else _make_stem,
            width,
            partial(_make_residual_stage, units=units),
            width,
            units,
        )
        for index, (width, units) in enumerate(DARKNET_53)
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, neck_widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=nn.SiLU,
        block=partial(_make_five_convs, kernels=(3, 3)),
        down=None,
        reduce=Conv,
        widen=partial(Conv, kernel=3),
        stage_blocks={"top_down.p4": partial(_make_five_convs, kernels=(3, 1))},
    )
    # There is no pyramid pooling: five convolutions follow the last stage instead.
    return Blueprint(stages, partial(_make_five_convs, kernels=(1, 1)), neck, AnchorFreeHead)
