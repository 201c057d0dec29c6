"""Overlap and distance measures between pairs of xyxy boxes. Users' box losses import `BoxPairs`."""

import math
from functools import cached_property

import torch
from torch import Tensor

EPS = 1e-7


class Span:
    """A predicted and a target interval along one axis.

    Attributes:
        length: Length of the predicted interval.
        target_length: Length of the target interval.
        overlap: Length of the intersection; negative when the intervals are disjoint.
    """

    def __init__(self, start: Tensor, end: Tensor, target_start: Tensor, target_end: Tensor) -> None:
        self._start, self._target_start = start, target_start
        self.length = end - start
        self.target_length = target_end - target_start
        self.overlap = torch.minimum(end, target_end) - torch.maximum(start, target_start)

    @cached_property
    def enclosing(self) -> Tensor:
        """The length of the shortest interval that contains both."""
        return self.length + self.target_length - self.overlap

    @cached_property
    def offset(self) -> Tensor:
        """The predicted centre minus the target's."""
        target_centre = torch.add(self._target_start, self.target_length, alpha=0.5)
        return torch.add(self._start, self.length, alpha=0.5) - target_centre

    @cached_property
    def excess(self) -> Tensor:
        """The predicted length minus the target's."""
        return self.length - self.target_length


class BoxPairs:
    """Pairs of boxes, whose measures are computed on first access and cached.

    Every measure has the broadcast shape of the arguments, without the last dimension.

    Args:
        predicted: (..., 4) xyxy boxes.
        target: (..., 4) xyxy boxes that broadcast with `predicted`.

    Attributes:
        predicted: The first argument.
        target: The second argument.
        x: The horizontal intervals.
        y: The vertical intervals.
    """

    def __init__(self, predicted: Tensor, target: Tensor) -> None:
        self.predicted, self.target = predicted, target
        x1, y1, x2, y2 = predicted.unbind(-1)
        target_x1, target_y1, target_x2, target_y2 = target.unbind(-1)
        self.x = Span(x1, x2, target_x1, target_x2)
        self.y = Span(y1, y2, target_y1, target_y2)

    def scale_boxes(self, factor: float) -> "BoxPairs":
        """Return the pairs with the sides of both boxes multiplied by `factor`, about their own centres."""
        # Rolling by 2 gives each coordinate its opposite edge.
        fraction = (1 - factor) / 2
        return BoxPairs(*(boxes.lerp(boxes.roll(2, -1), fraction) for boxes in (self.predicted, self.target)))

    @cached_property
    def intersection(self) -> Tensor:
        """The area of the intersection."""
        return self.x.overlap.relu() * self.y.overlap.relu()

    @cached_property
    def union(self) -> Tensor:
        """The area of the union, plus `EPS`."""
        target_area = self.x.target_length * self.y.target_length + EPS
        return torch.addcmul(target_area, self.x.length, self.y.length) - self.intersection

    @cached_property
    def iou(self) -> Tensor:
        """The intersection over union."""
        return self.intersection / self.union

    @cached_property
    def squared_distance(self) -> Tensor:
        """The squared distance between the centres."""
        return torch.addcmul(self.x.offset.square(), self.y.offset, self.y.offset)

    @cached_property
    def squared_diagonal(self) -> Tensor:
        """The squared diagonal of the smallest enclosing box, plus `EPS`."""
        return torch.addcmul(self.x.enclosing.square(), self.y.enclosing, self.y.enclosing) + EPS

    @cached_property
    def distance_iou(self) -> Tensor:
        """DIoU (Zheng et al., 2020)."""
        return torch.addcdiv(self.iou, self.squared_distance, self.squared_diagonal, value=-1)

    @cached_property
    def complete_iou(self) -> Tensor:
        """CIoU (Zheng et al., 2020). No gradient flows through the weight of the aspect-ratio penalty."""
        target_angle = torch.atan(self.x.target_length / (self.y.target_length + EPS))
        angle = torch.atan(self.x.length / (self.y.length + EPS))
        aspect_penalty = (target_angle - angle).square() * (4 / math.pi**2)
        # The clamp prevents 0 / 0 when rounding puts the IoU of equal boxes at or above 1.
        penalty_weight = (aspect_penalty / (1 - self.iou + aspect_penalty).clamp(min=EPS)).detach()
        return torch.addcmul(self.distance_iou, penalty_weight, aspect_penalty, value=-1)
