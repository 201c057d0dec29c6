"""Match predictions to ground truth with faster-coco-eval, and count the outcomes.

Two DataFrames describe any number of images, with boxes in the original image's pixels:

    predictions:  image, class_name, score, x1, y1, x2, y2
    ground_truth: image, class_name, x1, y1, x2, y2, difficult, crowd

Reports use this module, so it imports no torch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from faster_coco_eval import COCO, COCOeval_faster

from rsablate.data.readers.listing import BOX_COLUMNS

MATCH_IOU = 0.5
# torchmetrics' default thresholds are rounded to float32, which changes the AP of classes with few boxes.
IOU_THRESHOLDS = np.linspace(MATCH_IOU, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
DEFAULT_CONFIDENCE = 0.25
CONFIDENCE_GRID = np.arange(1000) / 1000
MAX_AREA = 1e10  # COCO ignores a ground-truth box above this area, and the detection that matches it


@dataclass(frozen=True)
class Matches:
    """The rows of the predictions and of the ground truth by outcome, with their original index."""

    true_positives: pd.DataFrame
    false_positives: pd.DataFrame
    ignored: pd.DataFrame  # predictions that match a difficult or crowd box
    false_negatives: pd.DataFrame  # rows of the ground truth; never difficult or crowd boxes


class OverlappingPairs(NamedTuple):
    box_indices: np.ndarray  # (P,)
    target_indices: np.ndarray  # (P,)
    ious: np.ndarray  # (P,)


def match_predictions(predictions: pd.DataFrame, ground_truth: pd.DataFrame, confidence: float) -> Matches:
    """Match the predictions whose score is at least `confidence` to boxes of their image and class."""
    kept = predictions[predictions["score"].to_numpy(np.float64) >= confidence]
    [matched_indices] = find_matched_indices(kept, ground_truth, ["image", "class_name"])
    counted = is_counted(ground_truth)
    is_matched = matched_indices >= 0
    is_true_positive = np.isin(matched_indices, np.flatnonzero(counted))
    is_false_negative = counted & ~np.isin(np.arange(len(ground_truth)), matched_indices)
    return Matches(
        true_positives=kept[is_true_positive],
        false_positives=kept[~is_matched],
        ignored=kept[is_matched & ~is_true_positive],
        false_negatives=ground_truth[is_false_negative],
    )


def is_counted(ground_truth: pd.DataFrame) -> np.ndarray:
    """Return an (M,) mask of the boxes that count towards recall: neither difficult nor crowd."""
    return ~(ground_truth["difficult"].to_numpy(bool) | ground_truth["crowd"].to_numpy(bool))


def get_class_indices(rows: pd.DataFrame, class_names: Sequence[str]) -> np.ndarray:
    """Return the (N,) index in `class_names` of each row's `class_name`."""
    indices = pd.Index(class_names).get_indexer(rows["class_name"])
    if (indices < 0).any():
        unknown = sorted(set(rows["class_name"][indices < 0]))
        raise ValueError(f"class_name values {unknown} are not in class_names={list(class_names)}.")
    return indices


def compute_class_metrics(matches: Matches, class_names: Sequence[str]) -> pd.DataFrame:
    """Return `precision`, `recall`, `f1` and the count `boxes`, indexed by class name.

    Classes without counted ground truth are omitted. A class without predictions has precision 0.
    """
    true_positives, false_positives, false_negatives = (
        np.bincount(get_class_indices(rows, class_names), minlength=len(class_names))
        for rows in (matches.true_positives, matches.false_positives, matches.false_negatives)
    )
    box_counts = true_positives + false_negatives
    columns = {
        "precision": true_positives / np.maximum(true_positives + false_positives, 1),
        "recall": true_positives / np.maximum(box_counts, 1),
        "f1": _compute_f1(true_positives, false_positives, box_counts),
        "boxes": box_counts,
    }
    return pd.DataFrame(columns, index=list(class_names))[box_counts > 0]


