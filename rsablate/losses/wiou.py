"""Wise-IoU: Bounding Box Regression Loss with Dynamic Focusing Mechanism (Tong et al., 2023)."""

import math
from typing import Any

import torch
from torch import Tensor

from rsablate.errors import UserError
from rsablate.losses.box_losses import IoULoss
from rsablate.losses.geometry import EPS, BoxPairs


class WIoULoss(IoULoss):
    """The IoU loss scaled by the centre distance and, from version 2, by a function of the outlier degree.

    A pair's outlier degree is its IoU loss divided by the running mean of the IoU loss.

    Args:
        version: 1 (no focusing), 2 (monotonic focusing) or 3 (non-monotonic focusing).
        momentum: Weight of each batch in the running mean, from 0 to 1.
        gamma: Exponent of the outlier degree in version 2.
        alpha: Base of the exponential decay of the gradient gain in version 3.
        delta: Outlier degree at which the gradient gain is 1 in version 3.
        modifiers: See `IoULoss`.
    """

    revision = 1
    mean_iou_loss: Tensor

    def __init__(
        self,
        version: int = 3,
        momentum: float = 0.01,
        gamma: float = 0.5,
        alpha: float = 1.9,
        delta: float = 3.0,
        **modifiers: Any,
    ) -> None:
        super().__init__(**modifiers)
        if version not in (1, 2, 3):
            raise UserError(f"box_loss.version must be 1, 2 or 3, got {version!r}.")
        if not 0 <= momentum <= 1:
            raise UserError(f"box_loss.momentum must be between 0 and 1, got {momentum!r}.")
        self.version, self.momentum = version, momentum
        self.gamma, self.alpha, self.delta = gamma, alpha, delta
        self.register_buffer("mean_iou_loss", torch.ones(()))

    def observe(self, predicted: Tensor, target: Tensor, positive: Tensor) -> None:
        """Update the running mean in place. A batch without positive pairs leaves it unchanged.

        Args:
            predicted: (N, 4) xyxy boxes in input pixels.
            target: (N, 4) xyxy boxes in input pixels.
            positive: (N,) bool, false for padding pairs.
        """
        positive_count = positive.sum()
        batch_mean = ((1 - BoxPairs(predicted, target).iou) * positive).sum() / positive_count.clamp(min=1)
        self.mean_iou_loss.add_((batch_mean - self.mean_iou_loss) * self.momentum * (positive_count > 0))

    def compute_loss(self, pairs: BoxPairs) -> Tensor:
        iou_loss = 1 - pairs.iou
        loss = torch.exp(pairs.squared_distance / pairs.squared_diagonal.detach()) * iou_loss
        if self.version == 1:
            return loss
        outlier_degree = iou_loss.detach().relu() / (self.mean_iou_loss + EPS)
        if self.version == 2:
            return loss * outlier_degree**self.gamma
        return (
            loss
            * outlier_degree
            / self.delta
            * torch.exp((self.delta - outlier_degree) * math.log(self.alpha))
        )
