"""The scoring protocols of datasets' own toolkits, and the removal of ignored regions. Imports no torch.

`matching` describes the columns of `predictions` and `ground_truth`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.interpolate import RegularGridInterpolator

from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.evaluation.matching import (
    IOU_THRESHOLDS,
    RECALL_THRESHOLDS,
    compute_areas,
    find_matched_indices,
    find_voc_matched_indices,
    get_class_indices,
    is_counted,
)
from rsablate.evaluation.settings import Protocol

# A box with at least this fraction of its area in ignored regions is ignored.
MIN_IGNORED_FRACTION = 0.5
VOC_2007_RECALLS = np.arange(11) / 10


def apply_ignored_regions(
    predictions: pd.DataFrame, ground_truth: pd.DataFrame, regions: pd.DataFrame, protocol: Protocol
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the two tables as they are scored, given `regions` with the columns image, x1, y1, x2, y2.

    Predictions inside the regions are dropped. A ground-truth box there is marked difficult, or is dropped
    if the protocol does so.
    """
    if regions.empty:
        return predictions, ground_truth
    is_ignored = find_ignored_boxes(ground_truth, regions)
    if protocol.drops_ignored_boxes:
        ground_truth = ground_truth[~is_ignored].reset_index(drop=True)
    else:
        ground_truth = ground_truth.assign(difficult=ground_truth["difficult"] | is_ignored)
    return predictions[~find_ignored_boxes(predictions, regions)].reset_index(drop=True), ground_truth


def find_ignored_boxes(rows: pd.DataFrame, regions: pd.DataFrame) -> np.ndarray:
    """Return an (N,) mask of the `rows` that lie at least half in the union of their image's `regions`."""
    boxes, covered_areas = rows[BOX_COLUMNS].to_numpy(np.float64), np.zeros(len(rows))
    region_boxes, row_indices = regions[BOX_COLUMNS].to_numpy(np.float64), rows.groupby("image").indices
    for image, region_indices in regions.groupby("image").indices.items():
        if (indices := row_indices.get(image)) is not None:
            covered_areas[indices] = _compute_covered_areas(boxes[indices], region_boxes[region_indices])
    # The tolerance keeps a box that is exactly half inside from depending on rounding.
    return (covered_areas > 0) & (covered_areas >= (MIN_IGNORED_FRACTION - 1e-9) * compute_areas(boxes))


def rank_predictions(predictions: pd.DataFrame, group_columns: Sequence[str]) -> np.ndarray:
    """Return the (N,) 1-based rank of each prediction by descending score within its group."""
    scores = predictions.groupby(list(group_columns), observed=True)["score"]
    return scores.rank(method="first", ascending=False).to_numpy()


def match_at_thresholds(
    predictions: pd.DataFrame, ground_truth: pd.DataFrame, protocol: Protocol
) -> np.ndarray:
    """Return (IOU_THRESHOLDS, N): the position in `ground_truth` that each prediction matches, or -1."""
    find_indices = find_voc_matched_indices if protocol.has_voc_matching else find_matched_indices
    return find_indices(predictions, ground_truth, ["image", "class_name"], IOU_THRESHOLDS)


