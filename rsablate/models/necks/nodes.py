"""Parts of the necks that have their own wiring. The builder builds each at a stage, so the slots apply."""

from collections import OrderedDict
from functools import partial

from torch import nn

from rsablate.models.blocks import Conv, make_strided_conv
from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.builder import get_current_builder


class NodeBuilder:
    """Builds the parts of the neck node `stage`, such as "top_down.p3"."""

    def __init__(self, plan: NeckPlan, stage: str) -> None:
        self.plan, self.stage, self.builder = plan, stage, get_current_builder()

    def build_projection(self, part: str, in_channels: int, out_channels: int) -> nn.Module:
        """Return a 1×1 `Conv`."""
        default = partial(Conv, activation=self.plan.activation)
        return self.builder.build_part(self.stage, part, default, in_channels, out_channels)

    def build_downsampler(self, in_channels: int, out_channels: int) -> nn.Module:
        default = partial(make_strided_conv, activation=self.plan.activation)
        return self.builder.build_part(self.stage, "downsampler", default, in_channels, out_channels)

    def build_upsampler(self, upsampler: ChannelLayer, channels: int) -> nn.Module:
        with self.builder.enter_stage(self.stage, "upsampler"):
            return upsampler(channels)

    def build_fusion(self, in_channels: int, out_channels: int) -> nn.Sequential:
        """Return the node's block, followed by the modules that are inserted at this stage."""
        default = self.plan.get_block(self.stage)
        block = self.builder.build_part(
            self.stage, "block", default, in_channels, out_channels, **self.plan.block_hints
        )
        inserted = self.builder.build_insertions(self.stage, out_channels)
        return nn.Sequential(OrderedDict(block=block, inserted=inserted))


def get_finer_channels(plan: NeckPlan, level: int) -> int:
    """Return the channel count of the backbone stage below `level`."""
    if level - 1 not in plan.stage_channels:
        raise ValueError(f"it reads the backbone's level {level - 1}, which this backbone does not output")
    return plan.stage_channels[level - 1]
