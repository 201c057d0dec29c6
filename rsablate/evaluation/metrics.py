"""From predictions and ground truth to metrics: average precision, precision, recall and F1.

`matching` describes the columns of the two DataFrames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchmetrics.detection import MeanAveragePrecision

from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.evaluation.matching import (
    DEFAULT_CONFIDENCE,
    IOU_THRESHOLDS,
    MAX_AREA,
    RECALL_THRESHOLDS,
    compute_class_metrics,
    compute_coco_areas,
    compute_confusion_matrix,
    get_class_indices,
    match_predictions,
    run_coco_evaluation,
)
from rsablate.evaluation.protocols import (
    compute_average_recalls,
    compute_class_weights,
    compute_envelope_precisions,
    match_at_thresholds,
    rank_predictions,
)
from rsablate.evaluation.settings import COCO_SIZE_BINS, PROTOCOLS, Protocol

IOU_75_INDEX = int(np.abs(IOU_THRESHOLDS - 0.75).argmin())
# The names of the sizes, by the number of boundaries between them.
SIZE_NAMES = {2: ("small", "medium", "large"), 3: ("very_tiny", "tiny", "small", "medium")}
# faster-coco-eval needs over 1 kB per detection, so a large split is scored in chunks of classes.
DETECTIONS_PER_CHUNK = 400_000


@dataclass(frozen=True)
class MetricResults:
    """JSON-serializable results. An undefined metric is None."""

    metrics: dict[str, float | None]  # `metrics` of result.json
    per_class: dict[str, dict[str, float | None]]  # `per_class` of result.json
    diagnostics: dict[str, Any]  # class_names, pr_curves at IoU 0.5, confusion


@dataclass(frozen=True)
class PrecisionSummary:
    """The AP of each of C classes. An entry without counted ground truth is NaN."""

    average_precisions: np.ndarray  # (IOU_THRESHOLDS, C, size), where size 0 is all boxes
    curves: np.ndarray  # (RECALL_THRESHOLDS, C) precision at IoU 0.5
    class_weights: np.ndarray  # (C,) for means over classes
    recalls: dict[int, np.ndarray]  # (C,) average recall, by the number of detections per image

    def compute_map(self) -> dict[str, float | None]:
        """Return `map50` and `map` over all sizes."""
        return {
            "map50": compute_defined_mean(self.average_precisions[0, :, 0], self.class_weights),
            "map": compute_defined_mean(self.average_precisions[..., 0], self.class_weights),
        }


class CocoPrecision(MeanAveragePrecision):
    """`MeanAveragePrecision` with configurable size bins and no limit on the detections per image.

    `update` is inherited. torchmetrics has no argument for size bins, so `compute` passes the metric's
    states to faster-coco-eval itself.

    Args:
        size_bins: the square roots of the areas that separate the sizes.
    """

    warn_on_many_detections = False

    def __init__(self, size_bins: Sequence[float] = COCO_SIZE_BINS) -> None:
        super().__init__(
            iou_thresholds=IOU_THRESHOLDS.tolist(),
            rec_thresholds=RECALL_THRESHOLDS.tolist(),
            backend="faster_coco_eval",
            sync_on_compute=False,
        )
        self.area_ranges = _list_area_ranges(size_bins)

    def compute(self) -> dict[str, Tensor]:
        """Return `precision` (IoU, recall, class, size), -1 where undefined, with the classes ascending."""
        detections = _concatenate_images(
            self.detection_box, self.detection_labels, score=self.detection_scores
        )
        annotations = _concatenate_images(
            self.groundtruth_box,
            self.groundtruth_labels,
            iscrowd=self.groundtruth_crowds,
            area=self.groundtruth_area,
        )
        areas = annotations["area"]  # 0 where the target had no `area`
        annotations["area"] = np.where(areas > 0, areas, annotations["bbox"][:, 2:].prod(axis=1))
        result = run_coco_evaluation(
            detections,
            annotations,
            iouThrs=np.array(self.iou_thresholds),
            recThrs=np.array(self.rec_thresholds),
            areaRng=self.area_ranges,
        )
        return {"precision": torch.tensor(result["precision"][..., 0])}


def compute_metrics(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    class_names: Sequence[str] | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    size_bins: Sequence[float] = COCO_SIZE_BINS,
    protocol: Protocol = PROTOCOLS["coco"],
) -> MetricResults:
    """Compute all metrics of `predictions`, which may come from any detector.

    Args:
        predictions: image, class_name, score, x1, y1, x2, y2, after NMS.
        ground_truth: image, class_name, x1, y1, x2, y2, difficult, crowd.
        class_names: the classes, in the order of the results. By default, those of both tables, sorted.
        confidence: the lowest score that counts for precision, recall, F1 and the confusion matrix.
        size_bins: the square roots of the areas that separate the sizes of `SIZE_NAMES`.
        protocol: the rule for AP, one of `PROTOCOLS`.
    """
    if class_names is None:
        class_names = sorted({*predictions["class_name"].unique(), *ground_truth["class_name"].unique()})
    summary = summarize_precision(predictions, ground_truth, class_names, size_bins, protocol)
    average_precisions, weights = summary.average_precisions, summary.class_weights
    matches = match_predictions(predictions, ground_truth, confidence)
    class_metrics = compute_class_metrics(matches, class_names)

    metrics = {
        **summary.compute_map(),
        "map75": compute_defined_mean(average_precisions[IOU_75_INDEX, :, 0], weights),
        **{
            key: None if class_metrics.empty else float(class_metrics[key].mean())
            for key in ("precision", "recall", "f1")
        },
        "confidence": confidence,
        "misses": len(matches.false_negatives),
        "false_alarms": len(matches.false_positives),
        **{
            f"map_{size}": compute_defined_mean(average_precisions[..., index], weights)
            for index, size in enumerate(SIZE_NAMES[len(size_bins)], 1)
        },
        **{
            f"ar{limit}": compute_defined_mean(recalls, weights) for limit, recalls in summary.recalls.items()
        },
    }
    metrics_by_class = class_metrics.drop(columns="f1").to_dict("index")
    per_class = {
        name: {
            "ap50": compute_defined_mean(average_precisions[:1, index, 0]),
            "ap": compute_defined_mean(average_precisions[:, index, 0]),
            **metrics_by_class.get(name, {"precision": None, "recall": None, "boxes": 0}),
        }
        for index, name in enumerate(class_names)
    }
    diagnostics = {
        "class_names": list(class_names),
        "pr_curves": {name: summary.curves[:, class_names.index(name)].tolist() for name in metrics_by_class},
        "confusion": compute_confusion_matrix(matches, class_names).tolist(),
    }
    return MetricResults(metrics, per_class, diagnostics)


def summarize_precision(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    class_names: Sequence[str],
    size_bins: Sequence[float] = COCO_SIZE_BINS,
    protocol: Protocol = PROTOCOLS["coco"],
) -> PrecisionSummary:
    """Compute each class's AP under `protocol`. The arguments are those of `compute_metrics`."""
    if protocol.max_detections:
        predictions = predictions[
            rank_predictions(predictions, protocol.limit_columns) <= protocol.max_detections
        ]
    weights = compute_class_weights(ground_truth, class_names, protocol)
    if protocol.integration == "101_point":
        curves = compute_precision_curves(predictions, ground_truth, class_names, size_bins)
        return PrecisionSummary(curves.mean(axis=1), curves[0, ..., 0], weights, {})
    inputs = (
        predictions,
        ground_truth,
        match_at_thresholds(predictions, ground_truth, protocol),
        class_names,
    )
    average_precisions, curves = compute_envelope_precisions(*inputs, _list_area_ranges(size_bins), protocol)
    recalls = {limit: compute_average_recalls(*inputs, limit) for limit in protocol.recall_limits}
    return PrecisionSummary(average_precisions, curves, weights, recalls)


