"""ADown and AConv, the downsamplers of YOLOv9.

"YOLOv9: Learning What You Want to Learn Using Programmable Gradient Information" (Wang et al., 2024).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Conv


class ADown(nn.Module):
    """After a 2×2 average, convolve half of the channels at stride 2 and max-pool the other half."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.split_sizes = [in_channels // 2, in_channels - in_channels // 2]
        self.strided = Conv(self.split_sizes[0], out_channels // 2, 3, 2)
        self.pooled = Conv(self.split_sizes[1], out_channels - out_channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        first, second = F.avg_pool2d(x, 2, stride=1).split(self.split_sizes, 1)
        return torch.cat([self.strided(first), self.pooled(F.max_pool2d(second, 3, stride=2, padding=1))], 1)


class AConv(nn.Module):
    """A 2×2 average, then a 3×3 convolution of stride 2. The small YOLOv9 models use it for `ADown`."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.layers = Conv(in_channels, out_channels, 3, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(F.avg_pool2d(x, 2, stride=1))
