"""Pyramid pooling.

"Spatial Pyramid Pooling in Deep Convolutional Networks for Visual Recognition" (He et al., 2014).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks.conv import Activation, Conv


class PoolPyramid(nn.Module):
    """Concatenate (B, C, H, W) with its 5×5, 9×9 and 13×13 max pools, giving (B, 4C, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        # Repeating a 5×5 pool gives the larger windows exactly, at a fraction of the cost.
        for _ in range(3):
            maps.append(F.max_pool2d(maps[-1], 5, stride=1, padding=2))
        return torch.cat(maps, 1)


class SPPF(nn.Sequential):
    """The pyramid pooling of YOLOv5, v6 and v8: (B, in_channels, H, W) to (B, out_channels, H, W)."""

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        hidden = in_channels // 2
        super().__init__(
            Conv(in_channels, hidden, activation=activation),
            PoolPyramid(),
            Conv(4 * hidden, out_channels, activation=activation),
        )
