"""The criteria, one for each type of prediction: from a head's maps and the targets to three loss terms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.errors import UserError
from rsablate.losses.assigners.matching import Matches, Targets
from rsablate.losses.assigners.task_aligned import TaskAlignedAssigner
from rsablate.losses.class_losses import BCELoss
from rsablate.losses.geometry import BoxPairs
from rsablate.losses.predictions import AnchorFreePredictions, AnchorPredictions, Predictions
from rsablate.models.heads import BINS, Head, PredictionType

ONE_TO_ONE_TOP_K = 7
# The weight of the one-to-many loss in the first and in the last epoch.
ONE_TO_MANY_WEIGHTS = (0.8, 0.1)


class Criterion(nn.Module, ABC):
    """Base class of the criteria. Shapes are fixed and the host is never synchronised, for CUDA graphs.

    A box loss or class loss may define `observe(predicted, target, positive)`, which receives the box loss's
    pairs once per batch in training mode, before either loss is called.

    Args:
        head: The head whose outputs are scored.
        box_loss: Maps predicted and target boxes, (N, 4) xyxy in input pixels, to (N,) losses. Some pairs are
            padding: they hold valid boxes and have zero weight.
        assigner: See `rsablate.losses.assigners`.
        class_loss: See `rsablate.losses.class_losses`. None is binary cross-entropy (BCE).
        small_box_side: Passed to the assigner, which may widen a target's shorter sides to this many pixels.

    Attributes:
        revision: Raised when the numerics of the criterion, its default assigners or its BCE change.
        term_names: The names of the three loss terms.
    """

    revision: int
    term_names: tuple[str, ...]
    padding_pair: Tensor

    def __init__(
        self,
        head: Head,
        *,
        box_loss: nn.Module,
        assigner: nn.Module,
        class_loss: nn.Module | None = None,
        small_box_side: float = 0,
    ) -> None:
        super().__init__()
        self.strides, self.num_classes, self.prediction_type = (
            head.strides,
            head.num_classes,
            head.prediction_type,
        )
        self.box_loss, self.assigner, self.small_box_side = box_loss, assigner, small_box_side
        # BCE has a faster path, on which `class_loss=bce` equals the default bit for bit.
        self.class_loss = None if type(class_loss) is BCELoss else class_loss
        # The boxes overlap and share no edge, centre or aspect ratio, so no box loss evaluates 0 / 0 on them.
        padding_pair = torch.tensor([[10.0, 10.0, 50.0, 40.0], [20.0, 15.0, 70.0, 55.0]])
        self.register_buffer("padding_pair", padding_pair, persistent=False)

    def forward(self, maps: Sequence[Tensor], targets: Targets) -> Tensor:
        """Compute the loss terms in float32, with autocast disabled.

        Args:
            maps: The head's raw outputs, one (B, C, H, W) tensor for each level.
            targets: The ground truth of the batch.

        Returns:
            (3,) float32 terms per image, multiplied by their gains, in the order of `term_names`.
        """
        with torch.autocast(maps[0].device.type, enabled=False):
            return torch.stack(self._compute_terms(maps, targets))

    def start_epoch(self, epoch: int, epoch_count: int) -> None:
        """Update, in place, any buffer that follows a schedule. `epoch` is counted from 0."""

    @abstractmethod
    def _compute_terms(self, maps: Sequence[Tensor], targets: Targets) -> tuple[Tensor, Tensor, Tensor]: ...

    @torch.no_grad()
    def _assign_targets(self, predictions: Predictions, targets: Targets) -> Matches:
        matches = self.assigner(predictions, targets, self.small_box_side)
        if not isinstance(matches, Matches):
            raise UserError(
                f"assigner {type(self.assigner).__name__} returned {type(matches).__name__}. "
                "Return rsablate.losses.Matches."
            )
        return matches

    def _compute_box_term(
        self, predicted: Tensor, target: Tensor, positive: Tensor, weights: Tensor
    ) -> Tensor:
        """Sum the weighted box loss. `weights` must be zero wherever `positive` is false."""
        predicted = predicted.where(positive[:, None], self.padding_pair[0])
        target = target.where(positive[:, None], self.padding_pair[1])
        for loss in (self.box_loss, self.class_loss):
            if self.training and (observe := getattr(loss, "observe", None)):
                observe(predicted.detach(), target, positive)
        losses = self.box_loss(predicted, target)
        _check_loss_shape("box_loss", self.box_loss, losses, weights.shape, "pair of boxes")
        return (losses * weights).sum()

    def _sum_class_loss(self, logits: Tensor, target: Tensor, weights: Tensor | None) -> Tensor:
        """Sum the class loss of every logit, times `weights`, which broadcast to the shape of `logits`."""
        if self.class_loss is None:
            return F.binary_cross_entropy_with_logits(logits, target, weights, reduction="sum")
        losses = self.class_loss(logits, target)
        _check_loss_shape("class_loss", self.class_loss, losses, logits.shape, "logit")
        return (losses if weights is None else losses * weights).sum()


def _check_loss_shape(slot: str, loss: nn.Module, losses: Any, expected: Sequence[int], unit: str) -> None:
    if not isinstance(losses, Tensor) or losses.shape != expected:
        actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise UserError(
            f"{slot} {type(loss).__name__} returned {actual}. Return one loss per {unit}, "
            f"shape {tuple(expected)}, with no mean or sum."
        )


class AnchorFreeCriterion(Criterion):
    """The loss of YOLOv8 and its successors: box, class and distance terms, weighted by the matches' quality.

    The distance term is the distribution focal loss for a head with bins, and YOLO26's L1 loss without.

    Args:
        head: See `Criterion`.
        box: Gain of the box term.
        cls: Gain of the class term.
        dfl: Gain of the distance term.
        parts: The other arguments of `Criterion`.
    """

    revision = 1
    term_names = ("box", "cls", "dfl")

    def __init__(self, head: Head, *, box: float, cls: float, dfl: float, **parts: Any) -> None:
        super().__init__(head, **parts)
        self.box_gain, self.class_gain, self.distance_gain = box, cls, dfl

    def _compute_terms(self, maps: Sequence[Tensor], targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        predictions = AnchorFreePredictions(maps, self.strides, self.num_classes, self.prediction_type)
        index, target_index, positive, quality = self._assign_targets(predictions, targets)
        point_index = index % predictions.count
        cells, strides = predictions.cells[point_index], predictions.strides[point_index]
        target = targets.boxes[target_index]
        box_outputs = predictions.box_outputs.flatten(0, 1).index_select(0, index).float()
        predicted = predictions.decode(box_outputs, cells, strides)
        if quality is None:
            quality = BoxPairs(predicted.detach(), target).iou.where(positive, 0)

        normalizer = quality.sum().clamp(min=1)
        weights = quality / normalizer
        box_term = self._compute_box_term(predicted, target, positive, weights)
        if self.prediction_type == PredictionType.DISTANCE_BINS:
            distance_losses = _compute_dfl(box_outputs, target / strides, cells + 0.5)
        else:
            height, width, stride = predictions.grids[0]
            distance_losses = _compute_relative_l1(predicted, target, width * stride, height * stride)
        distance_term = (distance_losses * weights).sum()

        class_term = self._sum_sparse_class_loss(
            predictions.class_logits,
            index * self.num_classes + targets.labels[target_index],
            quality,
            predictions.compute_score_weights(targets.ignored_mask, index, positive),
        )
        class_term = class_term / normalizer
        return box_term * self.box_gain, class_term * self.class_gain, distance_term * self.distance_gain

    def _sum_sparse_class_loss(
        self, logits: Tensor, logit_index: Tensor, values: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Sum the class loss against a target that is zero except at `logit_index`.

        Args:
            logits: (B, A, classes).
            logit_index: (N,) indices into the flattened `logits`.
            values: (N,) probabilities at those indices. Values at a repeated index add up.
            weights: (B, A), which must be 1 wherever the target is not zero; None for 1 everywhere.
        """
        weights = None if weights is None else weights[..., None]
        if self.class_loss is not None:
            target = values.new_zeros(logits.numel()).scatter_add_(0, logit_index, values)
            return self._sum_class_loss(logits, target.view(logits.shape), weights)
        # BCE is softplus(logit) - target * logit, so the dense target is never allocated.
        target_logits = logits.flatten().index_select(0, logit_index)
        softplus = F.softplus(logits)
        return (softplus if weights is None else softplus * weights).sum() - (target_logits * values).sum()


