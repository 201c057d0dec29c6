""" "RepViT: Revisiting Mobile CNN From ViT Perspective" (Wang et al., 2024)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from rsablate.models.attention import SqueezeExcite
from rsablate.models.blocks import Conv
from rsablate.models.blocks.residual import ResidualBranch


class RepDepthwiseConv(nn.Module):
    """The normalised sum of a 3×3 and a 1×1 depthwise convolution and the input, which folds into one."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.square = Conv(channels, channels, 3, groups=channels, activation=nn.Identity)
        self.point: nn.Conv2d | None = nn.Conv2d(channels, channels, 1, groups=channels)
        self.norm: nn.Module = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        return self.square(x) if self.point is None else self.norm(self.square(x) + self.point(x) + x)

    @torch.no_grad()
    def fold_for_inference(self) -> None:
        """Merge everything into the 3×3 branch, which must have folded its own batch normalisation."""
        if self.point is not None and isinstance(self.norm, nn.BatchNorm2d):
            self.square.conv.weight.add_(F.pad(self.point.weight + 1, (1, 1, 1, 1)))
            self.square.conv.get_parameter("bias").add_(self.point.get_parameter("bias"))
            self.square.conv = fuse_conv_bn_eval(self.square.conv, self.norm)
            self.point, self.norm = None, nn.Identity()


class RepViTBottleneck(nn.Module):
    """A `RepDepthwiseConv`, then a residual feed-forward network that starts as the identity.

    Args:
        squeeze_excite: whether squeeze-and-excitation follows the depthwise convolution.
    """

    revision = 1

    def __init__(self, channels: int, squeeze_excite: bool = False) -> None:
        super().__init__()
        self.token_mixer = nn.Sequential(RepDepthwiseConv(channels))
        if squeeze_excite:
            self.token_mixer.append(_make_squeeze_excite(channels))
        projection = Conv(2 * channels, channels, activation=nn.Identity)
        nn.init.zeros_(projection.norm.get_parameter("weight"))
        self.channel_mixer = ResidualBranch(Conv(channels, 2 * channels, activation=nn.GELU), projection)

    def forward(self, x: Tensor) -> Tensor:
        return self.channel_mixer(self.token_mixer(x))

    def extend_branch(self, modules: nn.Module) -> None:
        """Run `modules` before the residual sum."""
        self.channel_mixer.extend_branch(modules)


def _make_squeeze_excite(channels: int) -> SqueezeExcite:
    """Return RepViT's variant, with biases and `channels / 4` hidden units rounded to a multiple of 8."""
    module, hidden = SqueezeExcite(channels), 8 * max(1, (channels + 16) // 32)
    module.excite = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
    return module
