"""The CSC module of SCS-YOLO (Kuang et al., 2025, Science Technology and Engineering 25(20))."""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import make_channel_mlp, shuffle_pixels

# Permutations of the axes (B, H/s, dy, W/s, dx, C). "unshuffle" inverts the pixel shuffle exactly.
FOCUS_ORDERS = {"slices": (0, 1, 3, 4, 2, 5), "unshuffle": (0, 1, 3, 5, 2, 4)}


class CSC(nn.Module):
    """Gate four rearrangements of the pyramid pooling's output jointly and sum them. Keeps the shape.

    Args:
        reduction: ratio of the gate's input to its hidden channel count.
        order: "slices", or "unshuffle" for a control in which every rearrangement is the identity.
    """

    revision = 1

    def __init__(self, channels: int, reduction: int = 4, order: str = "slices") -> None:
        super().__init__()
        if order not in FOCUS_ORDERS:
            raise ValueError(f"order must be {' or '.join(FOCUS_ORDERS)}, not '{order}'")
        if channels % 16:
            raise ValueError(f"CSC needs a multiple of 16 channels, and the pooled map has {channels}")
        self.order = order
        self.gate = make_channel_mlp(4 * channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        concatenated = torch.cat(self.compute_branches(x.movedim(1, 3)), 3)
        gated = concatenated * self.gate(concatenated).sigmoid()
        return gated.unflatten(3, (4, -1)).sum(3, dtype=gated.dtype).movedim(3, 1)

    def compute_branches(self, pixels: Tensor) -> list[Tensor]:
        """Return the four rearrangements of a (B, H, W, C) map."""
        height, width = pixels.shape[1:3]
        padded = _pad_to_multiple(_pad_to_multiple(pixels, 1, 4), 2, 4)
        return [
            *(
                shuffle_pixels(self._unshuffle_pixels(padded, scale), scale)[:, :height, :width]
                for scale in (4, 2)
            ),
            *(self._unshuffle_pixels(shuffle_pixels(pixels, scale), scale) for scale in (2, 4)),
        ]

    def _unshuffle_pixels(self, pixels: Tensor, scale: int) -> Tensor:
        blocks = pixels.unflatten(2, (-1, scale)).unflatten(1, (-1, scale))
        return blocks.permute(FOCUS_ORDERS[self.order]).flatten(3)


def _pad_to_multiple(x: Tensor, axis: int, multiple: int) -> Tensor:
    """Repeat the last slice. F.pad would too, but its CUDA backward pass is nondeterministic."""
    padding = -x.shape[axis] % multiple
    return torch.cat([x, *[x.narrow(axis, -1, 1)] * padding], axis) if padding else x
