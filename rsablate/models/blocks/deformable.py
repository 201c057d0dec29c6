"""Modulated deformable convolution.

"Deformable ConvNets v2: More Deformable, Better Results" (Zhu et al., 2019).
It is built on `grid_sample`, because torchvision's operator is unsafe in a CUDA graph and has no ONNX export.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TAP_COUNT = 9


def make_offset_conv(channels: int) -> nn.Conv2d:
    """Return the zero-initialised convolution that predicts the `offsets` of a `DeformableConv`."""
    layer = nn.Conv2d(channels, 3 * TAP_COUNT, 3, padding=1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class DeformableConv(nn.Module):
    """A bias-free 3×3 convolution whose taps are displaced and scaled at each output position."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        # Input channel 9 * c + tap is that tap of channel c, so the weight has a 3×3 kernel's order.
        self.conv = nn.Conv2d(TAP_COUNT * in_channels, out_channels, 1, bias=False)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Map `x` (B, in_channels, H, W) to (B, out_channels, H / stride, W / stride).

        `offsets` is (B, 27, H / stride, W / stride): for each tap in row-major order its vertical and its
        horizontal displacement in pixels, then the 9 logits of the taps' scales.
        """
        # Half precision cannot resolve positions within a pixel.
        offsets = offsets.to(torch.promote_types(offsets.dtype, torch.float32))
        rows, columns, window = (
            torch.arange(count, device=x.device, dtype=offsets.dtype) for count in (*offsets.shape[2:], 3)
        )
        vertical, horizontal = offsets[:, : 2 * TAP_COUNT].unflatten(1, (3, 3, 2)).unbind(3)
        vertical = vertical + (window[:, None, None, None] + rows[:, None] * self.stride)
        horizontal = horizontal + (window[:, None, None] + columns * self.stride)
        # Window index 1 is the centre, and pixel i is at (2i + 1) / size - 1.
        grid = torch.stack([(2 * horizontal - 1) / x.shape[3], (2 * vertical - 1) / x.shape[2]], -1) - 1
        samples = F.grid_sample(x.to(grid.dtype), grid.flatten(1, 3), align_corners=False).to(x.dtype)
        scales = offsets[:, None, 2 * TAP_COUNT :].sigmoid().to(x.dtype)
        return self.conv((samples.unflatten(2, (TAP_COUNT, -1)) * scales).flatten(1, 2))
