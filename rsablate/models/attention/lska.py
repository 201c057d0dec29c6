"""LSKA (Lau et al., 2024).

"Large Separable Kernel Attention: Rethinking the Large Kernel Attention Design in CNN".
"""

from torch import Tensor, nn

from rsablate.models.attention.layers import make_depthwise_conv

# kernel: the length of the dense strips, the length of the dilated strips, and their dilation
STRIPS = {7: (3, 3, 2), 11: (3, 5, 2), 23: (5, 7, 3), 35: (5, 11, 3), 41: (5, 13, 3), 53: (5, 17, 3)}


class LargeSeparableKernelAttention(nn.Module):
    """Multiply by a chain of depthwise strip convolutions, without a sigmoid: the output is quadratic.

    Args:
        kernel: the receptive field of the chain; a key of `STRIPS`.
    """

    revision = 1

    def __init__(self, channels: int, kernel: int = 11) -> None:
        super().__init__()
        if kernel not in STRIPS:
            raise ValueError(f"kernel={kernel} must be one of {list(STRIPS)}")
        dense_length, dilated_length, dilation = STRIPS[kernel]
        self.gate = nn.Sequential(
            make_depthwise_conv(channels, 1, dense_length),
            make_depthwise_conv(channels, dense_length, 1),
            make_depthwise_conv(channels, 1, dilated_length, dilation),
            make_depthwise_conv(channels, dilated_length, 1, dilation),
            nn.Conv2d(channels, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)
