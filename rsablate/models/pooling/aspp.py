"""ASPP, of "Rethinking Atrous Convolution for Semantic Image Segmentation" (Chen et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blocks.global_conv import GlobalConv
from rsablate.models.key_checks import check_positive_integers


class ASPP(nn.Module):
    """Project the concatenation of a 1×1 branch, dilated 3×3 branches and a globally pooled branch.

    Args:
        dilations: the dilation of each 3×3 branch. Every branch has `out_channels` channels.
    """

    revision = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dilations: Sequence[int] = (6, 12, 18),
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList([Conv(in_channels, out_channels, activation=activation)])
        for dilation in dilations:
            check_positive_integers(dilations=dilation)
            self.branches.append(Conv(in_channels, out_channels, 3, activation=activation, dilation=dilation))
        self.pooled = GlobalConv(in_channels, out_channels, activation=activation)
        self.merge = Conv((2 + len(dilations)) * out_channels, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        maps = [branch(x) for branch in self.branches]
        maps.append(self.pooled(x).expand_as(maps[0]))
        # Along the last axis, since an expanded tensor would make `cat` leave the channels-last format.
        return self.merge(torch.cat([y.movedim(1, 3) for y in maps], 3).movedim(3, 1))
