"""The attention module of SCS-YOLO (Kuang et al., 2025, Science Technology and Engineering 25(20))."""

from collections.abc import Sequence

from torch import Tensor, nn

from rsablate.models.attention.layers import make_depthwise_conv
from rsablate.models.blocks import make_channel_mlp


class SMCA(nn.Module):
    """Gate channels, then multiply by a map of strip convolutions (equations 1 to 8).

    That map has no sigmoid, so the output is quadratic in the input.

    Args:
        reduction: ratio of `channels` to the hidden channel count.
        kernel: kernel size of the square depthwise convolution.
        strips: kernel length of each pair of strip convolutions.
    """

    revision = 1

    def __init__(
        self, channels: int, reduction: int = 16, kernel: int = 5, strips: Sequence[int] = (3, 5, 7)
    ) -> None:
        super().__init__()
        self.pooled_gate = make_channel_mlp(channels, reduction)
        self.square = make_depthwise_conv(channels, kernel, kernel)
        self.strips = nn.ModuleList(
            nn.Sequential(make_depthwise_conv(channels, 1, length), make_depthwise_conv(channels, length, 1))
            for length in strips
        )
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.pooled_gate(x.mean((2, 3)) + x.amax((2, 3))).sigmoid()[..., None, None]
        square = self.square(x)
        return x * self.mix(sum((strip(square) for strip in self.strips), square))
