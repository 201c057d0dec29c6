"""Layers that several attention modules share."""

from torch import Tensor, nn


def make_depthwise_conv(channels: int, height: int, width: int, dilation: int = 1) -> nn.Conv2d:
    """Return a depthwise convolution with a bias and an odd `height` × `width` kernel, keeping the size."""
    padding = dilation * (height // 2), dilation * (width // 2)
    return nn.Conv2d(channels, channels, (height, width), padding=padding, dilation=dilation, groups=channels)


def gate_rows_and_columns(x: Tensor, row_logits: Tensor, column_logits: Tensor) -> Tensor:
    """Multiply `x` (B, C, H, W) by the sigmoids of `row_logits` (B, C, H) and `column_logits` (B, C, W)."""
    rows, columns = (logits.sigmoid().to(x.dtype).mT.contiguous() for logits in (row_logits, column_logits))
    return (x.movedim(1, 3) * rows[:, :, None] * columns[:, None]).movedim(3, 1)
