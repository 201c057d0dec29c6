""" "ECA-Net: Efficient Channel Attention for Deep Convolutional Neural Networks" (Wang et al., 2020)."""

import math

from torch import Tensor, nn

from rsablate.models.key_checks import check_kernel_sizes


class EfficientChannelAttention(nn.Module):
    """Gate each channel by the means of its neighbouring channels.

    Args:
        kernel: number of neighbours; None derives it from `channels` by the paper's rule.
    """

    revision = 1

    def __init__(self, channels: int, kernel: int | None = None) -> None:
        super().__init__()
        self.neighbours = make_neighbour_conv(channels, kernel)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.neighbours(x.mean((2, 3))[:, None])
        return x * logits.sigmoid()[:, 0, :, None, None]


def make_neighbour_conv(channels: int, kernel: int | None) -> nn.Conv1d:
    """Return a convolution along the channel axis. A `kernel` of None is derived from `channels`."""
    if kernel is None:
        kernel = int((math.log2(channels) + 1) / 2) | 1
    check_kernel_sizes("kernel", kernel)
    return nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)
