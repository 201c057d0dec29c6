"""The Focus stem of early YOLOv5 (Jocher, 2020). It has no paper."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks.conv import Activation, Conv


def stack_pixel_phases(x: Tensor) -> Tensor:
    """Map (B, C, H, W) to (B, 4C, H / 2, W / 2): the (row, column) phases (0, 0), (1, 0), (0, 1), (1, 1)."""
    return torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


class Focus(nn.Module):
    """Move each 2×2 block of pixels into the channels, then apply a `Conv` at stride 1."""

    revision = 1

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 3, activation: Activation = nn.SiLU
    ) -> None:
        super().__init__()
        if kernel < 1 or kernel % 2 == 0:
            raise ValueError(f"kernel={kernel} must be odd and positive")
        self.projection = Conv(4 * in_channels, out_channels, kernel, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(stack_pixel_phases(x))
