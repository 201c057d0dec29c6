""" "RepVGG: Making VGG-style ConvNets Great Again" (Ding et al., 2021)."""

from torch import nn

from rsablate.models.blocks import Activation, RepConv


class StridedRepConv(RepConv):
    """Parallel 3×3 and 1×1 convolutions of stride 2, which fold into one for inference."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        super().__init__(in_channels, out_channels, activation, stride=2)
