"""Sub-pixel convolution (Shi et al., 2016).

"Real-Time Single Image and Video Super-Resolution Using an Efficient Sub-Pixel Convolutional Neural Network".
"""

import torch
from torch import Tensor, nn

from rsablate.models.blocks import shuffle_pixels


class SubPixel(nn.Module):
    """Predict four values per channel and rearrange them into 2×2 pixels."""

    revision = 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.expand = nn.Conv2d(channels, 4 * channels, 1)
        # Equal filters initialise it as nearest upsampling of a projection, without checkerboard artefacts.
        with torch.no_grad():
            for parameter in self.expand.parameters():
                parameter.copy_(parameter[::4].repeat_interleave(4, 0))

    def forward(self, x: Tensor) -> Tensor:
        return shuffle_pixels(self.expand(x).movedim(1, 3), 2).movedim(3, 1)
