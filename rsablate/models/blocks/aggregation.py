"""Blocks that aggregate a chain of convolutions: the bottleneck, CSP, C2f, ELAN and their variants.

CSP: "CSPNet: A New Backbone that can Enhance Learning Capability of CNN" (Wang et al., 2020).
ELAN: "Designing Network Design Strategies Through Gradient Path Analysis" (Wang et al., 2022).
GELAN: "YOLOv9: Learning What You Want to Learn Using Programmable Gradient Information" (Wang et al., 2024).
Each block maps (B, in_channels, H, W) to (B, out_channels, H, W).
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from rsablate.models.blocks.conv import Activation, Conv, RepConv
from rsablate.models.blocks.residual import ResidualBranch
from rsablate.models.builder import get_current_builder


class Bottleneck(ResidualBranch):
    """A convolution to `hidden` channels and a 3×3 one back to `channels`; `residual` adds the input."""

    def __init__(
        self, channels: int, hidden: int, kernel: int, *, residual: bool, activation: Activation = nn.SiLU
    ) -> None:
        super().__init__(
            Conv(channels, hidden, kernel, activation=activation),
            Conv(hidden, channels, 3, activation=activation),
            residual=residual,
        )


def build_bottleneck(
    channels: int,
    hidden: int,
    kernel: int,
    *,
    residual: bool,
    activation: Activation = nn.SiLU,
    default: Callable[[], nn.Module] | None = None,
) -> nn.Module:
    """Return a block's bottleneck: the `bottleneck` slot's option, else `default()`, else a `Bottleneck`.

    The other arguments are those of `Bottleneck`. An option receives those that its constructor names.
    """
    arguments = {"hidden": hidden, "kernel": kernel, "residual": residual, "activation": activation}
    default = default or partial(
        Bottleneck, channels, hidden, kernel, residual=residual, activation=activation
    )
    return get_current_builder().build_bottleneck(default, channels, **arguments)


class CrossStage(nn.Module):
    """The CSP block: concatenate `body`, which has `hidden` channels, with a 1×1 projection."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        body: Sequence[nn.Module],
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        self.main = nn.Sequential(Conv(in_channels, hidden, activation=activation), *body)
        self.bypass = Conv(in_channels, hidden, activation=activation)
        self.merge = Conv(2 * hidden, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.main(x), self.bypass(x)], 1))


class C3(CrossStage):
    """YOLOv5's block: a CSP block of `depth` bottlenecks, each a `kernel` convolution and a 3×3 one."""

    revision = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int,
        residual: bool,
        activation: Activation = nn.SiLU,
        kernel: int = 1,
    ) -> None:
        half = out_channels // 2
        body = [
            build_bottleneck(half, half, kernel, residual=residual, activation=activation)
            for _ in range(depth)
        ]
        super().__init__(in_channels, out_channels, half, body, activation)


