""" "Mixed Local Channel Attention for Object Detection" (Wan et al., 2023)."""

import torch
from torch import Tensor, nn

from rsablate.models.attention.eca import make_neighbour_conv
from rsablate.models.key_checks import check_positive_integers


class MixedLocalChannelAttention(nn.Module):
    """Multiply by the mean of two ECA gates: one of the whole map, and one of each cell of a grid.

    Args:
        cells: the number of grid cells along each side.
        kernel: number of neighbouring channels; None derives it from `channels` by ECA's rule.
    """

    revision = 1

    def __init__(self, channels: int, cells: int = 5, kernel: int | None = None) -> None:
        super().__init__()
        check_positive_integers(cells=cells)
        self.cells = cells
        self.local_gate = make_neighbour_conv(channels, kernel)
        self.global_gate = make_neighbour_conv(channels, kernel)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.movedim(1, 3)
        grid = pool_adaptively(pixels, self.cells, self.cells)
        local_gate = self.local_gate(grid.flatten(1)[:, None]).sigmoid().reshape(grid.shape)
        global_gate = self.global_gate(grid.mean((1, 2))[:, None]).sigmoid()[:, None]
        return (pixels * pool_adaptively((local_gate + global_gate) / 2, *x.shape[2:])).movedim(3, 1)


def pool_adaptively(pixels: Tensor, height: int, width: int) -> Tensor:
    """Average `pixels` (B, H, W, C) to (B, `height`, `width`, C), with the windows of `adaptive_avg_pool2d`.

    Unlike that function, it has a deterministic backward pass on CUDA and exports to ONNX at any size.
    """
    rows = _make_pooling_matrix(pixels, pixels.shape[1], height) @ pixels.flatten(2)
    return _make_pooling_matrix(pixels, pixels.shape[2], width) @ rows.unflatten(2, pixels.shape[2:])


def _make_pooling_matrix(pixels: Tensor, input_size: int, output_size: int) -> Tensor:
    """Return (1, output_size, input_size): each output cell averages the input cells that it overlaps."""
    input_starts = torch.arange(input_size, device=pixels.device) * output_size
    output_starts = torch.arange(output_size, device=pixels.device)[:, None] * input_size
    overlaps = (input_starts < output_starts + input_size) & (output_starts < input_starts + output_size)
    weights = overlaps.to(pixels.dtype)
    return (weights / weights.sum(1, keepdim=True))[None]
