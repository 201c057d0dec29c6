"""AIFI, of RT-DETR: "DETRs Beat YOLOs on Real-time Object Detection" (Zhao et al., 2024)."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.key_checks import check_channel_count, check_positive_integers, resolve_group_count


class AIFI(nn.Module):
    """One post-norm transformer layer over the pixels. Memory grows as (H·W)².

    A 1×1 `Conv` precedes it if `in_channels` and `out_channels` differ.

    Args:
        heads: the head count is the largest divisor of `out_channels` up to this.
        feed_forward_channels: the hidden width of the feed-forward network.
    """

    revision = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        heads: int = 8,
        feed_forward_channels: int = 1024,
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__()
        check_channel_count(out_channels, 4)
        check_positive_integers(feed_forward_channels=feed_forward_channels)
        self.projection = (
            Conv(in_channels, out_channels, activation=activation)
            if in_channels != out_channels
            else nn.Identity()
        )
        heads = resolve_group_count(out_channels, "heads", heads)
        self.attention = nn.MultiheadAttention(out_channels, heads, batch_first=True)
        self.attention_norm = nn.LayerNorm(out_channels)
        self.feed_forward = nn.Sequential(
            nn.Linear(out_channels, feed_forward_channels),
            nn.GELU(),
            nn.Linear(feed_forward_channels, out_channels),
        )
        self.output_norm = nn.LayerNorm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.projection(x).movedim(1, 3)
        tokens, positioned = pixels.flatten(1, 2), (pixels + encode_positions(pixels)).flatten(1, 2)
        # Requesting the weights avoids the fused kernels, whose backward pass is not deterministic on CUDA.
        attended, _ = self.attention(positioned, positioned, tokens, average_attn_weights=False)
        tokens = self.attention_norm(tokens + attended)
        tokens = self.output_norm(tokens + self.feed_forward(tokens))
        return tokens.to(pixels.dtype).unflatten(1, pixels.shape[1:3]).movedim(3, 1)


def encode_positions(pixels: Tensor) -> Tensor:
    """Return the float32 code (H, W, C) of `pixels` (B, H, W, C): sin and cos of the row, then the column."""
    _, height, width, channels = pixels.shape
    rows, columns, indices = (
        torch.arange(count, device=pixels.device, dtype=torch.float32)
        for count in (height, width, channels // 4)
    )
    frequencies = 10000 ** (-4 * indices / channels)
    angles = rows[:, None, None] * frequencies, columns[:, None] * frequencies
    waves = [wave for angle in angles for wave in (angle.sin(), angle.cos())]
    return torch.cat([wave.expand(height, width, -1) for wave in waves], 2)
