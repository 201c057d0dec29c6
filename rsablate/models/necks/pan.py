"""The base model's default neck.

"Path Aggregation Network for Instance Segmentation" (Liu et al., 2018).
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.builder import ModuleBuilder, get_current_builder


class Concat(nn.Module):
    """Concatenate a list of maps along the channel axis."""

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(maps), 1)


class TopDownStep(nn.ModuleDict):
    def forward(self, coarse: Tensor, fine: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coarse map after `reduce`, and the fused map at the fine level."""
        reduced = self["reduce"](coarse)
        joined = self["join"]([self["upsampler"](reduced), self["lateral"](fine)])
        return reduced, self["inserted"](self["block"](joined))


class BottomUpStep(nn.ModuleDict):
    def forward(self, fine: Tensor, *coarse: Tensor) -> Tensor:
        """Return the fused map at the coarse level."""
        return self["inserted"](self["block"](self["join"]([self["down"](fine), *coarse])))


class PathAggregation(nn.Module):
    """A top-down path, then a bottom-up path if the base model has one.

    A subclass overrides the `make_*` methods. Parts are stored by level and have separate random streams,
    so the parts that it does not override keep their weight keys and initial weights.

    Args:
        plan: the base model's channel counts and layer factories.
        upsampler: builds the chosen upsampler from a channel count.
    """

    revision = 1
    skip_levels: tuple[str, ...] = ()  # the bottom-up nodes, such as "p4", that also join the neck's input

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer) -> None:
        super().__init__()
        self.plan = plan
        self.levels = [f"p{level}" for level in plan.levels]
        self.top_down, self.bottom_up, self.widen = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        builder = get_current_builder()
        channels = self._build_top_down(builder, upsampler)
        if plan.down:
            self._build_bottom_up(builder, channels)
            channels = list(plan.widths)
        self.out_channels = [2 * width for width in channels] if plan.widen else channels
        for level, width, out_channels in zip(self.levels, channels, self.out_channels, strict=True):
            self.widen[level] = builder.build_part(f"widen.{level}", "widen", plan.widen, width, out_channels)

    def make_join(self, first_channels: int, second_channels: int) -> nn.Module:
        """Return a module that maps a list of two maps to one map with the sum of their channel counts."""
        return Concat()

    def make_top_down_block(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a fusion block of the top-down path, at stride 1."""
        return self.plan.get_block(get_current_builder().stage)(in_channels, out_channels)

    def make_down(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a downsampler of the bottom-up path, at stride 2."""
        return self.plan.get_down(get_current_builder().stage)(in_channels, out_channels)

    def make_bottom_up_block(self, in_channels: int, out_channels: int) -> nn.Module:
        """Return a fusion block of the bottom-up path, at stride 1."""
        return self.plan.get_block(get_current_builder().stage)(in_channels, out_channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Map one (B, C, H, W) map per level, finest first, to maps with `out_channels` channels."""
        maps = list(features)
        for index in reversed(range(len(maps) - 1)):
            reduced, maps[index] = self.top_down[self.levels[index]](maps[index + 1], maps[index])
            if self.plan.joins_reduced:
                maps[index + 1] = reduced
        for index, step in enumerate(self.bottom_up.values(), start=1):
            skipped = [features[index]] if self.levels[index] in self.skip_levels else []
            maps[index] = step(maps[index - 1], maps[index], *skipped)
        return [widen(x) for widen, x in zip(self.widen.values(), maps, strict=True)]

    def _build_top_down(self, builder: ModuleBuilder, upsampler: ChannelLayer) -> list[int]:
        """Build the top-down path, and return its output channel count at each level."""
        plan, channels = self.plan, list(self.plan.channels)
        for index in reversed(range(len(channels) - 1)):
            level, width = self.levels[index], plan.widths[index]
            coarse_channels = width if plan.reduce else channels[index + 1]
            fine_channels = width if plan.lateral else channels[index]
            stage = f"top_down.{level}"
            build_part = partial(builder.build_part, stage)
            step = self.top_down[level] = TopDownStep()
            step["reduce"] = build_part("reduce", plan.reduce, channels[index + 1], coarse_channels)
            # `upsampler` calls the builder itself, and a subclass may have wrapped it.
            with builder.enter_stage(stage, "upsampler"):
                step["upsampler"] = upsampler(coarse_channels)
            step["lateral"] = build_part("lateral", plan.lateral, channels[index], fine_channels)
            step["join"] = build_part("join", self.make_join, coarse_channels, fine_channels)
            step["block"] = build_part(
                "block", self.make_top_down_block, coarse_channels + fine_channels, width, **plan.block_hints
            )
            step["inserted"] = builder.build_insertions(stage, width)
            channels[index] = width
            if plan.joins_reduced:
                channels[index + 1] = coarse_channels
        return channels

    def _build_bottom_up(self, builder: ModuleBuilder, channels: Sequence[int]) -> None:
        widths = self.plan.widths
        for index, level in enumerate(self.levels[1:], start=1):
            down_channels = widths[index] if self.plan.down_widens else widths[index - 1]
            if self.plan.down_width:
                down_channels = self.plan.down_width(widths[index - 1], widths[index])
            stage = f"bottom_up.{level}"
            build_part = partial(builder.build_part, stage)
            step = self.bottom_up[level] = BottomUpStep()
            step["down"] = build_part("downsampler", self.make_down, widths[index - 1], down_channels)
            coarse_channels = channels[index] + (
                self.plan.channels[index] if level in self.skip_levels else 0
            )
            step["join"] = build_part("join", self.make_join, down_channels, coarse_channels)
            step["block"] = build_part(
                "block",
                self.make_bottom_up_block,
                down_channels + coarse_channels,
                widths[index],
                **self.plan.block_hints,
            )
            step["inserted"] = builder.build_insertions(stage, widths[index])
