"""Nearest-neighbour upsampling."""

import torch
from torch import Tensor, nn


class Nearest(nn.Upsample):
    """Repeat each pixel 2×2."""

    revision = 1

    def __init__(self, channels: int) -> None:
        super().__init__(scale_factor=2, mode="nearest")

    def forward(self, x: Tensor) -> Tensor:
        # CUDA autocast would upcast this copy to float32, and with it the concatenation that follows.
        with torch.autocast("cuda", enabled=False):
            return super().forward(x)
