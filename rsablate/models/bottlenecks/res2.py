""" "Res2Net: A New Multi-scale Backbone Architecture" (Gao et al., 2019)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.blocks.residual import ResidualBranch
from rsablate.models.key_checks import check_positive_integers


class HierarchicalConv(nn.Module):
    """Convolve each group of `width` channels plus the previous group's result. The last is unchanged."""

    def __init__(self, width: int, groups: int, activation: Activation) -> None:
        super().__init__()
        self.width = width
        self.chain = nn.ModuleList(Conv(width, width, 3, activation=activation) for _ in range(groups - 1))

    def forward(self, x: Tensor) -> Tensor:
        maps = list(x.split(self.width, 1))
        for index, conv in enumerate(self.chain):
            maps[index] = conv(maps[index] + maps[index - 1] if index else maps[index])
        return torch.cat(maps, 1)


class Res2Bottleneck(nn.Module):
    """A `HierarchicalConv` between two 1×1 convolutions. The activation follows the host's shortcut.

    Args:
        groups: the number of channel groups, the paper's scale.
        base_width: the channel count of a group when `channels` is 64.
    """

    revision = 1

    def __init__(
        self,
        channels: int,
        groups: int = 4,
        base_width: int = 26,
        residual: bool = True,
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        check_positive_integers(groups=groups, base_width=base_width)
        if groups < 2:
            raise ValueError(f"groups={groups} must be at least 2")
        width = max(1, base_width * channels // 64)
        self.branch = ResidualBranch(
            Conv(channels, groups * width, activation=activation),
            HierarchicalConv(width, groups, activation),
            Conv(groups * width, channels, activation=nn.Identity),
            residual=residual,
        )
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x))

    def extend_branch(self, modules: nn.Module) -> None:
        """Run `modules` before the residual sum."""
        self.branch.extend_branch(modules)