def find_best_f1_confidence(
    predictions: pd.DataFrame, ground_truth: pd.DataFrame, class_names: Sequence[str]
) -> float:
    """Return the confidence of `CONFIDENCE_GRID` with the highest class-mean F1.

    A tie gives the median of the tied values. Without any true positive, return `DEFAULT_CONFIDENCE`.
    """
    # Matching is greedy in order of score, so one matching is valid for every confidence.
    matches = match_predictions(predictions, ground_truth, 0.0)
    if matches.true_positives.empty:
        return DEFAULT_CONFIDENCE
    true_positives, false_positives = (
        _count_by_confidence(rows, class_names) for rows in (matches.true_positives, matches.false_positives)
    )
    counted_classes = get_class_indices(ground_truth[is_counted(ground_truth)], class_names)
    box_counts = np.bincount(counted_classes, minlength=len(class_names))
    mean_f1 = _compute_f1(true_positives, false_positives, box_counts[:, None])[box_counts > 0].mean(axis=0)
    best = CONFIDENCE_GRID[mean_f1 == mean_f1.max()]
    return float(best[len(best) // 2])


def compute_confusion_matrix(matches: Matches, class_names: Sequence[str]) -> np.ndarray:
    """Return (C + 1, C + 1) counts: true classes in rows, predicted classes in columns, background last.

    The diagonal holds the true positives, so it agrees with precision and recall. A false positive that
    matches a false negative of another class is one off-diagonal count.
    """
    background = len(class_names)
    true_positives, false_positives, false_negatives = (
        get_class_indices(rows, class_names)
        for rows in (matches.true_positives, matches.false_positives, matches.false_negatives)
    )
    [matched_indices] = find_matched_indices(matches.false_positives, matches.false_negatives, ["image"])
    counts = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(counts, (true_positives, true_positives), 1)
    # The index -1 of an unmatched false positive selects the appended background.
    np.add.at(counts, (np.append(false_negatives, background)[matched_indices], false_positives), 1)
    np.add.at(counts, (np.delete(false_negatives, matched_indices[matched_indices >= 0]), background), 1)
    return counts


def compute_coco_areas(ground_truth: pd.DataFrame) -> np.ndarray:
    """Return the (M,) `area` of each annotation. COCO has no difficult flag, so those exceed `MAX_AREA`."""
    areas = compute_areas(ground_truth[BOX_COLUMNS].to_numpy(np.float64))
    return np.where(is_counted(ground_truth), areas, 2 * MAX_AREA)


def run_coco_evaluation(
    detections: dict[str, np.ndarray], annotations: dict[str, np.ndarray], **params: Any
) -> dict[str, Any]:
    """Run faster-coco-eval without a limit on the detections per image.

    Args:
        detections: columns `image_id`, `category_id`, `score` (N,) and `bbox` (N, 4) xywh.
        annotations: columns `image_id`, `category_id`, `iscrowd`, `area` (M,) and `bbox` (M, 4) xywh.
        params: attributes of `COCOeval.params`, such as `iouThrs` and `areaRng`.

    Returns:
        `COCOeval.eval`. The id of a detection or an annotation is its row index plus 1.
    """
    index = {
        section: [{"id": value} for value in np.union1d(detections[column], annotations[column]).tolist()]
        for section, column in (("images", "image_id"), ("categories", "category_id"))
    }

    def build_dataset(columns: dict[str, np.ndarray]) -> COCO:
        columns = columns | {"id": np.arange(len(columns["bbox"])) + 1}
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return COCO(index | {"annotations": [dict(zip(columns, row, strict=True)) for row in rows]})

    detections = detections | {"area": detections["bbox"][:, 2:].prod(axis=1)}
    evaluator = COCOeval_faster(build_dataset(annotations), build_dataset(detections), "bbox")
    for name, value in (params | {"maxDets": [len(detections["bbox"]) + 1]}).items():
        setattr(evaluator.params, name, value)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval


def find_overlapping_pairs(
    boxes: np.ndarray,
    box_groups: np.ndarray,
    targets: np.ndarray,
    target_groups: np.ndarray,
    is_crowd: np.ndarray | bool = False,
) -> OverlappingPairs:
    """Find each box and target of one group with IoU >= `MATCH_IOU`, without an (N, M) matrix.

    Args:
        boxes: (N, 4) xyxy.
        box_groups: (N,) integer group of each box, such as its class.
        targets: (M, 4) xyxy.
        target_groups: (M,) integer group of each target.
        is_crowd: (M,) or a scalar. For a crowd target the denominator is the area of the box, as in COCO.
    """
    boxes, targets = np.asarray(boxes, np.float64), np.asarray(targets, np.float64)
    box_indices, target_indices = _find_centers_inside(boxes, box_groups, targets, target_groups)
    first, second = boxes[box_indices], targets[target_indices]
    sides = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    intersections = sides.clip(min=0).prod(axis=1)
    is_crowd = np.broadcast_to(is_crowd, len(targets))[target_indices]
    unions = compute_areas(first) + np.where(is_crowd, 0, compute_areas(second) - intersections)
    ious = intersections / unions.clip(min=1e-12)
    keep = ious >= MATCH_IOU
    return OverlappingPairs(box_indices[keep], target_indices[keep], ious[keep])


def find_matched_indices(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    group_columns: list[str],
    iou_thresholds: Iterable[float] = (MATCH_IOU,),
) -> np.ndarray:
    """Match by COCO's rule: in order of score, each prediction takes the best box that is still free.

    Args:
        predictions: N rows.
        ground_truth: the boxes to match.
        group_columns: only rows with equal values in these columns can match.
        iou_thresholds: T thresholds of at least `MATCH_IOU`.

    Returns:
        (T, N): the position in `ground_truth` that each prediction matches, or -1.
    """
    box_groups, target_groups, pairs = _find_candidate_pairs(predictions, ground_truth, group_columns)

    def convert_to_coco(rows: pd.DataFrame, **columns: np.ndarray) -> dict[str, np.ndarray]:
        corners = rows[BOX_COLUMNS].to_numpy(np.float64)
        bbox = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        return columns | {"bbox": bbox, "category_id": np.zeros(len(rows), np.int64)}

    scores, areas = predictions["score"].to_numpy(np.float64), compute_coco_areas(ground_truth)
    detections = convert_to_coco(predictions, image_id=box_groups, score=scores)
    is_crowd = ground_truth["crowd"].to_numpy(int)
    annotations = convert_to_coco(ground_truth, image_id=target_groups, iscrowd=is_crowd, area=areas)

    def match_at_threshold(threshold: float) -> np.ndarray:
        box_indices, target_indices = (indices[pairs.ious >= threshold] for indices in pairs[:2])
        # faster-coco-eval builds a dict for each box, so it gets only the pairs that compete for a box.
        is_unique = (np.bincount(box_indices)[box_indices] == 1) & (
            np.bincount(target_indices)[target_indices] == 1
        )
        matched_indices = np.full(len(predictions), -1)
        matched_indices[box_indices[is_unique]] = target_indices[is_unique]
        if is_unique.all():
            return matched_indices
        box_rows, target_rows = np.unique(box_indices[~is_unique]), np.unique(target_indices[~is_unique])
        result = run_coco_evaluation(
            {name: values[box_rows] for name, values in detections.items()},
            {name: values[target_rows] for name, values in annotations.items()},
            iouThrs=np.array([threshold]),
            areaRng=[[0, MAX_AREA]],
        )
        for key in result["matched"]:
            detection_id, annotation_id = map(int, key.split("_"))
            matched_indices[box_rows[detection_id - 1]] = target_rows[annotation_id - 1]
        return matched_indices

    return np.stack([match_at_threshold(threshold) for threshold in iou_thresholds])


def find_voc_matched_indices(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    group_columns: list[str],
    iou_thresholds: Iterable[float] = (MATCH_IOU,),
) -> np.ndarray:
    """Like `find_matched_indices`, by VOC's rule: a prediction can match only the box that it overlaps most.

    The highest-scoring prediction takes a counted box. A difficult box matches any number of predictions, and
    a crowd box those that match no other.
    """
    *_, pairs = _find_candidate_pairs(predictions, ground_truth, group_columns)
    is_crowd = ground_truth["crowd"].to_numpy(bool)[pairs.target_indices]
    scores = predictions["score"].to_numpy(np.float64)[pairs.box_indices]
    order = np.lexsort([pairs.target_indices, -pairs.ious, is_crowd, pairs.box_indices, -scores])
    candidates = (
        pd.DataFrame(pairs._asdict())
        .assign(is_counted=is_counted(ground_truth)[pairs.target_indices])
        .iloc[order]
    )

    def match_at_threshold(threshold: float) -> np.ndarray:
        best = candidates[candidates["ious"] >= threshold].drop_duplicates("box_indices")
        best = best[~(best["is_counted"] & best.duplicated("target_indices"))]
        matched_indices = np.full(len(predictions), -1)
        matched_indices[best["box_indices"]] = best["target_indices"]
        return matched_indices

    return np.stack([match_at_threshold(threshold) for threshold in iou_thresholds])


def _find_candidate_pairs(
    predictions: pd.DataFrame, ground_truth: pd.DataFrame, group_columns: list[str]
) -> tuple[np.ndarray, np.ndarray, OverlappingPairs]:
    """Return the group index of each prediction, that of each box, and their overlapping pairs."""
    group_keys = pd.concat([predictions[group_columns], ground_truth[group_columns]], ignore_index=True)
    groups = group_keys.groupby(group_columns, sort=False, observed=True).ngroup().to_numpy()
    box_groups, target_groups = np.split(groups, [len(predictions)])
    boxes, targets = (rows[BOX_COLUMNS].to_numpy(np.float64) for rows in (predictions, ground_truth))
    is_crowd = ground_truth["crowd"].to_numpy(bool)
    return (
        box_groups,
        target_groups,
        find_overlapping_pairs(boxes, box_groups, targets, target_groups, is_crowd),
    )


def _find_centers_inside(
    boxes: np.ndarray, box_groups: np.ndarray, targets: np.ndarray, target_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box and target indices of each box center that lies inside a target of its group.

    A box with half its area inside a target has its center there, so no pair with IoU >= 0.5 is lost.
    """
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    # Each group gets its own interval of the x axis, so one sort covers all groups.
    group_stride = 2 * max(np.abs(centers).max(initial=0), np.abs(targets).max(initial=0)) + 1
    positions = box_groups * group_stride + centers[:, 0]
    order = np.argsort(positions)
    positions = positions[order]
    starts = np.searchsorted(positions, target_groups * group_stride + targets[:, 0], side="left")
    counts = np.searchsorted(positions, target_groups * group_stride + targets[:, 2], side="right") - starts
    target_indices = np.repeat(np.arange(len(targets)), counts)
    offsets = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    box_indices = order[np.arange(len(target_indices)) + offsets]
    center_y = centers[box_indices, 1]
    is_inside = (center_y >= targets[target_indices, 1]) & (center_y <= targets[target_indices, 3])
    return box_indices[is_inside], target_indices[is_inside]


def _count_by_confidence(rows: pd.DataFrame, class_names: Sequence[str]) -> np.ndarray:
    """Return (C, len(CONFIDENCE_GRID)): the rows of each class whose score is at least each confidence."""
    bins = np.searchsorted(CONFIDENCE_GRID, rows["score"].to_numpy(np.float64), side="right") - 1
    cells = get_class_indices(rows, class_names) * len(CONFIDENCE_GRID) + bins
    counts = np.bincount(cells, minlength=len(class_names) * len(CONFIDENCE_GRID))
    return counts.reshape(len(class_names), -1)[:, ::-1].cumsum(axis=1)[:, ::-1]


def _compute_f1(
    true_positives: np.ndarray, false_positives: np.ndarray, box_counts: np.ndarray
) -> np.ndarray:
    return 2 * true_positives / np.maximum(true_positives + false_positives + box_counts, 1)


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) areas of `boxes` (N, 4) xyxy."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
