"""Evaluate a detector on a `Dataset`: `detect_objects`, a choice of confidence, then `compute_metrics`."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from rsablate.data.dataset import Dataset
from rsablate.data.views import Views, load_views
from rsablate.evaluation.detection import detect_objects, get_nms_kind, resolve_max_detections
from rsablate.evaluation.inference import Inference
from rsablate.evaluation.matching import DEFAULT_CONFIDENCE, find_best_f1_confidence, is_counted
from rsablate.evaluation.metrics import MetricResults, compute_metrics, summarize_precision
from rsablate.evaluation.protocols import apply_ignored_regions
from rsablate.evaluation.settings import EvaluationSettings, Protocol
from rsablate.models.detector import Detector

EVALUATOR_DESCRIPTION = "COCO rules (torchmetrics with faster-coco-eval)"


@dataclass(frozen=True)
class Evaluation(MetricResults):
    """The metrics of one split, with the inputs and the protocol that produced them."""

    protocol: dict[str, Any]  # `protocol` of result.json
    predictions: pd.DataFrame
    ground_truth: pd.DataFrame


def evaluate_detector(
    detector: Detector,
    dataset: Dataset,
    image_size: int,
    settings: EvaluationSettings,
    batch_size: int,
    precision: str,
) -> Evaluation:
    """Evaluate a fused copy of `detector` on the scored split of `dataset`.

    `image_size` is the side of the input in pixels, and `precision` is "fp32", "bf16" or "fp16".
    """
    views = load_views(dataset, dataset.scored_split, image_size)
    return evaluate_views(Inference(detector, precision), dataset, views, settings, batch_size)


def evaluate_views(
    detector: Inference, dataset: Dataset, views: Views, settings: EvaluationSettings, batch_size: int
) -> Evaluation:
    """Evaluate `detector` on `views` of `dataset.scored_split`, whose pixels may have been modified."""
    split, class_names = dataset.scored_split, dataset.class_names
    settings = settings.resolve_protocol(dataset.settings)
    predictions, ground_truth = _detect_in_split(detector, dataset, split, views, settings, batch_size)

    if settings.confidence == "best_f1":
        confidence = find_best_f1_confidence(predictions, ground_truth, class_names)
        confidence_rule = f"the confidence with the best F1 on {split}"
    elif settings.confidence == "auto" and split == "test" and not dataset.get_ground_truth("val").empty:
        val_views = load_views(dataset, "val", views.side)
        val_tables = _detect_in_split(detector, dataset, "val", val_views, settings, batch_size)
        confidence = find_best_f1_confidence(*val_tables, class_names)
        confidence_rule = "the confidence with the best F1 on val"
    else:
        confidence = DEFAULT_CONFIDENCE if settings.confidence == "auto" else settings.confidence
        confidence_rule = f"confidence {confidence:g}"

    rules, size_bins = settings.get_protocol(), settings.get_size_bins()
    results = compute_metrics(predictions, ground_truth, class_names, confidence, size_bins, rules)
    subset_scores = _score_subsets(predictions, ground_truth, dataset, rules)
    for name, scores in subset_scores.items():
        results.metrics.update({f"{key}@{name}": score for key, score in scores.items()})
    protocol = {
        "name": settings.protocol,
        "description": _describe_protocol(rules, dataset),
        "subsets": list(subset_scores),
        "nms": get_nms_kind(detector, settings),
        "split": split,
        "images": int((dataset.images["split"] == split).sum()),
        "boxes": int(is_counted(ground_truth).sum()),
        "confidence_rule": confidence_rule,
        "max_detections": resolve_max_detections(views, settings),
        "nms_iou": settings.nms_iou,
        "size_bins": list(size_bins),
        "evaluator": EVALUATOR_DESCRIPTION if rules.integration == "101_point" else rules.description,
    }
    return Evaluation(**vars(results), protocol=protocol, predictions=predictions, ground_truth=ground_truth)


def validate_detector(
    detector: Detector,
    dataset: Dataset,
    image_size: int,
    settings: EvaluationSettings,
    batch_size: int,
    precision: str,
) -> dict[str, float | None]:
    """Return `map50` and `map` on the val split, for learning curves; both are None if it has no boxes.

    The arguments are those of `evaluate_detector`.
    """
    if dataset.get_split_boxes("val").empty:
        return {"map50": None, "map": None}
    settings, views = settings.resolve_protocol(dataset.settings), load_views(dataset, "val", image_size)
    tables = _detect_in_split(Inference(detector, precision), dataset, "val", views, settings, batch_size)
    return summarize_precision(*tables, dataset.class_names, protocol=settings.get_protocol()).compute_map()


def _describe_protocol(protocol: Protocol, dataset: Dataset) -> str:
    """Return the phrase for captions. It names ignored regions, unless they are part of `protocol`."""
    region_splits = dataset.images["split"].iloc[dataset.ignored_regions["image_index"].to_numpy(int)]
    if (region_splits == dataset.scored_split).any() and not protocol.drops_ignored_boxes:
        return f"{protocol.description} outside the ignored regions"
    return protocol.description


def _detect_in_split(
    detector: Inference,
    dataset: Dataset,
    split: str,
    views: Views,
    settings: EvaluationSettings,
    batch_size: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the predictions in `views` and the ground truth of `split`, without the ignored regions."""
    image_names, class_names = dataset.images["image"], dataset.class_names
    predictions = detect_objects(
        detector, views, settings, batch_size, image_names=image_names, class_names=class_names
    )
    regions = dataset.ignored_regions
    regions = regions.assign(image=image_names.to_numpy()[regions["image_index"].to_numpy(int)])
    return apply_ignored_regions(
        predictions, dataset.get_ground_truth(split), regions, settings.get_protocol()
    )


def _score_subsets(
    predictions: pd.DataFrame, ground_truth: pd.DataFrame, dataset: Dataset, protocol: Protocol
) -> dict[str, dict[str, float | None]]:
    """Return `map50` and `map` of each subset of `dataset` that has an image in the scored split."""
    scores = {}
    for name, image_indices in dataset.subsets.items():
        images = dataset.images.iloc[image_indices]
        if (images["split"] == dataset.scored_split).any():
            detections, boxes = (
                rows[rows["image"].isin(images["image"])] for rows in (predictions, ground_truth)
            )
            scores[name] = summarize_precision(
                detections, boxes, dataset.class_names, protocol=protocol
            ).compute_map()
    return scores
