"""HWD (Xu et al., 2023).

"Haar Wavelet Downsampling: A Simple but Effective Downsampling Module for Semantic Segmentation".
"""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv


class HaarDownsampler(nn.Module):
    """Concatenate the four bands of an orthonormal Haar transform, then apply a 1×1 `Conv`."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        super().__init__()
        self.projection = Conv(4 * in_channels, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        top, bottom = (x.movedim(1, 3) / 2).unflatten(1, (-1, 2)).unbind(2)
        left, right = torch.cat([top + bottom, top - bottom], 3).unflatten(2, (-1, 2)).unbind(3)
        return self.projection(torch.cat([left + right, left - right], 3).movedim(3, 1))
