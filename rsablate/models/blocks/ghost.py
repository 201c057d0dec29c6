"""The Ghost convolution, of "GhostNet: More Features from Cheap Operations" (Han et al., 2020)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks.conv import Activation, Conv
from rsablate.models.key_checks import check_channel_count


class GhostConv(nn.Module):
    """Half of `out_channels` from a dense convolution, half from a 5×5 depthwise convolution of those."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int, stride: int, activation: Activation
    ) -> None:
        super().__init__()
        check_channel_count(out_channels, 2)
        self.half_channels = half = out_channels // 2
        self.dense = Conv(in_channels, half, kernel, stride, activation=activation)
        self.depthwise = Conv(half, half, 5, groups=half, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.dense(x)
        return torch.cat([dense, self.depthwise(dense)], 1)