class C2f(nn.Module):
    """YOLOv8's block: split the channels, chain `depth` units from one half, and concatenate all.

    Each half has `expansion * out_channels` channels. `make_unit(channels)` replaces the plain bottleneck.
    """

    revision = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int,
        residual: bool,
        activation: Activation = nn.SiLU,
        expansion: float = 0.5,
        make_unit: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        half = int(out_channels * expansion)
        if half < 2 or depth < 1:
            raise ValueError(
                f"expansion={expansion} must leave 2 or more channels, and depth={depth} must be positive"
            )
        make_unit = make_unit or partial(
            build_bottleneck, hidden=half, kernel=3, residual=residual, activation=activation
        )
        self.split = Conv(in_channels, 2 * half, activation=activation)
        self.chain = nn.ModuleList(make_unit(half) for _ in range(depth))
        self.join = Conv((2 + depth) * half, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        bypass, start = self.split(x).chunk(2, 1)
        # One copy here avoids two in the convolution, and lets the residual sum run vectorised.
        maps = [bypass, start.contiguous(memory_format=torch.channels_last)]
        for bottleneck in self.chain:
            maps.append(bottleneck(maps[-1]))
        return self.join(torch.cat(maps, 1))


class C2(nn.Module):
    """The neck block of YOLOv8-P6: `C2f` that concatenates only the chain's end and the bypass."""

    def __init__(self, in_channels: int, out_channels: int, depth: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.split = Conv(in_channels, 2 * half)
        self.chain = nn.Sequential(*(build_bottleneck(half, half, 3, residual=False) for _ in range(depth)))
        self.join = Conv(2 * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        start, bypass = self.split(x).chunk(2, 1)
        return self.join(
            torch.cat([self.chain(start.contiguous(memory_format=torch.channels_last)), bypass], 1)
        )


def make_c3k(channels: int, activation: Activation = nn.SiLU) -> C3:
    """Return YOLO11's nested unit: a `C3` of two residual bottlenecks with 3×3 convolutions."""
    return C3(channels, channels, 2, True, activation, kernel=3)


def build_narrow_bottleneck(channels: int, activation: Activation = nn.SiLU) -> nn.Module:
    """Return YOLO11's plain unit: a residual bottleneck through half of `channels`."""
    return build_bottleneck(channels, channels // 2, 3, residual=True, activation=activation)


class C3k2(C2f):
    """YOLO11's block: `C2f` of narrow bottlenecks, or of `C3` units if `nested`. All of them are residual."""

    revision = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        activation: Activation = nn.SiLU,
        expansion: float = 0.5,
        nested: bool = False,
    ) -> None:
        make_unit = partial(make_c3k if nested else build_narrow_bottleneck, activation=activation)
        super().__init__(in_channels, out_channels, depth, True, activation, expansion, make_unit)


class RepNCSPELAN(C2f):
    """YOLOv9's block: `C2f` of two units, each a CSP block of `depth` RepConv bottlenecks, then a `Conv`."""

    revision = 1

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, activation: Activation = nn.SiLU
    ) -> None:
        def make_rep_bottleneck(channels: int) -> Bottleneck:
            bottleneck = Bottleneck(channels, channels, 3, residual=True, activation=activation)
            bottleneck[0] = RepConv(channels, channels, activation)
            return bottleneck

        def make_unit(channels: int) -> nn.Sequential:
            half = channels // 2
            default = partial(make_rep_bottleneck, half)
            body = [
                build_bottleneck(half, half, 3, residual=True, activation=activation, default=default)
                for _ in range(depth)
            ]
            return nn.Sequential(
                CrossStage(channels, channels, half, body, activation),
                Conv(channels, channels, 3, activation=activation),
            )

        super().__init__(in_channels, out_channels, 2, True, activation, make_unit=make_unit)


class ELAN(nn.Module):
    """Concatenate two projections and every `tap`-th of `depth` 3×3 convolutions chained from one."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        hidden: int,
        chain_channels: int,
        depth: int,
        tap: int = 1,
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        self.tap = tap
        self.side = Conv(in_channels, hidden, activation=activation)
        self.start = Conv(in_channels, hidden, activation=activation)
        self.chain = nn.ModuleList(
            Conv(chain_channels if index else hidden, chain_channels, 3, activation=activation)
            for index in range(depth)
        )
        self.gather = Conv(2 * hidden + depth // tap * chain_channels, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.start(x)]
        for conv in self.chain:
            maps.append(conv(maps[-1]))
        return self.gather(torch.cat([self.side(x), *maps[:: self.tap]], 1))


class ELANBlock(ELAN):
    """The `ELAN` of YOLOv7's backbone, with four convolutions at a quarter of `out_channels`."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        quarter = out_channels // 4
        super().__init__(
            in_channels,
            out_channels,
            hidden=quarter,
            chain_channels=quarter,
            depth=4,
            tap=2,
            activation=activation,
        )
