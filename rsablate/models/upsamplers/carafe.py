""" "CARAFE: Content-Aware ReAssembly of FEatures" (Wang et al., 2019)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CARAFE(nn.Module):
    """Compute each output pixel as a predicted weighted sum of the window around its source pixel.

    Args:
        hidden: channel count of the kernel predictor.
        window: side of the reassembly window; odd.
        kernel: kernel size of the kernel predictor; odd.
    """

    revision = 1

    def __init__(self, channels: int, hidden: int = 64, window: int = 5, kernel: int = 3) -> None:
        super().__init__()
        if window % 2 == 0 or kernel % 2 == 0:
            raise ValueError(f"window={window} and kernel={kernel} must both be odd")
        self.window = window
        self.compress = nn.Conv2d(channels, hidden, 1)
        self.encode = nn.Conv2d(hidden, 4 * window**2, kernel, padding=kernel // 2)
        nn.init.xavier_uniform_(self.compress.weight)
        nn.init.normal_(self.encode.weight, std=0.001)
        for bias in (self.compress.bias, self.encode.bias):
            assert bias is not None
            nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        logits = self.encode(self.compress(x)).movedim(1, 3).unflatten(3, (-1, 4))
        weights = logits.transpose(3, 4).softmax(4)
        margin = self.window // 2
        padded = F.pad(x.movedim(1, 3), (0, 0, margin, margin, margin, margin))
        windows = padded.unfold(1, self.window, 1).unfold(2, self.window, 1).movedim(3, 5).flatten(3, 4)
        # The four outputs of a source pixel share its window, so windows are extracted at the input's size.
        blocks = torch.matmul(weights, windows).unflatten(3, (2, 2)).transpose(2, 3)
        return blocks.reshape(batch, 2 * height, 2 * width, channels).movedim(3, 1)
