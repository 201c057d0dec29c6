"""Upsampling by transposed convolution."""

from torch import nn


class Transposed(nn.ConvTranspose2d):
    """A 2×2 transposed convolution of stride 2, as in YOLOv6."""

    revision = 1

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 2, stride=2)
