"""YOLOv8's assigner, from "TOOD: Task-aligned One-stage Object Detection" (Feng et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsablate.losses.assigners.matching import (
    MAX_SORT_KEY,
    Grid,
    Matches,
    Targets,
    decode_key_index,
    encode_sort_keys,
    resolve_conflicts,
    split_rows,
    update_min_keys,
    widen_boxes,
)
from rsablate.losses.geometry import BoxPairs
from rsablate.losses.predictions import Predictions
from rsablate.losses.validation import check_count, check_number


class TaskAlignedAssigner(nn.Module):
    """Assigns each target the predictions inside it with the highest score^alpha * CIoU^beta.

    Args:
        top_k: The number of predictions that a target selects.
        alpha: Exponent of the score.
        beta: Exponent of the CIoU.
        one_to_one: After conflicts are resolved, each target keeps only its best prediction.
    """

    revision = 1

    def __init__(
        self, top_k: int = 10, alpha: float = 0.5, beta: float = 6.0, *, one_to_one: bool = False
    ) -> None:
        super().__init__()
        self.top_k = check_count("assigner.top_k", top_k)
        self.alpha = check_number("assigner.alpha", alpha)
        self.beta = check_number("assigner.beta", beta, exclusive=True)
        self.one_to_one = one_to_one

    def forward(self, predictions: Predictions, targets: Targets, small_box_side: float) -> Matches:
        return self.assign(
            predictions.boxes, predictions.score_logits, targets, predictions.grids, small_box_side
        )

    @torch.no_grad()
    def assign(
        self,
        boxes: Tensor,
        class_logits: Tensor,
        targets: Targets,
        grids: Sequence[Grid],
        small_box_side: float,
    ) -> Matches:
        """Assign each target the `top_k` points inside it with the highest alignment.

        A point that several targets select goes to the target with the highest CIoU. A point with zero
        alignment is not selected, since its soft target would be zero.

        Args:
            boxes: (B, A, 4) predicted xyxy boxes in input pixels, equally many for each cell of `grids`.
            class_logits: (B, A, classes).
            targets: The ground truth, with M rows.
            grids: The grid of each level.
            small_box_side: In input pixels. A target's shorter side is widened to this for the inside test.

        Returns:
            M * min(top_k, A) slots, with their `quality`.
        """
        batch_size, point_count, class_count = class_logits.shape
        boxes_by_side = boxes.transpose(1, 2).contiguous()
        logits_by_class = class_logits.transpose(1, 2).reshape(batch_size * class_count, point_count)
        class_rows = targets.image * class_count + targets.labels
        per_cell_count = point_count // sum(grid.height * grid.width for grid in grids)
        level_masks = _compute_inside_masks(targets, grids, small_box_side, per_cell_count)
        point_range = torch.arange(point_count, device=boxes.device)
        target_range = torch.arange(len(targets.boxes), device=boxes.device)

        best_target_keys = point_range.new_full((batch_size, point_count), MAX_SORT_KEY)
        top_points, selected = [], []
        for chunk in split_rows(targets.boxes, point_count):
            image_index = targets.image[chunk]
            inside = torch.cat(
                [(rows[chunk] * columns[chunk]).flatten(1) for rows, columns in level_masks], 1
            )
            predicted = boxes_by_side.index_select(0, image_index).transpose(1, 2)
            overlap = _compute_overlap(predicted, targets.boxes[chunk, None]).mul_(inside)
            alignment = self._compute_alignment(logits_by_class.index_select(0, class_rows[chunk]), overlap)
            keys = encode_sort_keys(alignment, point_range, descending=True)
            top_points.append(keys.topk(min(self.top_k, point_count), largest=False).indices)
            selected.append(alignment.gather(1, top_points[-1]) > 0)
            update_min_keys(
                best_target_keys,
                encode_sort_keys(overlap, target_range[chunk, None], descending=True),
                image_index,
            )

        prediction_index = torch.cat(top_points) + targets.image[:, None] * point_count
        target_index, positive = resolve_conflicts(
            prediction_index,
            torch.cat(selected),
            decode_key_index(best_target_keys.take(prediction_index)),
            batch_size * point_count,
        )
        prediction_index = prediction_index.flatten()
        overlap = (
            _compute_overlap(boxes.flatten(0, 1)[prediction_index], targets.boxes[target_index]) * positive
        )
        logits = logits_by_class[class_rows[target_index], prediction_index % point_count]
        alignment = self._compute_alignment(logits, overlap)
        if self.one_to_one:
            positive = positive & _is_best_of_target(
                alignment, prediction_index, target_index, len(target_range)
            )
            overlap, alignment = overlap * positive, alignment * positive
        max_overlap, max_alignment = (
            values.new_zeros(len(target_range)).scatter_reduce_(0, target_index, values, "amax")[target_index]
            for values in (overlap, alignment)
        )
        quality = alignment * max_overlap / (max_alignment + 1e-9)
        return Matches(prediction_index, target_index, positive, quality)

    def _compute_alignment(self, logits: Tensor, overlap: Tensor) -> Tensor:
        # The default exponents, 0.5 and 3, have fast kernels, and 6 has none.
        return logits.sigmoid().pow_(self.alpha).mul_(overlap.pow(self.beta / 2).square_())


def _compute_overlap(predicted: Tensor, target: Tensor) -> Tensor:
    return BoxPairs(predicted, target).complete_iou.relu_()


def _is_best_of_target(
    alignment: Tensor, prediction_index: Tensor, target_index: Tensor, target_count: int
) -> Tensor:
    """Return (N,) bool: whether a slot has its target's highest `alignment`. The lowest index wins ties."""
    keys = encode_sort_keys(alignment, prediction_index, descending=True)
    best_keys = keys.new_full((target_count,), MAX_SORT_KEY).scatter_reduce_(0, target_index, keys, "amin")
    return keys == best_keys[target_index]


def _compute_inside_masks(
    targets: Targets, grids: Sequence[Grid], small_box_side: float, per_cell_count: int
) -> list[tuple[Tensor, Tensor]]:
    """Return each level's float masks of the rows and the columns that are centred inside a target.

    Their shapes are (M, H, 1, 1) and (M, 1, W, per_cell_count).
    """
    starts, ends = (corners[..., None] for corners in widen_boxes(targets.boxes, small_box_side))
    level_masks = []
    for height, width, stride in grids:
        centres = (torch.arange(max(height, width), device=starts.device) + 0.5) * stride
        inside = ((centres > starts) & (centres < ends) & targets.valid[:, None, None]).float()
        columns = inside[:, 0, None, :width, None].expand(-1, -1, -1, per_cell_count)
        level_masks.append((inside[:, 1, :height, None, None], columns))
    return level_masks