def _compute_dfl(bin_logits: Tensor, target: Tensor, centres: Tensor) -> Tensor:
    """Compute the distribution focal loss ("Generalized Focal Loss", Li et al., 2020).

    Args:
        bin_logits: (N, 4 * BINS) logits of the distances from a cell's centre to the four sides.
        target: (N, 4) xyxy boxes, in cells.
        centres: (N, 2) cell centres, in cells.

    Returns:
        (N,) cross-entropy against the two bins adjacent to each target distance, averaged over the sides.
    """
    distances = torch.cat((centres - target[:, :2], target[:, 2:] - centres), 1).clamp(0, BINS - 1.01)
    bin_weights = (1 - (distances[..., None] - torch.arange(BINS, device=target.device)).abs()).relu()
    return -(bin_logits.unflatten(1, (4, BINS)).log_softmax(-1) * bin_weights).sum((1, 2)) / 4


def _compute_relative_l1(predicted: Tensor, target: Tensor, image_width: int, image_height: int) -> Tensor:
    """Return (N,) mean absolute edge errors of (N, 4) xyxy boxes, as fractions of the image's sides."""
    errors = (predicted - target).abs()
    return (errors[:, 0::2].sum(1) / image_width + errors[:, 1::2].sum(1) / image_height) / 4


