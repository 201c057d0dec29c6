"""YOLO11 (Jocher and Qiu, 2024), and YOLO12 and YOLO26, which derive from it.

"YOLOv12: Attention-Centric Real-Time Object Detectors" (Tian et al., 2025).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from rsablate.models.attention.psa import AttentionLayer, SelfAttention, make_pool_attention
from rsablate.models.blocks import (
    SPPF,
    C2f,
    C3k2,
    Conv,
    build_bottleneck,
    build_narrow_bottleneck,
    make_c3k,
    make_strided_conv,
)
from rsablate.models.blueprint import Blueprint, NeckPlan, StagePlan, get_neck_input_channels, set_revision
from rsablate.models.heads import DepthwiseHead, DualHead

# The neck stages that have the block of the coarsest level.
COARSE_STAGES = ("bottom_up.p5", "bottom_up.p6")

_make_nested_c3k2 = partial(C3k2, nested=True)


@set_revision(1)
def yolo11(widths: Sequence[int], neck_widths: Sequence[int]) -> Blueprint:
    """Return the blueprint of YOLO11 at size n or s.

    Args:
        widths: channel counts of stages 1 to 5. The blocks of stages 2 and 3 output twice as many.
        neck_widths: channel count of each neck level, finest first.
    """
    if len(widths) != 5:
        raise ValueError(f"widths needs 5 entries, one per stage, not {len(widths)}")
    first, second, third, *coarse_widths = widths
    stages = [
        StagePlan(make_strided_conv, first, nn.Identity, first),
        *(
            StagePlan(make_strided_conv, width, partial(C3k2, expansion=0.25), 2 * width)
            for width in (second, third)
        ),
        *(StagePlan(make_strided_conv, width, _make_nested_c3k2, width) for width in coarse_widths),
    ]
    neck = NeckPlan(
        channels=get_neck_input_channels(stages, widths[-1], len(neck_widths)),
        widths=neck_widths,
        activation=nn.SiLU,
        block=C3k2,
        down=make_strided_conv,
        residual=True,
        stage_blocks=dict.fromkeys(COARSE_STAGES, _make_nested_c3k2),
    )
    return Blueprint(stages, SPPF, neck, DepthwiseHead, after_pool=make_pool_attention)


class A2C2f(nn.Module):
    """YOLO12's block: project to half of `out_channels`, chain `depth` units, and concatenate all."""

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, make_unit: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        half = out_channels // 2
        self.split = Conv(in_channels, half)
        self.chain = nn.ModuleList(make_unit(half) for _ in range(depth))
        self.join = Conv((1 + depth) * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.split(x)]
        for unit in self.chain:
            maps.append(unit(maps[-1]))
        return self.join(torch.cat(maps, 1))


class AreaAttentionUnit(nn.Sequential):
    """Two transformer layers, whose attention is restricted to `areas` horizontal bands."""

    def __init__(self, channels: int, areas: int) -> None:
        make_attention = partial(
            SelfAttention, channels, head_channels=32, key_ratio=1, kernel=7, areas=areas
        )
        super().__init__(*(AttentionLayer(channels, make_attention()) for _ in range(2)))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.02)


def _build_area_unit(channels: int, areas: int) -> nn.Module:
    default = partial(AreaAttentionUnit, channels, areas)
    return build_bottleneck(channels, channels, 3, residual=True, default=default)


@set_revision(1)
def yolo12(widths: Sequence[int], neck_widths: Sequence[int]) -> Blueprint:
    """Return the blueprint of YOLO12 at size n or s. The arguments are those of `yolo11`."""
    base = yolo11(widths, neck_widths)
    attention_stages = [
        replace(
            stage, block=partial(A2C2f, depth=2, make_unit=partial(_build_area_unit, areas=areas)), depth=2
        )
        for stage, areas in zip(base.stages[3:], (4, 1), strict=True)
    ]
    neck = replace(base.neck, block=partial(A2C2f, depth=1, make_unit=make_c3k))
    return Blueprint([*base.stages[:3], *attention_stages], None, neck, DepthwiseHead)


class ResidualSPPF(SPPF):
    """YOLO26's pyramid pooling: no activation before the pools, and a shortcut if the channels are equal."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels)
        self[0].activation = nn.Identity()
        self.residual = in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return x + y if self.residual else y


def _build_attention_unit(channels: int) -> nn.Sequential:
    return nn.Sequential(build_narrow_bottleneck(channels), AttentionLayer(channels))


@set_revision(1)
def yolo26(widths: Sequence[int], neck_widths: Sequence[int]) -> Blueprint:
    """Return the blueprint of YOLO26 at size n or s. The arguments are those of `yolo11`."""
    base = yolo11(widths, neck_widths)
    attention_block = partial(C2f, depth=1, residual=True, make_unit=_build_attention_unit)
    neck = replace(
        base.neck, block=_make_nested_c3k2, stage_blocks=dict.fromkeys(COARSE_STAGES, attention_block)
    )
    return replace(base, pool=ResidualSPPF, neck=neck, head=partial(DualHead, bins=False))
