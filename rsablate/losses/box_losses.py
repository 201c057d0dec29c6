"""Stateless box losses. `wiou.py` has one that keeps a running statistic.

Each `forward` maps `predicted` and `target` boxes, both (N, 4) xyxy in input pixels, to (N,) losses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rsablate.errors import UserError
from rsablate.losses.geometry import EPS, BoxPairs, Span
from rsablate.losses.validation import check_number


class IoULoss(nn.Module):
    """One minus the intersection over union, and the base class of every loss that contains the IoU.

    A subclass overrides `compute_loss`. The arguments modify its result, and their defaults have no effect.

    Args:
        inner_ratio: Replaces the IoU term by the IoU of both boxes scaled by this factor about their centres.
            "Inner-IoU: More Effective Intersection over Union Loss with Auxiliary Bounding Box"
            (Zhang et al., 2023).
        focaler_interval: [lower, upper]. Maps the IoU term linearly from this interval to 0..1, clamped.
            "Focaler-IoU: More Focused Intersection over Union Loss" (Zhang and Zhang, 2024).
        nwd_weight: The result is this fraction of `NWDLoss`, plus the remaining fraction of this loss.
        nwd_constant: The `constant` of that `NWDLoss`.
    """

    revision = 1

    def __init__(
        self,
        *,
        inner_ratio: float = 1.0,
        focaler_interval: Sequence[float] = (0, 1),
        nwd_weight: float = 0.0,
        nwd_constant: float = 12.8,
    ) -> None:
        super().__init__()
        self.inner_ratio = check_number("box_loss.inner_ratio", inner_ratio, exclusive=True)
        self.focaler_interval = _check_interval("box_loss.focaler_interval", focaler_interval)
        self.nwd_weight = check_number("box_loss.nwd_weight", nwd_weight, maximum=1)
        self.nwd_constant = check_number("box_loss.nwd_constant", nwd_constant, exclusive=True)

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        pairs = BoxPairs(predicted, target)
        losses = self.compute_loss(pairs)
        if self.inner_ratio != 1 or self.focaler_interval != (0, 1):
            losses = losses + pairs.iou - self._compute_modified_iou(pairs)
        if self.nwd_weight:
            losses = losses.lerp(_compute_nwd_loss(pairs, self.nwd_constant), self.nwd_weight)
        return losses

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        """Return the (N,) unmodified losses."""
        return 1 - pairs.iou

    def _compute_modified_iou(self, pairs: BoxPairs) -> Tensor:
        iou = pairs.iou if self.inner_ratio == 1 else pairs.scale_boxes(self.inner_ratio).iou
        lower, upper = self.focaler_interval
        return ((iou - lower) / (upper - lower)).clamp(0, 1)


def _check_interval(key: str, interval: Any) -> tuple[float, float]:
    if isinstance(interval, list | tuple) and len(interval) == 2:
        lower, upper = (check_number(key, bound, maximum=1) for bound in interval)
        if lower < upper:
            return lower, upper
    raise UserError(f"{key} must be [lower,upper] with lower < upper, such as [0,0.95], got {interval!r}.")


class GIoULoss(IoULoss):
    """The IoU loss plus the fraction of the enclosing box that neither box covers.

    "Generalized Intersection over Union: A Metric and a Loss for Bounding Box Regression"
    (Rezatofighi et al., 2019).
    """

    revision = 1

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        enclosing_area = pairs.x.enclosing * pairs.y.enclosing + EPS
        return 1 - pairs.iou + (enclosing_area - pairs.union) / enclosing_area


class DIoULoss(IoULoss):
    """The IoU loss plus the squared centre distance, normalised by the enclosing box's squared diagonal.

    "Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression" (Zheng et al., 2020).
    """

    revision = 1

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        return 1 - pairs.distance_iou


class CIoULoss(IoULoss):
    """The DIoU loss plus an aspect-ratio penalty.

    "Distance-IoU Loss: Faster and Better Learning for Bounding Box Regression" (Zheng et al., 2020).
    """

    revision = 1

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        return 1 - pairs.complete_iou


class EIoULoss(IoULoss):
    """The DIoU loss plus width and height penalties, without the paper's focal weighting.

    "Focal and Efficient IOU Loss for Accurate Bounding Box Regression" (Zhang et al., 2022).
    """

    revision = 1

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        width_penalty, height_penalty = (
            (span.excess / (span.enclosing + EPS)).square() for span in (pairs.x, pairs.y)
        )
        return 1 - pairs.distance_iou + width_penalty + height_penalty


class SIoULoss(IoULoss):
    """The IoU loss plus a shape cost and a distance cost that depends on the angle between the centres.

    "SIoU Loss: More Powerful Learning for Bounding Box Regression" (Gevorgyan, 2022).

    Args:
        theta: Exponent of the shape cost.
        modifiers: See `IoULoss`.
    """

    revision = 1

    def __init__(self, theta: float = 1.0, **modifiers: Any) -> None:
        super().__init__(**modifiers)
        self.theta = theta

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        # Equals the paper's 1 - 2 sin²(arcsin(|dy| / distance) - π/4), whose gradient is infinite at dx = 0.
        angle_cost = 2 * (pairs.x.offset * pairs.y.offset).abs() / (pairs.squared_distance + EPS)
        iou_loss = 1 - pairs.iou
        x_cost, y_cost = (self._compute_axis_cost(span, angle_cost) for span in (pairs.x, pairs.y))
        return iou_loss + (x_cost + y_cost) / 2

    def _compute_axis_cost(self, span: Span, angle_cost: Tensor) -> Tensor:
        distance_cost = 1 - torch.exp((angle_cost - 2) * (span.offset / (span.enclosing + EPS)).square())
        shape_cost = 1 - torch.exp(
            -span.excess.abs() / (torch.maximum(span.length, span.target_length) + EPS)
        )
        return distance_cost + shape_cost.clamp(min=EPS) ** self.theta


class MPDIoULoss(IoULoss):
    """The IoU loss plus the squared distances between corresponding corners.

    "MPDIoU: A Loss for Efficient and Accurate Bounding Box Regression" (Ma and Xu, 2023).

    Args:
        image_size: Side of the square input in pixels. Its squared diagonal normalises the distances.
        modifiers: See `IoULoss`.
    """

    revision = 1

    def __init__(self, image_size: int, **modifiers: Any) -> None:
        super().__init__(**modifiers)
        self.image_size = image_size

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        squared_distances = (pairs.predicted - pairs.target).square().sum(-1)
        return 1 - pairs.iou + squared_distances / (2 * self.image_size**2)


class PIoULoss(IoULoss):
    """The IoU loss plus a penalty on the distances between matching edges, relative to the target's size.

    "Powerful-IoU: More straightforward and faster bounding box regression loss with a nonmonotonic focusing
    mechanism" (Liu et al., 2024).

    Args:
        version: 1, or 2, which multiplies the loss by a non-monotonic function of the penalty.
        focusing: The paper's lambda, in version 2.
        modifiers: See `IoULoss`.
    """

    revision = 1

    def __init__(self, version: int = 2, focusing: float = 1.3, **modifiers: Any) -> None:
        super().__init__(**modifiers)
        if version not in (1, 2):
            raise UserError(f"box_loss.version must be 1 or 2, got {version!r}.")
        self.version = version
        self.focusing = check_number("box_loss.focusing", focusing, exclusive=True)

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        left, top, right, bottom = (pairs.predicted - pairs.target).abs().unbind(-1)
        width, height = pairs.x.target_length + EPS, pairs.y.target_length + EPS
        penalty = ((left + right) / width + (top + bottom) / height) / 4
        losses = 2 - pairs.iou - torch.exp(-penalty.square())
        if self.version == 1:
            return losses
        quality = self.focusing * torch.exp(-penalty)
        return 3 * quality * torch.exp(-quality.square()) * losses


class ShapeIoULoss(IoULoss):
    """The IoU loss plus distance and shape costs, whose axes are weighted by the target's shape.

    "Shape-IoU: More Accurate Metric considering Bounding Box Shape and Scale" (Zhang and Zhang, 2023).

    Args:
        scale: Exponent of the target's sides in the weights. At 0, both weights are 1.
        modifiers: See `IoULoss`.
    """

    revision = 1

    def __init__(self, scale: float = 0.0, **modifiers: Any) -> None:
        super().__init__(**modifiers)
        self.scale = check_number("box_loss.scale", scale)

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        width, height = ((span.target_length + EPS) ** self.scale for span in (pairs.x, pairs.y))
        losses = 1 - pairs.iou
        # The weights are crossed: the height's fraction weights the horizontal costs.
        for span, side in ((pairs.x, height), (pairs.y, width)):
            weight = 2 * side / (width + height)
            size_error = span.excess.abs() / (torch.maximum(span.length, span.target_length) + EPS)
            distance_cost = weight * span.offset.square() / pairs.squared_diagonal
            losses = losses + distance_cost + (1 - torch.exp(-weight * size_error)) ** 4 / 2
        return losses


class NWDLoss(nn.Module):
    """One minus the normalised Wasserstein distance between boxes modelled as 2D Gaussians.

    "A Normalized Gaussian Wasserstein Distance for Tiny Object Detection" (Wang et al., 2021).

    Args:
        constant: The paper's C, in input pixels, which divides the Wasserstein distance.
    """

    revision = 1

    def __init__(self, constant: float = 12.8) -> None:
        super().__init__()
        self.constant = check_number("box_loss.constant", constant, exclusive=True)

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        return _compute_nwd_loss(BoxPairs(predicted, target), self.constant)


def _compute_nwd_loss(pairs: BoxPairs, constant: float) -> Tensor:
    squared_wasserstein = pairs.squared_distance + (pairs.x.excess.square() + pairs.y.excess.square()) / 4
    return 1 - torch.exp(-torch.sqrt(squared_wasserstein + EPS) / constant)
