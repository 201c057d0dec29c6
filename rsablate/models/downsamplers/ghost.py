"""A strided Ghost convolution, in YOLOv5's form.

"GhostNet: More Features from Cheap Operations" (Han et al., 2020).
"""

from torch import nn

from rsablate.models.blocks import Activation
from rsablate.models.blocks.ghost import GhostConv


class StridedGhostConv(GhostConv):
    """A 3×3 `GhostConv` of stride 2."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        super().__init__(in_channels, out_channels, 3, 2, activation)
