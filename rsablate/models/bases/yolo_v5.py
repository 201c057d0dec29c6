"""YOLOv5 (Jocher, 2020), in its layout since release 6.0. It has no paper."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from rsablate.models.blocks import (
    C3,
    SPPF,
    Conv,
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
from rsablate.models.heads import AnchorFreeHead, AnchorHead


@set_revision(1)
def yolov5(
    widths: Sequence[int],
    depths: Sequence[int],
    neck_widths: Sequence[int],
    neck_depth: int,
    anchors: Anchors | None,
) -> Blueprint:
    """Return the blueprint of YOLOv5, or without `anchors` of YOLOv5u. See `yolov8` for the arguments."""
    stages = [
        StagePlan(partial(Conv, kernel=6, stride=2), widths[0], nn.Identity, widths[0]),
        *(
            StagePlan(make_strided_conv, width, partial(C3, depth=depth, residual=True), width, depth)
            for width, depth in zip(widths[1:], depths, strict=True)
        ),
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=nn.SiLU,
        block=partial(C3, depth=neck_depth, residual=False),
        down=make_strided_conv,
        depth=neck_depth,
        reduce=Conv,
        joins_reduced=True,
    )
    head = partial(AnchorHead, anchors=anchors) if anchors else AnchorFreeHead
    return Blueprint(stages, SPPF, neck, head, anchors)
