"""The StarNet block, of "Rewrite the Stars" (Ma et al., 2024)."""

from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Conv
from rsablate.models.blocks.residual import ResidualBranch
from rsablate.models.key_checks import check_positive_integers


class StarProduct(nn.Module):
    """Multiply two 1×1 convolutions of the input, the first after ReLU6."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(in_channels, out_channels, 1)
        self.value = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu6(self.gate(x)) * self.value(x)


class StarBottleneck(ResidualBranch):
    """A `StarProduct` between two 7×7 depthwise convolutions, plus the input.

    Args:
        expansion: ratio of the product's channel count to `channels`.
    """

    revision = 1

    def __init__(self, channels: int, expansion: int = 3) -> None:
        check_positive_integers(expansion=expansion)
        super().__init__(
            Conv(channels, channels, 7, groups=channels, activation=nn.Identity),
            StarProduct(channels, expansion * channels),
            Conv(expansion * channels, channels, activation=nn.Identity),
            nn.Conv2d(channels, channels, 7, padding=3, groups=channels),
        )
