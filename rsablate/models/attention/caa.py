"""Context anchor attention.

"Poly Kernel Inception Network for Remote Sensing Detection" (Cai et al., 2024).
"""

from torch import Tensor, nn

from rsablate.models.attention.layers import make_depthwise_conv
from rsablate.models.blocks import Activation, Conv
from rsablate.models.key_checks import check_kernel_sizes


class ContextAnchorAttention(nn.Module):
    """Gate every value by two strip convolutions of a 7×7 average, between two 1×1 convolutions.

    Args:
        kernel: the length of the horizontal and of the vertical strip.
    """

    revision = 1

    def __init__(self, channels: int, kernel: int = 11, activation: Activation = nn.SiLU) -> None:
        super().__init__()
        check_kernel_sizes("kernel", kernel)
        self.gate = nn.Sequential(
            nn.AvgPool2d(7, stride=1, padding=3),
            Conv(channels, channels, activation=activation),
            make_depthwise_conv(channels, 1, kernel),
            make_depthwise_conv(channels, kernel, 1),
            Conv(channels, channels, activation=activation),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x).sigmoid()