def compute_envelope_precisions(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    matched_indices: np.ndarray,
    class_names: Sequence[str],
    area_ranges: Sequence[Sequence[float]],
    protocol: Protocol,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute AP by VOC's rules: the area under the precision envelope, or its mean at 11 recalls.

    Args:
        predictions: image, class_name, score, x1, y1, x2, y2.
        ground_truth: image, class_name, x1, y1, x2, y2, difficult, crowd.
        matched_indices: the result of `match_at_thresholds`.
        class_names: the classes, in the order of the results.
        area_ranges: the inclusive bounds on a box's area for each size. The first covers all boxes.
        protocol: its `integration` selects the rule.

    Returns:
        The AP (IOU_THRESHOLDS, class_names, area_ranges), NaN without counted ground truth, and the envelope
        (RECALL_THRESHOLDS, class_names) at IoU 0.5 for all sizes.
    """
    average_precisions = np.full((len(IOU_THRESHOLDS), len(class_names), len(area_ranges)), np.nan)
    curves = np.full((len(RECALL_THRESHOLDS), len(class_names)), np.nan)
    labels, target_labels = (get_class_indices(rows, class_names) for rows in (predictions, ground_truth))
    areas, target_areas = (
        compute_areas(rows[BOX_COLUMNS].to_numpy(np.float64)) for rows in (predictions, ground_truth)
    )
    order = np.argsort(-predictions["score"].to_numpy(np.float64), kind="stable")
    for size, (min_area, max_area) in enumerate(area_ranges):
        is_target = is_counted(ground_truth) & (min_area <= target_areas) & (target_areas <= max_area)
        for label in np.unique(target_labels[is_target]):
            rows, box_count = order[labels[order] == label], (target_labels[is_target] == label).sum()
            has_size = (min_area <= areas[rows]) & (areas[rows] <= max_area)
            for threshold, matches in enumerate(matched_indices[:, rows]):
                is_true_positive = (matches >= 0) & is_target[matches]
                outcomes = is_true_positive[is_true_positive | ((matches < 0) & has_size)]
                # Entry k is the highest precision at k + 1 or more true positives.
                precisions = np.arange(1, outcomes.sum() + 1) / (np.flatnonzero(outcomes) + 1)
                envelope = np.maximum.accumulate(precisions[::-1])[::-1]
                average_precisions[threshold, label, size] = (
                    _sample_envelope(envelope, box_count, VOC_2007_RECALLS).mean()
                    if protocol.integration == "11_point"
                    else envelope.sum() / box_count
                )
                if threshold == size == 0:
                    curves[:, label] = _sample_envelope(envelope, box_count, RECALL_THRESHOLDS)
    return average_precisions, curves


def compute_average_recalls(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    matched_indices: np.ndarray,
    class_names: Sequence[str],
    limit: int,
) -> np.ndarray:
    """Return each class's recall with `limit` predictions per image, averaged over `IOU_THRESHOLDS`.

    The other arguments are those of `compute_envelope_precisions`. A class without counted boxes gives NaN.
    """
    matches = matched_indices[:, rank_predictions(predictions, ["image"]) <= limit]
    labels, counted = get_class_indices(ground_truth, class_names), is_counted(ground_truth)
    matches = matches[matches >= 0]
    matches = matches[counted[matches]]
    true_positives = np.bincount(labels[matches], minlength=len(class_names))
    box_counts = np.bincount(labels[counted], minlength=len(class_names))
    return true_positives / len(matched_indices) / np.where(box_counts > 0, box_counts, np.nan)


def compute_class_weights(
    ground_truth: pd.DataFrame, class_names: Sequence[str], protocol: Protocol
) -> np.ndarray:
    """Return the (C,) weight of each class in a mean over classes."""
    if not protocol.weights_classes_by_images:
        return np.ones(len(class_names))
    pairs = ground_truth.drop_duplicates(["image", "class_name"])
    return np.bincount(get_class_indices(pairs, class_names), minlength=len(class_names))


def _sample_envelope(envelope: np.ndarray, box_count: int, recalls: np.ndarray) -> np.ndarray:
    reached_recalls = np.arange(1, len(envelope) + 1) / box_count
    return np.append(envelope, 0)[np.searchsorted(reached_recalls, recalls)]


def _compute_covered_areas(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the (N,) area of each of `boxes` (N, 4) in the union of `regions` (R, 4), both xyxy."""
    xs, ys = np.unique(regions[:, ::2]), np.unique(regions[:, 1::2])
    if min(len(xs), len(ys)) < 2:
        return np.zeros(len(boxes))
    # The regions' edges form a grid whose cells are either covered or not, so the summed area is bilinear.
    in_columns = (regions[:, :1] <= xs[:-1]) & (xs[1:] <= regions[:, 2:3])
    in_rows = (regions[:, 1:2] <= ys[:-1]) & (ys[1:] <= regions[:, 3:])
    cell_areas = (in_columns.T @ in_rows) * np.outer(np.diff(xs), np.diff(ys))
    summed_area = RegularGridInterpolator((xs, ys), np.pad(cell_areas.cumsum(0).cumsum(1), (1, 0)))
    x1, y1, x2, y2 = boxes.clip(np.tile([xs[0], ys[0]], 2), np.tile([xs[-1], ys[-1]], 2)).T
    return summed_area((x2, y2)) - summed_area((x1, y2)) - summed_area((x2, y1)) + summed_area((x1, y1))
