"""YOLOv9t in the form that Ultralytics ships: without the auxiliary branch (PGI) of its authors' training.

"YOLOv9: Learning What You Want to Learn Using Programmable Gradient Information" (Wang et al., 2024).
"""

from collections.abc import Sequence
from functools import partial

from torch import nn

from rsablate.models.blocks import SPPF, C2f, Conv, RepNCSPELAN, make_strided_conv
from rsablate.models.blueprint import Blueprint, NeckPlan, StagePlan, get_neck_input_channels, set_revision
from rsablate.models.downsamplers.adown import AConv
from rsablate.models.heads import AnchorFreeHead


def _make_elan1(in_channels: int, out_channels: int) -> C2f:
    """Return `RepNCSPELAN` with a 3×3 convolution as each unit."""
    return C2f(in_channels, out_channels, 2, False, make_unit=lambda channels: Conv(channels, channels, 3))


def _get_down_width(fine_width: int, coarse_width: int) -> int:
    return coarse_width // 2


@set_revision(1)
def yolov9(widths: Sequence[int], neck_widths: Sequence[int], depth: int) -> Blueprint:
    """Return the blueprint of YOLOv9 at size t or s.

    Args:
        widths: channel counts of stages 1 to 5.
        neck_widths: channel count of each neck level, finest first.
        depth: bottleneck count of each of the two units in a block.
    """
    if len(widths) != 5:
        raise ValueError(f"widths needs 5 entries, one per stage, not {len(widths)}")
    first, second, *coarse_widths = widths
    block = partial(RepNCSPELAN, depth=depth)
    stages = [
        StagePlan(make_strided_conv, first, nn.Identity, first),
        StagePlan(make_strided_conv, second, _make_elan1, second),
        *(StagePlan(AConv, width, block, width, depth) for width in coarse_widths),
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=nn.SiLU,
        block=block,
        down=AConv,
        depth=depth,
        residual=True,
        down_width=_get_down_width,
    )
    return Blueprint(stages, SPPF, neck, AnchorFreeHead)
