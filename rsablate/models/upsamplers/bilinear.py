"""Bilinear upsampling."""

from torch import Tensor, nn


class Bilinear(nn.Upsample):
    """Interpolate between pixel centres. The CUDA backward pass is nondeterministic."""

    revision = 1

    def __init__(self, channels: int) -> None:
        super().__init__(scale_factor=2, mode="bilinear", align_corners=False)

    def forward(self, x: Tensor) -> Tensor:
        # CUDA autocast interpolates in float32.
        return super().forward(x).to(x.dtype)
