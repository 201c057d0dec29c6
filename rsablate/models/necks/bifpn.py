"""BiFPN, in the two single-pass forms that YOLO papers use.

"EfficientDet: Scalable and Efficient Object Detection" (Tan et al., 2020).
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.builder import get_current_builder
from rsablate.models.necks.nodes import NodeBuilder, get_finer_channels
from rsablate.models.necks.pan import PathAggregation
from rsablate.models.necks.weighted_pan import WeightedConcat


class WeightedSum(WeightedConcat):
    """The sum of maps of equal shape, with BiFPN's normalised weights."""

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        first, *others = self.apply_weights(maps)
        return sum(others, first)


class BiFPN(nn.Module):
    """Weighted sums at one channel count. The bottom-up path starts from the stage below the finest level.

    Args:
        width: the channel count of every node; None for that of the base model's neck at P3.
    """

    revision = 1
    reads_stage_maps = True

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer, width: int | None = None) -> None:
        super().__init__()
        self.levels = levels = plan.levels
        width = width or plan.widths[levels.index(3) if 3 in levels else 0]
        self.out_channels = [width] * len(levels)
        self.entries, self.top_down, self.bottom_up = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        for level, channels in zip(levels, plan.channels, strict=True):
            self.entries[f"p{level}"] = NodeBuilder(plan, f"neck.p{level}").build_projection(
                "lateral", channels, width
            )
        for level in reversed(levels[:-1]):
            node = NodeBuilder(plan, f"top_down.p{level}")
            self.top_down[f"p{level}"] = nn.ModuleDict(
                {
                    "upsampler": node.build_upsampler(upsampler, width),
                    "join": WeightedSum(2),
                    "fusion": node.build_fusion(width, width),
                }
            )
        for level in levels:
            node = NodeBuilder(plan, f"bottom_up.p{level}")
            finer_channels = get_finer_channels(plan, level) if level == levels[0] else width
            self.bottom_up[f"p{level}"] = nn.ModuleDict(
                {
                    "downsampler": node.build_downsampler(finer_channels, width),
                    "join": WeightedSum(2 if level == levels[-1] else 3),
                    "fusion": node.build_fusion(width, width),
                }
            )

    def forward(self, features: Sequence[Tensor], stage_maps: Mapping[int, Tensor]) -> list[Tensor]:
        # By level: the projected input, then the output of the top-down node, if the level has one.
        maps = {key: [entry(x)] for (key, entry), x in zip(self.entries.items(), features, strict=True)}
        x = maps[f"p{self.levels[-1]}"][0]
        for key, node in self.top_down.items():
            upsampler, join, fusion = node.children()
            x = fusion(join([upsampler(x), maps[key][0]]))
            maps[key].append(x)
        x, outputs = stage_maps[self.levels[0] - 1], []
        for key, node in self.bottom_up.items():
            downsampler, join, fusion = node.children()
            x = fusion(join([downsampler(x), *maps[key]]))
            outputs.append(x)
        return outputs


class ConcatBiFPN(PathAggregation):
    """The base model's neck with weighted concatenations, and BiFPN's edges from the backbone."""

    revision = 1

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer) -> None:
        if plan.down is None:
            raise ValueError("it extends the bottom-up path, and this model has none. Use neck=bifpn")
        self.skip_levels = tuple(f"p{level}" for level in plan.levels[1:-1])
        super().__init__(plan, upsampler)

    def make_join(self, first_channels: int, second_channels: int) -> nn.Module:
        path, _, level = get_current_builder().stage.partition(".")
        return WeightedConcat(3 if path == "bottom_up" and level in self.skip_levels else 2)
