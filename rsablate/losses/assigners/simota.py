"""SimOTA, from "YOLOX: Exceeding YOLO Series in 2021" (Ge et al., 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.losses.assigners.matching import (
    MAX_SORT_KEY,
    Matches,
    Targets,
    decode_key_index,
    encode_sort_keys,
    find_nearby_cells,
    resolve_conflicts,
    split_rows,
    update_min_keys,
    widen_boxes,
)
from rsablate.losses.assigners.ratio import assign_by_ratio
from rsablate.losses.geometry import EPS, BoxPairs
from rsablate.losses.predictions import AnchorPredictions, Predictions

TOP_K = 10
IOU_COST_WEIGHT = 3
# In cells, on each side of the cell that contains a target's centre.
CENTRE_RADIUS = 2


class SimOTAAssigner(nn.Module):
    """See `assign_simota`.

    With anchors, the candidates are the matches of `assign_by_ratio`, as in YOLOv7. Without, they are the
    cells that lie both inside a target and near its centre, which are the ones that YOLOX prefers.
    """

    revision = 1

    def forward(self, predictions: Predictions, targets: Targets, small_box_side: float) -> Matches:
        sizes = predictions.batch_size, predictions.count
        if isinstance(predictions, AnchorPredictions):
            candidates = assign_by_ratio(targets, predictions.grids, predictions.anchors)
            return assign_simota(
                candidates, *predictions.decode_selected(candidates.prediction_index), targets, *sizes
            )
        candidates = _find_central_candidates(predictions, targets, small_box_side)
        boxes, logits = (
            values.flatten(0, 1).index_select(0, candidates.prediction_index)
            for values in (predictions.boxes, predictions.score_logits)
        )
        # An infinite objectness logit leaves the class scores unchanged.
        return assign_simota(candidates, boxes, F.pad(logits, (1, 0), value=torch.inf), targets, *sizes)


def _find_central_candidates(predictions: Predictions, targets: Targets, small_box_side: float) -> Matches:
    """Return each prediction at most once. The finest level's cell at a target's centre is always one."""
    index, centres, in_grid = find_nearby_cells(targets, predictions.grids, CENTRE_RADIUS)
    starts, ends = (corners[:, None, None] for corners in widen_boxes(targets.boxes, small_box_side))
    inside = ((centres > starts) & (centres < ends)).all(-1)
    inside[:, 0, inside.shape[2] // 2].fill_(value=True)
    selected = (inside & in_grid & targets.valid[:, None, None]).flatten(1)
    index = index.flatten(1) + targets.image[:, None] * predictions.count
    target_index, positive = resolve_conflicts(
        index, selected, torch.zeros_like(index), predictions.batch_size * predictions.count
    )
    return Matches(index.flatten(), target_index, positive)


class _CandidatePool(NamedTuple):
    """Each image's candidates in P columns, ordered by prediction index. Row B is for padding targets.

    A prediction that several targets matched counts as that many candidates. Storing it once, with its
    multiplicity, bounds P by the image's A predictions for any number of targets.
    """

    prediction_index: Tensor  # (B + 1, P)
    multiplicity: Tensor  # (B + 1, P), zero in unused columns
    boxes: Tensor  # (B + 1, 4, P)
    class_costs: Tensor  # (B + 1, classes, P), infinite in unused columns


@torch.no_grad()
def assign_simota(
    candidates: Matches,
    boxes: Tensor,
    score_logits: Tensor,
    targets: Targets,
    batch_size: int,
    predictions_per_image: int,
) -> Matches:
    """Assign each target its k lowest-cost candidates, where k is the sum of its `TOP_K` highest IoUs.

    A target selects from all candidates of its image. One that several select goes to the lowest-cost target.

    Args:
        candidates: N slots, whose positives are the candidates. A prediction may occur several times.
        boxes: (N, 4) the xyxy box that each slot predicts, in input pixels.
        score_logits: (N, 1 + classes) each slot's objectness logit, then its class logits.
        targets: The ground truth, with M rows.
        batch_size: The number of images, B.
        predictions_per_image: The number of predictions of one image, A.

    Returns:
        M * TOP_K slots.
    """
    pool = _build_pool(
        candidates, boxes, _compute_class_costs(score_logits), batch_size, predictions_per_image
    )
    class_count, column_count = pool.class_costs.shape[1:]
    top_k = min(TOP_K, column_count)
    pool_rows = targets.image.where(targets.valid, batch_size)
    class_rows = pool_rows * class_count + targets.labels
    column_range = torch.arange(column_count, device=boxes.device)
    target_range = torch.arange(len(pool_rows), device=boxes.device)

    best_target_keys = torch.full_like(pool.multiplicity, MAX_SORT_KEY)
    chunk_results = []
    for chunk in split_rows(pool_rows, column_count):
        rows = pool_rows[chunk]
        iou = BoxPairs(pool.boxes.index_select(0, rows).transpose(1, 2), targets.boxes[chunk, None]).iou
        cost = pool.class_costs.flatten(0, 1).index_select(0, class_rows[chunk])
        cost.sub_((iou + 1e-8).log_(), alpha=IOU_COST_WEIGHT)
        columns = encode_sort_keys(cost, column_range, descending=False).topk(top_k, largest=False).indices
        chunk_results.append((*iou.topk(top_k), columns))
        update_min_keys(
            best_target_keys, encode_sort_keys(cost, target_range[chunk, None], descending=False), rows
        )
    top_ious, columns_by_iou, columns_by_cost = (
        torch.cat(parts) for parts in zip(*chunk_results, strict=True)
    )

    row_offsets = pool_rows[:, None] * column_count
    rank, _, exists = _expand_duplicates(pool.multiplicity.take(row_offsets + columns_by_iou))
    dynamic_k = (top_ious.gather(1, rank) * exists).sum(1, keepdim=True).floor().clamp(min=1)
    rank, duplicate_index, exists = _expand_duplicates(pool.multiplicity.take(row_offsets + columns_by_cost))
    pool_index = row_offsets + columns_by_cost.gather(1, rank)
    selected = exists & (torch.arange(TOP_K, device=boxes.device) < dynamic_k)
    candidate_index = pool.multiplicity.flatten().cumsum(0).take(pool_index) - 1 - duplicate_index
    target_index, positive = resolve_conflicts(
        candidate_index, selected, decode_key_index(best_target_keys.take(pool_index)), len(boxes)
    )
    return Matches(pool.prediction_index.take(pool_index).flatten(), target_index, positive)


def _compute_class_costs(score_logits: Tensor) -> Tensor:
    """Return (N, classes): the BCE of each prediction's scores against each one-hot class target."""
    probabilities = score_logits.sigmoid()
    scores = (probabilities[:, :1] * probabilities[:, 1:]).sqrt().clamp(EPS, 1 - EPS)
    negative_costs = -torch.log1p(-scores)
    return negative_costs.sum(1, keepdim=True) - negative_costs - scores.log()