def compute_precision_curves(
    predictions: pd.DataFrame,
    ground_truth: pd.DataFrame,
    class_names: Sequence[str],
    size_bins: Sequence[float] = COCO_SIZE_BINS,
) -> np.ndarray:
    """Compute COCO's interpolated precision. The arguments are those of `compute_metrics`.

    Returns:
        An array indexed by (IOU_THRESHOLDS, RECALL_THRESHOLDS, class_names, size), where size 0 is all boxes.
        It is NaN where a class has no counted ground truth of a size.
    """
    curves = np.full(
        (len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS), len(class_names), len(size_bins) + 2), np.nan
    )
    predictions, ground_truth = (
        rows.assign(label=get_class_indices(rows, class_names)) for rows in (predictions, ground_truth)
    )
    annotated_labels = np.unique(ground_truth["label"])
    detection_counts = np.bincount(predictions["label"], minlength=len(class_names))[annotated_labels]
    chunk_indices = detection_counts.cumsum() // DETECTIONS_PER_CHUNK
    for chunk_index in np.unique(chunk_indices):
        labels = annotated_labels[chunk_indices == chunk_index]
        chunk = (rows[rows["label"].isin(labels)] for rows in (predictions, ground_truth))
        metric = CocoPrecision(size_bins)
        metric.update(*_to_torchmetrics_inputs(*chunk))
        curves[:, :, labels] = metric.compute()["precision"].numpy()
    return np.where(curves < 0, np.nan, curves)


