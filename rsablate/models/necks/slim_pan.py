"""A neck of GSConv blocks, as Cheng et al. (2024, Radio Engineering 54(5)) use it.

"Slim-neck by GSConv" (Li et al., 2022).
"""

from torch import nn

from rsablate.models.blocks import GSConv, VoVGSCSP
from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.necks.pan import PathAggregation

EXTENTS = ("bottom_up", "whole")


class SlimPAN(PathAggregation):
    """GSConv and VoVGSCSP on the bottom-up path; `extent="whole"` also replaces the top-down blocks."""

    revision = 1

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer, extent: str = "bottom_up") -> None:
        if extent not in EXTENTS:
            raise ValueError(f"extent must be {' or '.join(EXTENTS)}, not '{extent}'")
        if plan.down is None and extent == "bottom_up":
            raise ValueError(
                "slim_pan replaces the bottom-up path, and this model has none. "
                "Set neck.extent=whole to replace its top-down blocks, or choose another model"
            )
        self.extent = extent
        super().__init__(plan, upsampler)

    def make_top_down_block(self, in_channels: int, out_channels: int) -> nn.Module:
        if self.extent == "whole":
            return self.make_bottom_up_block(in_channels, out_channels)
        return super().make_top_down_block(in_channels, out_channels)

    def make_down(self, in_channels: int, out_channels: int) -> nn.Module:
        return GSConv(in_channels, out_channels, 3, 2, self.plan.activation)

    def make_bottom_up_block(self, in_channels: int, out_channels: int) -> nn.Module:
        return VoVGSCSP(in_channels, out_channels, self.plan.depth, self.plan.activation)
