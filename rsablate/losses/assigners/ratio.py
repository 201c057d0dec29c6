"""YOLOv5's assigner, which matches targets to anchors by their width and height ratios."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsablate.losses.assigners.matching import Grid, Matches, Targets, make_grid_table
from rsablate.losses.predictions import Predictions
from rsablate.models.anchors import MAX_RATIO, compute_size_ratio
from rsablate.models.heads import PredictionType


class RatioAssigner(nn.Module):
    """See `assign_by_ratio`. It needs anchors."""

    revision = 1
    prediction_types = (PredictionType.ANCHOR_OFFSETS,)

    def forward(self, predictions: Predictions, targets: Targets, small_box_side: float) -> Matches:
        assert predictions.anchors is not None
        return assign_by_ratio(targets, predictions.grids, predictions.anchors)


def assign_by_ratio(targets: Targets, grids: Sequence[Grid], anchors: Tensor) -> Matches:
    """Match each target to the anchors whose sides are within a factor of `MAX_RATIO` of its own.

    A match covers up to three cells: the one that contains the target's centre, and the nearer neighbour of
    that cell along each axis.

    Args:
        targets: The ground truth, with M rows.
        grids: The grid of each of the L levels.
        anchors: (L, K, 2) widths and heights in input pixels.

    Returns:
        M * L * 3 * K slots. Several targets may match one prediction.
    """
    starts, ends = targets.boxes[:, :2], targets.boxes[:, 2:]
    anchors_per_level = anchors.shape[1]
    ratios = compute_size_ratio(ends - starts, anchors.flatten(0, 1)).unflatten(1, (-1, 1, anchors_per_level))
    ratio_matches = ratios < MAX_RATIO

    grid_table = make_grid_table(grids, starts)
    grid_sizes = grid_table[:, :2]
    centres = ((starts + ends) / 2)[:, None] / grid_table[:, 2:]
    centre_cells = torch.minimum(centres.floor().relu(), grid_sizes - 1)
    fraction = centres - centre_cells
    use_previous = (fraction < 0.5) & (centres > 1)
    use_next = (fraction > 0.5) & (grid_sizes - centres > 1)
    step_x, step_y = (use_next.long() - use_previous.long()).unbind(-1)

    widths, heights = grid_sizes.long().unbind(-1)
    level_offsets = (widths * heights).cumsum(0) - widths * heights
    cells_per_image = sum(grid.height * grid.width for grid in grids)
    centre_index = (
        targets.image[:, None] * cells_per_image
        + level_offsets
        + centre_cells[..., 1].long() * widths
        + centre_cells[..., 0].long()
    )
    cell_index = torch.stack((centre_index, centre_index + step_x, centre_index + step_y * widths), -1)
    cell_mask = torch.stack((torch.ones_like(use_previous[..., 0]), step_x != 0, step_y != 0), -1)

    device = cell_index.device
    prediction_index = cell_index[..., None] * anchors_per_level + torch.arange(
        anchors_per_level, device=device
    )
    positive = cell_mask[..., None] & ratio_matches & targets.valid[:, None, None, None]
    target_index = torch.arange(len(starts), device=device)[:, None, None, None].expand_as(prediction_index)
    return Matches(prediction_index.flatten(), target_index.flatten(), positive.flatten())
