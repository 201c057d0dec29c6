""" "SA-Net: Shuffle Attention for Deep Convolutional Neural Networks" (Zhang and Yang, 2021)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import shuffle_channels
from rsablate.models.key_checks import check_channel_count, resolve_group_count

NORM_EPSILON = 1e-5


class ShuffleAttention(nn.Module):
    """Gate half of each channel group by its means and half by its normalised values, then shuffle.

    Args:
        groups: the group count is the largest divisor of `channels / 2` up to this. Groups share weights.
    """

    revision = 1

    def __init__(self, channels: int, groups: int = 8) -> None:
        super().__init__()
        check_channel_count(channels, 2)
        self.groups = resolve_group_count(channels // 2, "groups", groups)
        width = channels // (2 * self.groups)
        self.channel_scale = nn.Parameter(torch.zeros(width))
        self.channel_bias = nn.Parameter(torch.ones(width))
        self.spatial_scale = nn.Parameter(torch.zeros(width))
        self.spatial_bias = nn.Parameter(torch.ones(width))
        self.norm_scale = nn.Parameter(torch.ones(width))
        self.norm_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((2, 3), keepdim=True)
        centred = x - mean
        variance = centred.square().mean((2, 3), keepdim=True)
        # Both gates are affine in the centred input, so one pass computes them without splitting `x`.
        zeros = torch.zeros_like(self.channel_scale)
        slope = self._tile_halves(zeros, self.spatial_scale * self.norm_scale)
        offset = self._tile_halves(self.channel_scale, zeros) * mean + self._tile_halves(
            self.channel_bias, self.spatial_scale * self.norm_bias + self.spatial_bias
        )
        slope = slope / (variance.to(slope.dtype) + NORM_EPSILON).sqrt()
        return shuffle_channels(x * (centred * slope.to(x.dtype) + offset.to(x.dtype)).sigmoid(), 2)

    def _tile_halves(self, first: Tensor, second: Tensor) -> Tensor:
        """Return (channels, 1, 1) with `first` in the first half of each group and `second` in the other."""
        return torch.cat([first, second]).repeat(self.groups)[:, None, None]
