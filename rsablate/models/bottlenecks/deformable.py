""" "Deformable ConvNets v2: More Deformable, Better Results" (Zhu et al., 2019)."""

from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blocks.deformable import TAP_COUNT, DeformableConv, make_offset_conv
from rsablate.models.bottlenecks.second_conv import SecondConvBottleneck


class DeformableUnit(nn.Module):
    """A 3×3 `Conv` whose taps are displaced and scaled by a convolution of the input."""

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        super().__init__()
        self.offsets = make_offset_conv(in_channels)
        self.deformable = DeformableConv(in_channels, out_channels)
        # A `Conv` on the sampled taps adds the normalisation and the activation, and folds for inference.
        self.deformable.add_module("conv", Conv(TAP_COUNT * in_channels, out_channels, activation=activation))

    def forward(self, x: Tensor) -> Tensor:
        return self.deformable(x, self.offsets(x))


class DeformableBottleneck(SecondConvBottleneck):
    """The host's bottleneck with a modulated deformable second convolution."""

    revision = 1
    second_conv = DeformableUnit
