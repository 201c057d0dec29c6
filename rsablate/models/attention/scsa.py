"""SCSA (Si et al., 2024).

"SCSA: Exploring the Synergistic Effects Between Spatial and Channel Attention".
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.attention.layers import gate_rows_and_columns
from rsablate.models.key_checks import (
    check_channel_count,
    check_kernel_sizes,
    check_positive_integers,
    resolve_group_count,
)


class SCSA(nn.Module):
    """Gate rows and columns by filters of several lengths, then channels by self-attention between them.

    Args:
        kernels: the filter length of each channel group.
        window: the size and stride of the average pool before the self-attention; at most the shorter side.
        heads: the head count is the largest divisor of `channels` up to this.
    """

    revision = 1

    def __init__(
        self, channels: int, kernels: Sequence[int] = (3, 5, 7, 9), window: int = 7, heads: int = 1
    ) -> None:
        super().__init__()
        check_kernel_sizes("kernels", *kernels)
        check_channel_count(channels, len(kernels))
        check_positive_integers(window=window)
        self.window, self.heads = window, resolve_group_count(channels, "heads", heads)
        self.width = width = channels // len(kernels)
        self.filters = nn.ModuleList(
            nn.Conv1d(width, width, size, padding=size // 2, groups=width) for size in kernels
        )
        self.row_norm = nn.GroupNorm(len(kernels), channels)
        self.column_norm = nn.GroupNorm(len(kernels), channels)
        self.pooled_norm = nn.GroupNorm(1, channels)
        # Initialised as the authors' depthwise 1×1 convolutions are.
        self.qkv_scales = nn.Parameter(torch.empty(3, channels, 1).uniform_(-1, 1))

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = self._filter_profile(x.mean(3)), self._filter_profile(x.mean(2))
        x = gate_rows_and_columns(x, self.row_norm(rows), self.column_norm(columns))
        tokens = self.pooled_norm(F.avg_pool2d(x, min(self.window, *x.shape[2:])).flatten(2))
        query, key, value = (
            (tokens * scale).unflatten(1, (self.heads, -1)) for scale in self.qkv_scales.unbind()
        )
        weights = ((query * query.shape[2] ** -0.5) @ key.mT).softmax(3)
        # The mean over positions commutes with the attention.
        logits = (weights @ value.mean(3, keepdim=True)).flatten(1)
        return x * logits.sigmoid().to(x.dtype)[..., None, None]

    def _filter_profile(self, profile: Tensor) -> Tensor:
        groups = profile.split(self.width, 1)
        return torch.cat([conv(group) for conv, group in zip(self.filters, groups, strict=True)], 1)
