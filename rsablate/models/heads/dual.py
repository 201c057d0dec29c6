"""The NMS-free head of YOLOv10 and YOLO26.

"YOLOv10: Real-Time End-to-End Object Detection" (Wang et al., 2024).
"""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from rsablate.models.heads.anchor_free import DepthwiseHead, DistanceHead


class DualHead(DistanceHead):
    """Two `DepthwiseHead`s with equal initial weights, and the same arguments.

    Attributes:
        one_to_many: trains the features, and runs in training mode only. None after fusing.
        one_to_one: predicts each object once. It passes no gradient to the features.
    """

    revision = 1
    needs_nms = False
    has_one_to_one_branch = True

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], num_classes: int, bins: bool = True
    ) -> None:
        super().__init__(strides, num_classes, bins)
        branch = DepthwiseHead(channels, strides, num_classes, bins=bins)
        self.one_to_many: DepthwiseHead | None = branch
        self.one_to_one = copy.deepcopy(branch)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        if not self.training or self.one_to_many is None:
            return self.one_to_one(features)
        return [*self.one_to_many(features), *self.one_to_one([x.detach() for x in features])]

    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return super().decode(maps[-len(self.strides) :])

    def get_box_layers(self) -> list[nn.Conv2d]:
        return [layer for branch in self._get_branches() for layer in branch.get_box_layers()]

    def get_output_layers(self) -> list[nn.Conv2d]:
        return [layer for branch in self._get_branches() for layer in branch.get_output_layers()]

    def fold_for_inference(self) -> None:
        self.one_to_many = None

    def _get_branches(self) -> list[DepthwiseHead]:
        return [branch for branch in (self.one_to_many, self.one_to_one) if branch is not None]
