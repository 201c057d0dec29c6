"""YOLOv6 in the form that Ultralytics ships: no RepVGG blocks, and YOLOv8's head.

"YOLOv6: A Single-Stage Object Detection Framework for Industrial Applications" (Li et al., 2022).
"""

from collections.abc import Sequence
from functools import partial

from torch import nn

from rsablate.models.blocks import (
    SPPF,
    Conv,
    make_strided_conv,
)
from rsablate.models.blueprint import (
    Blueprint,
    Layer,
    NeckPlan,
    StagePlan,
    get_neck_input_channels,
    set_revision,
)
from rsablate.models.heads import AnchorFreeHead
from rsablate.models.upsamplers import Transposed

_make_relu_conv = partial(Conv, activation=nn.ReLU)
_make_relu_downsampler = partial(make_strided_conv, activation=nn.ReLU)


def _make_conv_stack(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
    return nn.Sequential(
        *(_make_relu_conv(out_channels if i else in_channels, out_channels, 3) for i in range(depth))
    )


@set_revision(1)
def yolov6(
    widths: Sequence[int], depths: Sequence[int], neck_widths: Sequence[int], neck_depth: int
) -> Blueprint:
    """Return the blueprint of YOLOv6. The arguments are those of `yolov8`; depths count convolutions."""
    blocks: list[Layer] = [nn.Identity, *(partial(_make_conv_stack, depth=depth) for depth in depths)]
    stages = [
        StagePlan(
            _make_relu_downsampler, width, block, width, max(1, depth // 2)
        )  # two convolutions per bottleneck
        for width, block, depth in zip(widths, blocks, [0, *depths], strict=True)
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=nn.ReLU,
        block=partial(_make_conv_stack, depth=neck_depth),
        down=_make_relu_downsampler,
        reduce=_make_relu_conv,
        joins_reduced=True,
    )
    pool = partial(SPPF, activation=nn.ReLU)
    return Blueprint(stages, pool, neck, partial(AnchorFreeHead, activation=nn.ReLU), upsampler=Transposed)
