""" "Learning to Upsample by Learning to Sample" (Liu et al., 2023)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class DySample(nn.Module):
    """Bilinear upsampling with predicted offsets. The CUDA backward pass is nondeterministic.

    Args:
        groups: number of channel groups with separate offsets; must divide `channels`.
        scope: scale of the offsets, in input pixels.
    """

    revision = 1

    def __init__(self, channels: int, groups: int = 4, scope: float = 0.25) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise ValueError(f"groups={groups} must divide the map's {channels} channels")
        self.groups, self.scope = groups, scope
        self.offset = nn.Conv2d(channels, groups * 2 * 4, 1)
        nn.init.normal_(self.offset.weight, std=0.001)
        assert self.offset.bias is not None
        nn.init.zeros_(self.offset.bias)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        # bfloat16 cannot distinguish neighbouring positions on a large map.
        offsets = F.pixel_shuffle(self.offset(x).float(), 2).reshape(-1, 2, 2 * height, 2 * width)
        columns = torch.arange(2 * width, device=x.device) / 2 + 0.25 + self.scope * offsets[:, 0]
        rows = torch.arange(2 * height, device=x.device)[:, None] / 2 + 0.25 + self.scope * offsets[:, 1]
        grid = torch.stack([2 * columns / width - 1, 2 * rows / height - 1], 3)
        grouped = x.float().reshape(batch * self.groups, -1, height, width)
        sampled = F.grid_sample(grouped, grid, padding_mode="border", align_corners=False)
        return sampled.view(batch, channels, 2 * height, 2 * width).to(
            x.dtype, memory_format=torch.channels_last
        )
