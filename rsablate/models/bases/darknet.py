"""The Darknet base models.

"YOLOv3: An Incremental Improvement" (Redmon and Farhadi, 2018).
"YOLOv4: Optimal Speed and Accuracy of Object Detection" (Bochkovskiy et al., 2020).
"""

from collections.abc import Sequence
from functools import partial

from torch import nn

from rsablate.models.blocks import (
    Activation,
    Conv,
    CrossStage,
    PoolPyramid,
    build_bottleneck,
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

# The channels and residual units of stages 1 to 5.
DARKNET_53 = ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))


def _make_stem(in_channels: int, out_channels: int, activation: Activation) -> nn.Sequential:
    half = out_channels // 2
    return nn.Sequential(
        Conv(in_channels, half, 3, activation=activation), make_strided_conv(half, out_channels, activation)
    )


def _make_conv_stack(
    in_channels: int, out_channels: int, activation: Activation, pairs: int = 2
) -> nn.Sequential:
    """Return a 1×1 convolution, then `pairs` pairs of a 3×3 one to twice the channels and a 1×1 one."""
    layers = nn.Sequential(Conv(in_channels, out_channels, activation=activation))
    for _ in range(pairs):
        layers.append(Conv(out_channels, 2 * out_channels, 3, activation=activation))
        layers.append(Conv(2 * out_channels, out_channels, activation=activation))
    return layers


def _make_residual_stage(in_channels: int, out_channels: int, units: int) -> nn.Sequential:
    make_unit = partial(
        build_bottleneck, out_channels, out_channels // 2, 1, residual=True, activation=leaky_relu
    )
    return nn.Sequential(*(make_unit() for _ in range(units)))


@set_revision(1)
def yolov3(neck_widths: Sequence[int], anchors: Anchors) -> Blueprint:
    """Return the blueprint of YOLOv3. `neck_widths` and `anchors` have one entry per level, finest first."""
    stages = [
        StagePlan(
            partial(make_strided_conv if index else _make_stem, activation=leaky_relu),
            width,
            partial(_make_residual_stage, units=units),
            width,
            units,
        )
        for index, (width, units) in enumerate(DARKNET_53)
    ]
    make_five_convs = partial(_make_conv_stack, activation=leaky_relu)
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, neck_widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=leaky_relu,
        block=make_five_convs,
        down=None,
        reduce=partial(Conv, activation=leaky_relu),
        widen=partial(Conv, kernel=3, activation=leaky_relu),
    )
    # There is no pyramid pooling: five convolutions follow the last stage instead.
    return Blueprint(stages, make_five_convs, neck, partial(AnchorHead, anchors=anchors), anchors)


def _make_csp_stage(in_channels: int, out_channels: int, hidden: int, units: int) -> CrossStage:
    make_unit = partial(build_bottleneck, hidden, out_channels // 2, 1, residual=True, activation=nn.Mish)
    body = [*(make_unit() for _ in range(units)), Conv(hidden, hidden, activation=nn.Mish)]
    return CrossStage(in_channels, out_channels, hidden, body, nn.Mish)


def _make_spp(in_channels: int, out_channels: int) -> nn.Sequential:
    make_three_convs = partial(_make_conv_stack, activation=leaky_relu, pairs=1)
    return nn.Sequential(
        make_three_convs(in_channels, out_channels),
        PoolPyramid(),
        make_three_convs(4 * out_channels, out_channels),
    )


@set_revision(1)
def yolov4(neck_widths: Sequence[int], anchors: Anchors) -> Blueprint:
    """Return the blueprint of YOLOv4. `neck_widths` and `anchors` have one entry per level, finest first."""
    stages = [
        StagePlan(
            partial(make_strided_conv if index else _make_stem, activation=nn.Mish),
            width,
            partial(_make_csp_stage, hidden=width // 2 if index else width, units=units),
            width,
            units,
            nn.Mish,
        )
        for index, (width, units) in enumerate(DARKNET_53)
    ]
    conv = partial(Conv, activation=leaky_relu)
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, 512, len(neck_widths)),
        widths=neck_widths,
        activation=leaky_relu,
        block=partial(_make_conv_stack, activation=leaky_relu),
        down=partial(make_strided_conv, activation=leaky_relu),
        reduce=conv,
        lateral=conv,
        widen=partial(conv, kernel=3),
        down_widens=True,
    )
    return Blueprint(stages, _make_spp, neck, partial(AnchorHead, anchors=anchors), anchors)
