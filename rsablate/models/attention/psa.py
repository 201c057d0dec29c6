"""Partial self-attention (PSA, C2PSA), and its transformer layer, which YOLO12's area attention shares.

"YOLOv10: Real-Time End-to-End Object Detection" (Wang et al., 2024).
"YOLOv12: Attention-Centric Real-Time Object Detectors" (Tian et al., 2025).
"""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Conv


class SelfAttention(nn.Module):
    """Multi-head attention over the pixels of (B, channels, H, W), plus a depthwise filter of the values.

    Args:
        channels: of the input and the output.
        head_channels: the least channel count of a head's values, unless `channels` is lower.
        key_ratio: ratio of a head's key channels to its value channels.
        kernel: the size of the depthwise filter, which encodes position.
        areas: the pixels, in row-major order, form this many equal runs that attend only to themselves.
    """

    def __init__(
        self, channels: int, head_channels: int = 64, key_ratio: float = 0.5, kernel: int = 3, areas: int = 1
    ) -> None:
        super().__init__()
        counts = range(1, max(1, channels // head_channels) + 1)
        self.heads, self.areas = max(count for count in counts if channels % count == 0), areas
        value_channels = channels // self.heads
        key_channels = max(1, int(value_channels * key_ratio))
        self.split_sizes = [key_channels, key_channels, value_channels]
        self.qkv = Conv(channels, self.heads * sum(self.split_sizes), activation=nn.Identity)
        self.position = Conv(channels, channels, kernel, activation=nn.Identity, groups=channels)
        self.output = Conv(channels, channels, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        pixels = self.qkv(x).permute(0, 2, 3, 1)
        tokens = pixels.reshape(batch_size * self.areas, -1, self.heads, sum(self.split_sizes))
        query, key, value = tokens.transpose(1, 2).split(self.split_sizes, -1)
        # The fused attention kernels have no deterministic backward pass on CUDA.
        weights = ((query * self.split_sizes[0] ** -0.5) @ key.transpose(2, 3)).softmax(-1)
        attended, values = (
            heads.transpose(1, 2).reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
            for heads in (weights @ value, value)
        )
        return self.output(attended + self.position(values))


class AttentionLayer(nn.Module):
    """A residual `attention`, by default `SelfAttention(channels)`, then a residual feed-forward network."""

    def __init__(self, channels: int, attention: nn.Module | None = None) -> None:
        super().__init__()
        self.attention = attention or SelfAttention(channels)
        self.feed_forward = nn.Sequential(
            Conv(channels, 2 * channels), Conv(2 * channels, channels, activation=nn.Identity)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class PartialSelfAttention(nn.Module):
    """Pass half of the channels through `depth` transformer layers. Memory grows as (H·W)²."""

    revision = 1

    def __init__(self, channels: int, depth: int = 1) -> None:
        super().__init__()
        half = channels // 2
        self.split = Conv(channels, 2 * half)
        self.chain = nn.Sequential(*(AttentionLayer(half) for _ in range(depth)))
        self.join = Conv(2 * half, channels)

    def forward(self, x: Tensor) -> Tensor:
        bypass, start = self.split(x).chunk(2, 1)
        return self.join(torch.cat([bypass, self.chain(start)], 1))


def make_pool_attention(in_channels: int, out_channels: int) -> PartialSelfAttention:
    """Return the PSA that follows a base model's pyramid pooling. The two channel counts are equal."""
    return PartialSelfAttention(out_channels)
