"""GSConv and the blocks built from it.

"Slim-neck by GSConv" (Li et al., 2022).
"""

from functools import partial

from torch import Tensor, nn

from rsablate.models.blocks.aggregation import CrossStage, build_bottleneck
from rsablate.models.blocks.channels import shuffle_channels
from rsablate.models.blocks.conv import Activation, Conv
from rsablate.models.blocks.ghost import GhostConv


class GSConv(GhostConv):
    """A `GhostConv` whose output channels are shuffled."""

    def forward(self, x: Tensor) -> Tensor:
        # Groups of two put the even channels first, then the odd ones.
        return shuffle_channels(super().forward(x), self.half_channels)


class GSBottleneck(nn.Module):
    """A 1×1 and a 3×3 GSConv, plus a projection shortcut."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.body = nn.Sequential(
            GSConv(channels, channels, 1, 1, activation), GSConv(channels, channels, 3, 1, nn.Identity)
        )
        self.shortcut = Conv(channels, channels, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class VoVGSCSP(nn.Module):
    """A CSP block of `depth` GSBottlenecks."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, depth: int, activation: Activation) -> None:
        super().__init__()
        half = out_channels // 2
        default = partial(GSBottleneck, half, activation)
        body = [
            build_bottleneck(half, half, 1, residual=True, activation=activation, default=default)
            for _ in range(depth)
        ]
        # A distinct attribute name prevents a checkpoint's C3 weights from loading into this block.
        self.slim = CrossStage(in_channels, out_channels, half, body, activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.slim(x)
