""" "Squeeze-and-Excitation Networks" (Hu et al., 2018)."""

from torch import Tensor, nn

from rsablate.models.blocks import make_channel_mlp


class SqueezeExcite(nn.Module):
    """Gate each channel by the global channel means.

    Args:
        reduction: ratio of `channels` to the hidden channel count.
    """

    revision = 1

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.excite = make_channel_mlp(channels, reduction, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(x.mean((2, 3))).sigmoid()[..., None, None]
