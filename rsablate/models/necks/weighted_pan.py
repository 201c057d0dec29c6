"""The base model's neck with a learned weight on each input of a concatenation.

The weights are those of "EfficientDet: Scalable and Efficient Object Detection" (Tan et al., 2020).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsablate.models.necks.pan import PathAggregation


class WeightedConcat(nn.Module):
    """BiFPN's normalised weights, on a concatenation rather than a sum."""

    def __init__(self, input_count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(input_count))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return torch.cat(self.apply_weights(maps), 1)

    def apply_weights(self, maps: Sequence[Tensor]) -> list[Tensor]:
        positive = self.weights.relu()
        normalised = positive / (positive.sum() + 1e-4)
        return [x * weight for x, weight in zip(maps, normalised.unbind(), strict=True)]


class WeightedPAN(PathAggregation):
    """`PathAggregation` with `WeightedConcat` in place of each concatenation."""

    revision = 1

    def make_join(self, first_channels: int, second_channels: int) -> nn.Module:
        return WeightedConcat(2)