def compute_defined_mean(values: np.ndarray, weights: np.ndarray | float = 1) -> float | None:
    """Return the mean of `values` without NaN, or None if all are NaN. `weights` are for the last axis."""
    is_defined = ~np.isnan(values)
    weights = np.broadcast_to(weights, values.shape)[is_defined]
    return float(np.average(values[is_defined], weights=weights)) if is_defined.any() else None


def _list_area_ranges(size_bins: Sequence[float]) -> list[list[float]]:
    """Return the bounds on the area of all boxes, and then of each size."""
    return [[0, MAX_AREA], *map(list, pairwise([0, *(size**2 for size in size_bins), MAX_AREA]))]


def _to_torchmetrics_inputs(
    predictions: pd.DataFrame, ground_truth: pd.DataFrame
) -> tuple[list[dict[str, Tensor]], list[dict[str, Tensor]]]:
    """Return `preds` and `target` for `MeanAveragePrecision.update`, with images in order of name."""
    image_indices, names = pd.factorize(pd.concat([predictions["image"], ground_truth["image"]]), sort=True)

    def split_by_image(
        rows: pd.DataFrame, indices: np.ndarray, **columns: np.ndarray
    ) -> list[dict[str, Tensor]]:
        columns |= {"boxes": rows[BOX_COLUMNS].to_numpy(np.float64), "labels": rows["label"].to_numpy()}
        order = np.argsort(indices, kind="stable")
        counts = np.bincount(indices, minlength=len(names)).tolist()
        tensors = [torch.from_numpy(values[order]).split(counts) for values in columns.values()]
        return [dict(zip(columns, values, strict=True)) for values in zip(*tensors, strict=True)]

    prediction_images, annotation_images = np.split(image_indices, [len(predictions)])
    is_crowd = ground_truth["crowd"].to_numpy(np.int64)
    return (
        split_by_image(predictions, prediction_images, scores=predictions["score"].to_numpy(np.float64)),
        split_by_image(
            ground_truth, annotation_images, iscrowd=is_crowd, area=compute_coco_areas(ground_truth)
        ),
    )


def _concatenate_images(
    boxes: list[Tensor], labels: list[Tensor], **states: list[Tensor]
) -> dict[str, np.ndarray]:
    """Convert metric states, which hold one tensor per image, to the columns of `run_coco_evaluation`."""
    states |= {"bbox": [image_boxes.reshape(-1, 4) for image_boxes in boxes], "category_id": labels}
    columns = {name: torch.cat(tensors).numpy(force=True) for name, tensors in states.items()}
    return columns | {"image_id": np.repeat(np.arange(len(labels)), [len(tensor) for tensor in labels])}
