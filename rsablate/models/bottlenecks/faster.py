"""The FasterNet block.

"Run, Don't Walk: Chasing Higher FLOPS for Faster Neural Networks" (Chen et al., 2023).
"""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blocks.residual import ResidualBranch
from rsablate.models.key_checks import check_positive_integers


class PartialConv(nn.Module):
    """Replace the first `channels // reduction` channels by their 3×3 convolution."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        convolved_count = max(1, channels // reduction)
        self.split_sizes = [convolved_count, channels - convolved_count]
        self.conv = nn.Conv2d(convolved_count, convolved_count, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        convolved, bypass = x.split(self.split_sizes, 1)
        return torch.cat([self.conv(convolved), bypass], 1)


class FasterBottleneck(ResidualBranch):
    """A partial convolution and two 1×1 convolutions, plus the input.

    Args:
        reduction: ratio of `channels` to the channel count of the partial convolution.
        expansion: ratio of the hidden channel count to `channels`.
    """

    revision = 1

    def __init__(
        self, channels: int, reduction: int = 4, expansion: int = 2, activation: Activation = nn.SiLU
    ) -> None:
        check_positive_integers(reduction=reduction, expansion=expansion)
        super().__init__(
            PartialConv(channels, reduction),
            Conv(channels, expansion * channels, activation=activation),
            nn.Conv2d(expansion * channels, channels, 1, bias=False),
        )
