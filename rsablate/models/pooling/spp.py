"""SPP, in YOLOv5's form.

"Spatial Pyramid Pooling in Deep Convolutional Networks for Visual Recognition" (He et al., 2015).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Activation, Conv
from rsablate.models.key_checks import check_kernel_sizes


class SPP(nn.Module):
    """Halve the channels, concatenate the result with its parallel max pools, and project.

    Args:
        kernels: the window size of each pool. The default computes the same function as SPPF.
    """

    revision = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[int] = (5, 9, 13),
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        check_kernel_sizes("kernels", *kernels)
        self.kernels, hidden = tuple(kernels), in_channels // 2
        self.reduce = Conv(in_channels, hidden, activation=activation)
        self.merge = Conv((1 + len(kernels)) * hidden, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return self.merge(torch.cat([x, *(F.max_pool2d(x, size, 1, size // 2) for size in self.kernels)], 1))