def _build_pool(
    candidates: Matches, boxes: Tensor, class_costs: Tensor, batch_size: int, predictions_per_image: int
) -> _CandidatePool:
    column_count = min(len(boxes), predictions_per_image)
    prediction_index, positive = candidates.prediction_index, candidates.positive.long()
    multiplicity = positive.new_zeros(batch_size * predictions_per_image).scatter_add_(
        0, prediction_index, positive
    )
    columns = (multiplicity.view(batch_size, predictions_per_image) > 0).cumsum(1).take(prediction_index) - 1
    # Negative slots are scattered to the last row, which is reset afterwards.
    rows = (prediction_index // predictions_per_image).where(candidates.positive, batch_size)
    columns = columns * positive

    def scatter_to_pool(values: Tensor, fill_value: float) -> Tensor:
        channel_count = values.shape[1]
        channel_index = rows[:, None] * channel_count + torch.arange(channel_count, device=rows.device)
        index = channel_index * column_count + columns[:, None]
        table = values.new_full((batch_size + 1, channel_count, column_count), fill_value)
        table.view(-1).scatter_(0, index.flatten(), values.flatten())
        table[batch_size].fill_(fill_value)
        return table

    integers = scatter_to_pool(torch.stack((prediction_index, multiplicity.take(prediction_index)), 1), 0)
    return _CandidatePool(
        integers[:, 0], integers[:, 1], scatter_to_pool(boxes, 0), scatter_to_pool(class_costs, torch.inf)
    )


def _expand_duplicates(multiplicity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Repeat each row's K ranked predictions `multiplicity` (M, K) times, and keep the first `TOP_K`.

    Returns:
        Three (M, TOP_K) tensors: each entry's rank among the K predictions, its index among that prediction's
        duplicates, and whether the entry exists.
    """
    ends = multiplicity.cumsum(1)
    position = torch.arange(TOP_K, device=multiplicity.device)
    rank = (ends[:, None] <= position[:, None]).sum(2).clamp(max=multiplicity.shape[1] - 1)
    return rank, position - (ends - multiplicity).gather(1, rank), position < ends[:, -1:]
