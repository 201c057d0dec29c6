"""A strided GSConv, of "Slim-neck by GSConv" (Li et al., 2022)."""

from torch import nn

from rsablate.models.blocks import Activation, GSConv


class StridedGSConv(GSConv):
    """A 3×3 `GSConv` of stride 2: a Ghost convolution whose output channels are shuffled."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        super().__init__(in_channels, out_channels, 3, 2, activation)
