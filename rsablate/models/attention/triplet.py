""" "Rotate to Attend: Convolutional Triplet Attention Module" (Misra et al., 2021)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Conv
from rsablate.models.key_checks import check_kernel_sizes


class TripletAttention(nn.Module):
    """Multiply by the mean of three gates, each from the maximum and the mean along one of H, W and C.

    Args:
        kernel: kernel size of each gate's convolution over the other two axes.
    """

    revision = 1

    def __init__(self, channels: int, kernel: int = 7) -> None:
        super().__init__()
        check_kernel_sizes("kernel", kernel)
        self.gates = nn.ModuleList(Conv(2, 1, kernel, activation=nn.Sigmoid) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.movedim(1, 3)
        first, second, third = (
            gate(torch.stack([pixels.amax(axis), pixels.mean(axis)], 1)).movedim(1, axis) / 3
            for axis, gate in enumerate(self.gates, 1)
        )
        return (pixels * (first + second + third)).movedim(3, 1)
