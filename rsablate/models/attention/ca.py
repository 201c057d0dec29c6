""" "Coordinate Attention for Efficient Mobile Network Design" (Hou et al., 2021)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Conv


class CoordinateAttention(nn.Module):
    """Gate each row and each column of every channel.

    Args:
        reduction: ratio of `channels` to the hidden channel count, which is at least 8.
    """

    revision = 1

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = max(8, channels // reduction)
        self.squeeze = Conv(channels, hidden, activation=nn.Hardswish, bias=True)
        self.row_gate = nn.Conv2d(hidden, channels, 1)
        self.column_gate = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        profiles = torch.cat([x.mean(3), x.mean(2)], 2)[..., None]
        rows, columns = self.squeeze(profiles).split(list(x.shape[2:]), 2)
        return x * self.row_gate(rows).sigmoid() * self.column_gate(columns).sigmoid().transpose(2, 3)