class DualCriterion(AnchorFreeCriterion):
    """The loss of YOLOv10 and YOLO26: a weighted sum of the one-to-many and the one-to-one branch's losses.

    The weight moves to the one-to-one branch linearly over the epochs, as in YOLO26. `assigner` serves the
    one-to-many branch. The other is always assigned one task-aligned match per target, which makes NMS
    unnecessary, and has its own copies of the box loss and the class loss, with their running statistics.
    """

    revision = 1
    one_to_many_weight: Tensor

    def __init__(self, head: Head, **arguments: Any) -> None:
        super().__init__(head, **arguments)
        assigner = TaskAlignedAssigner(ONE_TO_ONE_TOP_K, one_to_one=True)
        arguments["assigner"] = assigner
        self.one_to_one = AnchorFreeCriterion(head, **deepcopy(arguments))
        self.register_buffer("one_to_many_weight", torch.tensor(ONE_TO_MANY_WEIGHTS[0]), persistent=False)

    def forward(self, maps: Sequence[Tensor], targets: Targets) -> Tensor:
        one_to_many, one_to_one = self.compute_branch_terms(maps, targets)
        return one_to_one.lerp(one_to_many, self.one_to_many_weight)

    def compute_branch_terms(self, maps: Sequence[Tensor], targets: Targets) -> Tensor:
        """Return (2, 3): the terms of the one-to-many and the one-to-one branch, whose `maps` follow it."""
        level_count = len(self.strides)
        one_to_many = super().forward(maps[:level_count], targets)
        return torch.stack((one_to_many, self.one_to_one(maps[level_count:], targets)))

    def start_epoch(self, epoch: int, epoch_count: int) -> None:
        first, last = ONE_TO_MANY_WEIGHTS
        self.one_to_many_weight.fill_(first + (last - first) * epoch / max(epoch_count - 1, 1))


class AnchorCriterion(Criterion):
    """The loss of YOLOv5 and YOLOv7: box, objectness and class terms. The class loss serves the last two.

    The gains are given for 3 levels, 640 px and 80 classes, and are rescaled to the head and `image_size`.

    Args:
        head: The head whose outputs are scored. Its anchors are copied, so refit them first.
        box: Gain of the box term.
        obj: Gain of the objectness term.
        cls: Gain of the class term.
        image_size: Side of the square input in pixels.
        parts: The other arguments of `Criterion`.
    """

    revision = 1
    term_names = ("box", "obj", "cls")
    anchors: Tensor
    level_strides: Tensor
    level_balance: Tensor

    def __init__(
        self, head: Head, *, box: float, obj: float, cls: float, image_size: int, **parts: Any
    ) -> None:
        super().__init__(head, **parts)
        level_count = len(head.strides)
        self.box_gain = box * 3 / level_count
        self.objectness_gain = obj * 3 / level_count * (image_size / 640) ** 2
        # With one class the score is the objectness alone, so the class logit is not trained.
        self.class_gain = cls * 3 / level_count * head.num_classes / 80 if head.num_classes > 1 else 0.0
        balance = (
            [4.0, 1.0, 0.4] if level_count == 3 else [4.0 ** (1 - level) for level in range(level_count)]
        )
        self.register_buffer("anchors", head.anchors.clone(), persistent=False)
        self.register_buffer("level_strides", self.anchors.new_tensor(head.strides), persistent=False)
        self.register_buffer("level_balance", self.anchors.new_tensor(balance), persistent=False)

    def _compute_terms(self, maps: Sequence[Tensor], targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        predictions = AnchorPredictions(maps, self.strides, self.num_classes, self.anchors)
        index, target_index, positive, _ = self._assign_targets(predictions, targets)
        predicted, score_logits = predictions.decode_selected(index)
        target = targets.boxes[target_index]

        # Every term is a sum over the levels of a mean within the level.
        level_mask = (predictions.strides == self.level_strides).float()
        match_mask = level_mask[index % predictions.count] * positive[:, None]
        weights = (match_mask / match_mask.sum(0).clamp(min=1)).sum(1)
        level_sizes = level_mask.sum(0) * predictions.batch_size
        objectness_weights = (level_mask * self.level_balance / level_sizes).sum(1)
        score_weights = predictions.compute_score_weights(targets.ignored_mask, index, positive)
        if score_weights is not None:
            objectness_weights = objectness_weights * score_weights

        box_term = self._compute_box_term(predicted, target, positive, weights)
        ciou = BoxPairs(predicted.detach(), target).complete_iou * positive
        objectness_logits = predictions.outputs[..., 4].float()
        objectness_target = ciou.new_zeros(objectness_logits.numel()).scatter_reduce_(0, index, ciou, "amax")
        objectness_term = self._sum_class_loss(
            objectness_logits, objectness_target.view(objectness_logits.shape), objectness_weights
        )
        one_hot = targets.labels[target_index, None] == torch.arange(self.num_classes, device=index.device)
        class_weights = weights[:, None] / self.num_classes
        class_term = self._sum_class_loss(score_logits[:, 1:], one_hot.float(), class_weights)
        return box_term * self.box_gain, objectness_term * self.objectness_gain, class_term * self.class_gain
