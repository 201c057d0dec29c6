"""The Ghost bottleneck, in YOLOv5's form.

"GhostNet: More Features from Cheap Operations" (Han et al., 2020).
"""

from torch import nn

from rsablate.models.blocks import Activation
from rsablate.models.blocks.ghost import GhostConv
from rsablate.models.blocks.residual import ResidualBranch
from rsablate.models.key_checks import check_channel_count


class GhostBottleneck(ResidualBranch):
    """A Ghost convolution to half of `channels` and a linear one back, plus the input."""

    revision = 1

    def __init__(self, channels: int, activation: Activation = nn.SiLU) -> None:
        check_channel_count(channels, 4)
        super().__init__(
            GhostConv(channels, channels // 2, 1, 1, activation),
            GhostConv(channels // 2, channels, 1, 1, nn.Identity),
        )
