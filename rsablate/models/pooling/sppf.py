"""SPPF, of YOLOv5 (Jocher, 2021), and its variant with LSKA (Lau et al., 2024). Neither has a paper."""

from torch import nn

from rsablate.models import blocks
from rsablate.models.attention import LargeSeparableKernelAttention


class SPPF(blocks.SPPF):
    """Halve the channels, concatenate the result with three chained 5×5 max pools, and project."""

    revision = 1


class LargeKernelSPPF(SPPF):
    """`SPPF` with `LargeSeparableKernelAttention(kernel)` on the concatenation."""

    revision = 1

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 11, activation: blocks.Activation = nn.SiLU
    ) -> None:
        super().__init__(in_channels, out_channels, activation)
        self.insert(2, LargeSeparableKernelAttention(4 * (in_channels // 2), kernel))
