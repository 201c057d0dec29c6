"""ATSS, from "Bridging the Gap Between Anchor-based and Anchor-free Detection via Adaptive Training Sample
Selection" (Zhang et al., 2020).
"""

import math

import torch
from torch import Tensor, nn

from rsablate.losses.assigners.matching import (
    MAX_SORT_KEY,
    Matches,
    Targets,
    decode_key_index,
    encode_sort_keys,
    find_nearby_cells,
    make_grid_table,
    resolve_conflicts,
)
from rsablate.losses.geometry import BoxPairs
from rsablate.losses.predictions import Predictions
from rsablate.losses.validation import check_count, check_number

# In input pixels: how far inside a target a positive's cell centre must lie.
INSIDE_MARGIN = 0.01


class ATSSAssigner(nn.Module):
    """Assigns each target the nearby anchors whose IoU with it reaches their mean plus standard deviation.

    The assignment does not depend on the predicted boxes or scores. An anchor that is positive for several
    targets goes to the one with the highest IoU. A target can get no positive.

    Args:
        top_k: The number of cells on each level, nearest to a target's centre, whose anchors are candidates.
        anchor_scale: For a head without anchors, the side of each cell's square anchor in cells.
    """

    revision = 1

    def __init__(self, top_k: int = 9, anchor_scale: float = 5.0) -> None:
        super().__init__()
        self.top_k = check_count("assigner.top_k", top_k)
        self.anchor_scale = check_number("assigner.anchor_scale", anchor_scale, exclusive=True)

    def forward(self, predictions: Predictions, targets: Targets, small_box_side: float) -> Matches:
        cell_index, centres, exists = self._find_nearest_cells(predictions, targets)
        sizes = predictions.anchors
        if sizes is None:
            strides = make_grid_table(predictions.grids, centres)[:, None, 2:]
            sizes = strides.expand(-1, -1, 2) * self.anchor_scale
        # From here the dimensions are target, level, cell and anchor.
        centres, half_sizes = centres[..., None, :], sizes[:, None] / 2
        boxes = targets.boxes[:, None, None, None]
        iou = BoxPairs(torch.cat((centres - half_sizes, centres + half_sizes), -1), boxes).iou
        inside = torch.minimum(centres - boxes[..., :2], boxes[..., 2:] - centres).amin(-1) > INSIDE_MARGIN
        anchor_range = torch.arange(predictions.per_cell_count, device=iou.device)
        index = cell_index[..., None] * predictions.per_cell_count + anchor_range
        iou, inside, exists, index = (
            values.expand(iou.shape).flatten(1) for values in (iou, inside, exists[..., None], index)
        )
        selected = (iou >= _compute_threshold(iou, exists)) & inside & exists & targets.valid[:, None]

        index = index + targets.image[:, None] * predictions.count
        prediction_count = predictions.batch_size * predictions.count
        target_range = torch.arange(len(iou), device=iou.device)[:, None]
        keys = encode_sort_keys(iou, target_range, descending=True).where(selected, MAX_SORT_KEY)
        best_keys = keys.new_full((prediction_count,), MAX_SORT_KEY)
        best_keys.scatter_reduce_(0, index.flatten(), keys.flatten(), "amin")
        best_target_index = decode_key_index(best_keys.take(index))
        return Matches(
            index.flatten(), *resolve_conflicts(index, selected, best_target_index, prediction_count)
        )

    def _find_nearest_cells(
        self, predictions: Predictions, targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the results of `find_nearby_cells` for the `top_k` nearest. The lowest index wins a tie."""
        # The window contains the nearest cells even for a target in a corner.
        radius = math.ceil(math.sqrt(2 * self.top_k)) - 1
        index, centres, in_grid = find_nearby_cells(targets, predictions.grids, max(1, radius))
        target_centres = (targets.boxes[:, None, None, :2] + targets.boxes[:, None, None, 2:]) / 2
        distances = (centres - target_centres).square().sum(-1).where(in_grid, torch.inf)
        nearest = encode_sort_keys(distances, index, descending=False).topk(self.top_k, largest=False).indices
        centres = centres.gather(2, nearest[..., None].expand(-1, -1, -1, 2))
        return index.gather(2, nearest), centres, in_grid.gather(2, nearest)


def _compute_threshold(iou: Tensor, exists: Tensor) -> Tensor:
    """Return (M, 1): the mean plus the sample standard deviation of each row of `iou`, where `exists`."""
    # In float64 the mean of equal float32 values is exact, so that they all reach the threshold.
    iou, count = iou.double() * exists, exists.sum(1, keepdim=True)
    mean = iou.sum(1, keepdim=True) / count
    variance = ((iou - mean) * exists).square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
    return mean + variance.sqrt()
