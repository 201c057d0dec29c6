"""Class losses: binary cross-entropy (BCE) and its reweighted forms.

Each `forward` maps `logits` and `target` probabilities of one shape, in float32, to losses of that shape.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.losses.geometry import EPS, BoxPairs
from rsablate.losses.validation import check_number


def _compute_bce(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _raise_to_power(values: Tensor, exponent: float) -> Tensor:
    """The clamp keeps the gradient finite at 0, for an `exponent` below 1."""
    return (values.clamp(min=EPS) if exponent < 1 else values) ** exponent


class BCELoss(nn.Module):
    """Binary cross-entropy, the class loss of every base model."""

    revision = 1

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return _compute_bce(logits, target)


class FocalLoss(nn.Module):
    """BCE weighted by the probability of an error, extended linearly to soft targets.

    "Focal Loss for Dense Object Detection" (Lin et al., 2017).

    Args:
        alpha: Weight of the positives. That of the negatives is 1 - alpha.
        gamma: Exponent of the probability of an error.
        gain: Multiplies the loss. The weights alone shrink it far below the box term.
    """

    revision = 1

    def __init__(self, alpha: float = 0.25, gamma: float = 1.5, gain: float = 4.0) -> None:
        super().__init__()
        self.gain = check_number("class_loss.gain", gain, exclusive=True)
        self.alpha = check_number("class_loss.alpha", alpha, maximum=1)
        self.gamma = check_number("class_loss.gamma", gamma)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        probability = logits.sigmoid()
        error = probability.lerp(1 - probability, target)
        balance = target * (2 * self.alpha - 1) + (1 - self.alpha)
        return self.gain * balance * _raise_to_power(error, self.gamma) * _compute_bce(logits, target)


class VarifocalLoss(nn.Module):
    """BCE weighted by the target for positives, and by a power of the score for negatives.

    "VarifocalNet: An IoU-aware Dense Object Detector" (Zhang et al., 2021).

    Args:
        alpha: Weight of the negatives.
        gamma: Exponent of a negative's score.
    """

    revision = 1

    def __init__(self, alpha: float = 0.75, gamma: float = 2.0) -> None:
        super().__init__()
        self.alpha = check_number("class_loss.alpha", alpha)
        self.gamma = check_number("class_loss.gamma", gamma)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        negative_weights = self.alpha * _raise_to_power(logits.sigmoid(), self.gamma)
        return target.where(target > 0, negative_weights) * _compute_bce(logits, target)


class QualityFocalLoss(nn.Module):
    """BCE weighted by a power of the distance between the score and its target.

    "Generalized Focal Loss: Learning Qualified and Distributed Bounding Boxes for Dense Object Detection"
    (Li et al., 2020).

    Args:
        beta: Exponent of the distance.
        gain: Multiplies the loss. The weights alone shrink it far below the box term.
    """

    revision = 1

    def __init__(self, beta: float = 2.0, gain: float = 4.0) -> None:
        super().__init__()
        self.gain = check_number("class_loss.gain", gain, exclusive=True)
        self.beta = check_number("class_loss.beta", beta)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        weights = _raise_to_power((target - logits.sigmoid()).abs(), self.beta)
        return self.gain * weights * _compute_bce(logits, target)


class SlideLoss(nn.Module):
    """BCE with a higher weight for targets near or above the mean IoU of the batch's positives.

    "YOLO-FaceV2: A Scale and Occlusion Aware Face Detector" (Yu et al., 2022).
    """

    revision = 1
    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.tensor(0.5))

    def observe(self, predicted: Tensor, target: Tensor, positive: Tensor) -> None:
        """Set the threshold to the mean IoU of the `positive` pairs, at least 0.2; without any, to 0.5."""
        positive_count = positive.sum()
        mean_iou = (BoxPairs(predicted, target).iou * positive).sum() / positive_count.clamp(min=1)
        self.threshold.copy_(mean_iou.clamp(min=0.2).where(positive_count > 0, 0.5))

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        weights = torch.exp(1 - torch.maximum(target, self.threshold)).where(target > self.threshold - 0.1, 1)
        return weights * _compute_bce(logits, target)
