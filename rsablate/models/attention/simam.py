"""SimAM (Yang et al., 2021).

"SimAM: A Simple, Parameter-Free Attention Module for Convolutional Neural Networks".
"""

from torch import Tensor, nn


class SimAM(nn.Module):
    """Gate each value by its squared deviation from its channel's mean.

    Args:
        regulariser: the paper's λ, added to the variance.
    """

    revision = 1

    def __init__(self, channels: int, regulariser: float = 1e-4) -> None:
        super().__init__()
        self.regulariser = regulariser

    def forward(self, x: Tensor) -> Tensor:
        deviation = (x - x.mean((2, 3), keepdim=True)).square()
        variance = deviation.sum((2, 3), keepdim=True) / max(1, x.shape[2] * x.shape[3] - 1)
        return x * (deviation / (4 * (variance + self.regulariser)) + 0.5).sigmoid().to(x.dtype)
