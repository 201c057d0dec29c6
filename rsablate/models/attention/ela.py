""" "ELA: Efficient Local Attention for Deep Convolutional Neural Networks" (Xu and Wan, 2024)."""

from torch import Tensor, nn

from rsablate.models.attention.layers import gate_rows_and_columns
from rsablate.models.key_checks import check_kernel_sizes, resolve_group_count


class EfficientLocalAttention(nn.Module):
    """Gate each row and each column of every channel by a shared depthwise filter of their means (ELA-B).

    Args:
        kernel: the length of the filter.
        groups: the GroupNorm's group count is the largest divisor of `channels` up to this.
    """

    revision = 1

    def __init__(self, channels: int, kernel: int = 7, groups: int = 16) -> None:
        super().__init__()
        check_kernel_sizes("kernel", kernel)
        self.gate = nn.Sequential(
            nn.Conv1d(channels, channels, kernel, padding=kernel // 2, groups=channels, bias=False),
            nn.GroupNorm(resolve_group_count(channels, "groups", groups), channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return gate_rows_and_columns(x, self.gate(x.mean(3)), self.gate(x.mean(2)))
