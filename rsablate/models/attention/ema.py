""" "Efficient Multi-Scale Attention Module with Cross-Spatial Learning" (Ouyang et al., 2023)."""

import torch
from torch import Tensor, nn


class EfficientMultiScaleAttention(nn.Module):
    """Gate positions within channel groups, crossing a 1×1 and a 3×3 branch.

    Args:
        groups: number of channel groups; must divide `channels`.
    """

    revision = 1

    def __init__(self, channels: int, groups: int = 8) -> None:
        super().__init__()
        if groups < 1 or channels % groups:
            raise ValueError(f"groups={groups} must divide the stage's {channels} channels")
        self.groups = groups
        width = channels // groups
        self.profile = nn.Conv2d(width, width, 1)
        self.local = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.GroupNorm(width, width)

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(1, (self.groups, -1))
        # One copy folds the groups into the batch and keeps the channels last.
        folded = grouped.movedim(2, 4).flatten(0, 1).movedim(3, 1)
        profiles = self.profile(torch.cat([folded.mean(3), folded.mean(2)], 2)[..., None])
        rows, columns = profiles.sigmoid().split(list(x.shape[2:]), 2)
        gated = self.norm(folded * rows * columns.transpose(2, 3))
        local = self.local(folded)
        logits = (_compute_channel_weights(gated) * local + _compute_channel_weights(local) * gated).sum(
            1, keepdim=True
        )
        gate = logits.sigmoid().to(x.dtype).unflatten(0, (-1, self.groups))
        return (grouped * gate).flatten(1, 2)


def _compute_channel_weights(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True).softmax(1)
