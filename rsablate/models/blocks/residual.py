"""The residual branch that bottlenecks are built on."""

from torch import Tensor, nn


class ResidualBranch(nn.Sequential):
    """Run `layers` in sequence; `residual` adds the input to their output."""

    def __init__(self, *layers: nn.Module, residual: bool = True) -> None:
        super().__init__(*layers)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return x + y if self.residual else y

    def extend_branch(self, modules: nn.Module) -> None:
        """Run `modules` after the layers and before the residual sum."""
        self.add_module("inserted", modules)
