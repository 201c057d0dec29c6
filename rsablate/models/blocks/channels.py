"""Layers and rearrangements along the channel axis, which keep the channels-last memory format."""

from torch import Tensor, nn


def make_channel_mlp(channels: int, reduction: int, *, bias: bool = True) -> nn.Sequential:
    """Return two linear layers over the last axis, with `channels // reduction` hidden units."""
    hidden = max(1, channels // reduction)
    return nn.Sequential(nn.Linear(channels, hidden, bias), nn.ReLU(), nn.Linear(hidden, channels, bias))


def shuffle_channels(x: Tensor, groups: int) -> Tensor:
    """Interleave the `groups` channel groups of `x` (B, C, H, W), as in ShuffleNet (Zhang et al., 2018)."""
    pixels = x.permute(0, 2, 3, 1).unflatten(3, (groups, -1))
    return pixels.transpose(3, 4).flatten(3).permute(0, 3, 1, 2)


def shuffle_pixels(pixels: Tensor, scale: int) -> Tensor:
    """Map `pixels` (B, H, W, C·s²) to (B, H·s, W·s, C) for s = `scale`, in PyTorch's channel order.

    Channel c·s² + dy·s + dx becomes position (dy, dx) of channel c.
    """
    batch, height, width, _ = pixels.shape
    blocks = pixels.unflatten(3, (-1, scale, scale)).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, height * scale, width * scale, -1)
