""" "Large Selective Kernel Network for Remote Sensing Object Detection" (Li et al., 2023)."""

import torch
from torch import Tensor, nn

from rsablate.models.attention.layers import make_depthwise_conv


class LargeSelectiveKernel(nn.Module):
    """Multiply by a mixture, chosen at each position, of a 5×5 and a 23×23 receptive field.

    That mixture has no sigmoid, so the output is quadratic in the input.
    """

    revision = 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.small = make_depthwise_conv(channels, 5, 5)
        self.large = make_depthwise_conv(channels, 7, 7, dilation=3)
        self.reduce_small = nn.Conv2d(channels, half, 1)
        self.reduce_large = nn.Conv2d(channels, half, 1)
        self.select = nn.Conv2d(2, 2, 7, padding=3)
        self.expand = nn.Conv2d(half, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        small = self.small(x)
        small, large = self.reduce_small(small), self.reduce_large(self.large(small))
        both = torch.cat([small, large], 1)
        gates = self.select(torch.stack([both.mean(1), both.amax(1)], 1)).sigmoid()
        return x * self.expand(small * gates[:, :1] + large * gates[:, 1:])
