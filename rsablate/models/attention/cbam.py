""" "CBAM: Convolutional Block Attention Module" (Woo et al., 2018)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Conv, make_channel_mlp


class CBAM(nn.Module):
    """Gate channels, then positions, each by their mean and maximum.

    Args:
        reduction: ratio of `channels` to the hidden channel count.
        kernel: kernel size of the spatial convolution.
        mlp_bias: whether the channel MLP has biases.
        spatial_norm: whether the spatial convolution has batch normalisation instead of a bias.
    """

    revision = 1

    def __init__(
        self,
        channels: int,
        reduction: int = 16,
        kernel: int = 7,
        mlp_bias: bool = True,
        spatial_norm: bool = True,
    ) -> None:
        super().__init__()
        self.channel_gate = make_channel_mlp(channels, reduction, bias=mlp_bias)
        self.spatial_gate = (
            Conv(2, 1, kernel, activation=nn.Identity)
            if spatial_norm
            else nn.Conv2d(2, 1, kernel, padding=kernel // 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        logits = self.channel_gate(x.mean((2, 3))) + self.channel_gate(x.amax((2, 3)))
        x = x * logits.sigmoid()[..., None, None]
        return x * self.spatial_gate(torch.stack([x.amax(1), x.mean(1)], 1)).sigmoid()
