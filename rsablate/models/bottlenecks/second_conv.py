"""The base class of the options that replace only the second convolution of the host's bottleneck."""

from collections.abc import Callable

from torch import nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blocks.residual import ResidualBranch


class SecondConvBottleneck(ResidualBranch):
    """The host's `Conv(channels, hidden, kernel)`, then `second_conv(hidden, channels, activation)`."""

    second_conv: Callable[[int, int, Activation], nn.Module]

    def __init__(
        self,
        channels: int,
        hidden: int | None = None,
        kernel: int = 3,
        residual: bool = True,
        activation: Activation = nn.SiLU,
    ) -> None:
        hidden = hidden or channels
        super().__init__(
            Conv(channels, hidden, kernel, activation=activation),
            type(self).second_conv(hidden, channels, activation),
            residual=residual,
        )
