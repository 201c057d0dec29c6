"""GAM (Liu et al., 2021).

"Global Attention Mechanism: Retain Information to Enhance Channel-Spatial Interactions".
"""

from torch import Tensor, nn

from rsablate.models.blocks import Conv, make_channel_mlp, shuffle_channels


class GlobalAttention(nn.Module):
    """Gate every value by a channel MLP, then by two convolutions, without pooling.

    Args:
        reduction: ratio of `channels` to the hidden channel count.
        kernel: kernel size of the convolutions.
        groups: groups of the convolutions; 4 gives the light variant.
    """

    revision = 1

    def __init__(self, channels: int, reduction: int = 4, kernel: int = 7, groups: int = 1) -> None:
        super().__init__()
        self.groups = groups
        hidden = channels // reduction
        self.pixel_gate = make_channel_mlp(channels, reduction)
        self.window_gate = nn.Sequential(
            Conv(channels, hidden, kernel, groups=groups, bias=True, activation=nn.ReLU),
            Conv(hidden, channels, kernel, groups=groups, bias=True, activation=nn.Identity),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.pixel_gate(x.movedim(1, 3)).sigmoid().movedim(3, 1)
        return x * shuffle_channels(self.window_gate(x), self.groups).sigmoid()
