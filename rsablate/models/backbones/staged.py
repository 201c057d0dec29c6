"""A base model's backbone: its stages, then pyramid pooling."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from rsablate.errors import UserError
from rsablate.models.blocks import Conv
from rsablate.models.blueprint import Blueprint, StagePlan
from rsablate.models.builder import ModuleBuilder
from rsablate.models.slots import BASE_STAGE_COUNT, get_stage_name

POOLING_STAGE = "pyramid_pooling"


class Backbone(nn.Module):
    """The stages of `blueprint`, built by `builder`.

    A `backbone` option is built as `Class(levels, **keys)`. It sets `out_channels`, the channel counts by
    level, and its `forward` returns a dict with the same keys. Stages above its last level are the model's.

    Attributes:
        body: the `backbone` option, or None.
        stages: `stages["stage3"]` has stride 8.
        pool: the pyramid pooling, which follows the last stage.
        after_pool: the model's module that follows the pooling, such as YOLO11's PSA.
        inserted: the modules, such as attention, that follow a stage or the pooling. They are stored apart
            from the stages, so inserting one renames no other weight.
        levels: the keys of the output.
        stage_channels: the channel count of each stage's output, by level.
        out_channels: the channel count of each output, finest first.
    """

    def __init__(self, blueprint: Blueprint, builder: ModuleBuilder) -> None:
        super().__init__()
        self.levels = blueprint.levels
        self.body = self._build_body(builder)
        self.stage_channels: dict[int, int] = dict(getattr(self.body, "out_channels", {}))
        inserted = {
            f"stage{level}": builder.build_insertions(get_stage_name(level), channels)
            for level, channels in self.stage_channels.items()
            if level in self.levels
        }
        self.stages = nn.ModuleDict()
        for level in range(max(self.stage_channels, default=0) + 1, self.levels[-1] + 1):
            plan = blueprint.stages[level - 1]
            self.stages[f"stage{level}"] = self._build_stage(builder, level, plan)
            inserted[f"stage{level}"] = builder.build_insertions(get_stage_name(level), plan.channels)
            self.stage_channels[level] = plan.channels
        channels = self.stage_channels[self.levels[-1]]
        # An option is built even in a model without pyramid pooling: the default is then never called.
        pool = blueprint.pool if blueprint.pool is not nn.Identity else None
        pool = pool or (Conv if "pyramid_pooling" in builder.options else None)
        pooled_channels = blueprint.neck.channels[-1] if pool else channels
        build_part = partial(builder.build_part, POOLING_STAGE)
        self.pool = build_part("pyramid_pooling", pool, channels, pooled_channels)
        self.after_pool = build_part("after_pool", blueprint.after_pool, pooled_channels, pooled_channels)
        inserted[POOLING_STAGE] = builder.build_insertions(POOLING_STAGE, pooled_channels)
        self.inserted = nn.ModuleDict({key: modules for key, modules in inserted.items() if len(modules)})
        self.out_channels = [*(self.stage_channels[level] for level in self.levels[:-1]), pooled_channels]

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        """Map `images` (B, 3, H, W) to {level: (B, C, H / 2**level, W / 2**level)}, finest first."""
        return self.pool_stages(self.run_stages(images))

    def run_stages(self, images: Tensor) -> dict[int, Tensor]:
        """Return the output of every stage by level, before pyramid pooling."""
        body_maps = {0: images} if self.body is None else self.body(images)
        maps = {level: self._apply_inserted(f"stage{level}", x) for level, x in body_maps.items()}
        for level, (key, stage) in enumerate(self.stages.items(), start=max(maps) + 1):
            maps[level] = self._apply_inserted(key, stage(maps[level - 1]))
        return maps

    def pool_stages(self, maps: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Return the maps of `levels` from the result of `run_stages`, the last after pyramid pooling."""
        *finer_levels, last_level = self.levels
        pooled = self._apply_inserted(POOLING_STAGE, self.after_pool(self.pool(maps[last_level])))
        return {level: maps[level] for level in finer_levels} | {last_level: pooled}

    def _build_body(self, builder: ModuleBuilder) -> nn.Module | None:
        if not (option := builder.options.get("backbone")):
            return None
        levels = [level for level in self.levels if level <= BASE_STAGE_COUNT]
        with builder.enter_stage("backbone", "backbone"):
            body = builder.build_option(option, levels)
        channels = getattr(body, "out_channels", None)
        if not (
            isinstance(channels, dict) and set(levels) <= channels.keys() and max(channels) == levels[-1]
        ):
            raise UserError(
                f"{option.label} must set `self.out_channels` to a dict of channel counts by level, with the "
                f"levels {levels} and none above them, not {channels}."
            )
        return body

    def _build_stage(self, builder: ModuleBuilder, level: int, plan: StagePlan) -> nn.Sequential:
        stage, down_part = get_stage_name(level), "downsampler" if level > 1 else "stem"
        hints: dict[str, Any] = {"activation": plan.activation} if plan.activation else {}
        in_channels = self.stage_channels.get(level - 1, 3)
        entry_channels = in_channels if plan.keeps_input_channels else plan.entry_channels
        down = builder.build_part(stage, down_part, plan.down, in_channels, entry_channels, **hints)
        block = builder.build_part(
            stage,
            "block",
            plan.block,
            entry_channels,
            plan.channels,
            depth=plan.depth,
            residual=True,
            **hints,
        )
        return nn.Sequential(OrderedDict(down=down, block=block))

    def _apply_inserted(self, key: str, x: Tensor) -> Tensor:
        return self.inserted[key](x) if key in self.inserted else x
