"""YOLOv8 (Jocher et al., 2023). It has no paper."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from rsablate.models.blocks import (
    C2,
    SPPF,
    C2f,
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


@set_revision(1)
def yolov8(
    widths: Sequence[int], depths: Sequence[int], neck_widths: Sequence[int], neck_depth: int
) -> Blueprint:
    """Return the blueprint of YOLOv8.

    Args:
        widths: channel counts of stages 1 to 5.
        depths: bottleneck counts of stages 2 to 5.
        neck_widths: channel count of each neck level, finest first.
        neck_depth: bottleneck count of each fusion block.
    """
    blocks: list[Layer] = [nn.Identity, *(partial(C2f, depth=depth, residual=True) for depth in depths)]
    stages = [
        StagePlan(make_strided_conv, width, block, width, depth)
        for width, block, depth in zip(widths, blocks, [0, *depths], strict=True)
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=nn.SiLU,
        block=partial(C2f, depth=neck_depth, residual=False),
        down=make_strided_conv,
        depth=neck_depth,
        p6_block=partial(C2, depth=neck_depth),
    )
    return Blueprint(stages, SPPF, neck, AnchorFreeHead)
