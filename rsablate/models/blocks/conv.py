"""Convolution units. Those with `fold_for_inference` are simplified by `fuse_detector`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

Activation = Callable[[], nn.Module]

leaky_relu: Activation = partial(nn.LeakyReLU, 0.1, inplace=True)


class Conv(nn.Module):
    """Convolution, batch normalisation and activation.

    Maps (B, in_channels, H, W) to (B, out_channels, H / stride, W / stride). `activation` is called without
    arguments to build the activation; `groups`, `bias` and `dilation` are those of `nn.Conv2d`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        activation: Activation = nn.SiLU,
        groups: int = 1,
        bias: bool = False,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel - 1) // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel, stride, padding, dilation, groups=groups, bias=bias
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))

    def fold_for_inference(self) -> None:
        """Fold the batch normalisation into the convolution's weight and bias."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv = fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()


class RepConv(nn.Module):
    """Parallel 3×3 and 1×1 convolutions that fold into one, as in RepVGG (Ding et al., 2021)."""

    def __init__(
        self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU, stride: int = 1
    ) -> None:
        super().__init__()
        self.square = Conv(in_channels, out_channels, 3, stride, activation=nn.Identity)
        self.point: Conv | None = Conv(in_channels, out_channels, 1, stride, activation=nn.Identity)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.square(x) if self.point is None else self.square(x) + self.point(x))

    @torch.no_grad()
    def fold_for_inference(self) -> None:
        """Add the 1×1 branch to the 3×3 branch. Both must have folded their batch normalisation."""
        if self.point is not None:
            self.square.conv.weight.add_(F.pad(self.point.conv.weight, (1, 1, 1, 1)))
            self.square.conv.get_parameter("bias").add_(self.point.conv.get_parameter("bias"))
            self.point = None


def make_strided_conv(in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> Conv:
    """Return a 3×3 `Conv` of stride 2, the default downsampler."""
    return Conv(in_channels, out_channels, 3, 2, activation=activation)
