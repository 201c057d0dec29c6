import numpy as np
import pytest
import torch
from torchmetrics.detection import MeanAveragePrecision

from rsablate.evaluation.metrics import (
    CocoPrecision,
    compute_defined_mean,
    compute_metrics,
    compute_precision_curves,
)

CLASS_NAMES = ["ship", "飞机", "tank", "never present"]
COCO_BINS = (32, 96)


@pytest.mark.parametrize(("seed", "size_bins"), [(0, COCO_BINS), (1, COCO_BINS), (2, (30, 60))])
def test_precision_curves_equal_pycocotools(generate_dense_scenes, run_pycocotools, seed, size_bins):
    predictions, ground_truth = generate_dense_scenes(seed, CLASS_NAMES)
    expected = run_pycocotools(predictions, ground_truth, CLASS_NAMES, size_bins).eval["precision"][..., -1]
    curves = compute_precision_curves(predictions, ground_truth, CLASS_NAMES, size_bins)
    assert 0.05 < compute_defined_mean(curves) < 0.9
    np.testing.assert_allclose(np.nan_to_num(curves, nan=-1), expected, atol=1e-9)


def test_600_perfect_detections_in_one_image_give_ap_one(make_predictions, make_ground_truth):
    boxes = [(x, y, x + 8, y + 8) for x in range(0, 300, 10) for y in range(0, 200, 10)]
    predictions = make_predictions(*[("a", "ship", 0.9, *box) for box in boxes])
    ground_truth = make_ground_truth(*[("a", "ship", *box) for box in boxes])
    assert compute_defined_mean(
        compute_precision_curves(predictions, ground_truth, CLASS_NAMES, COCO_BINS)
    ) == pytest.approx(1)


def test_images_without_boxes_or_without_detections_count(make_predictions, make_ground_truth):
    ground_truth = make_ground_truth(("detected", "ship", 0, 0, 9, 9), ("missed", "ship", 0, 0, 9, 9))
    predictions = make_predictions(
        ("background", "ship", 0.9, 0, 0, 9, 9), ("detected", "ship", 0.8, 0, 0, 9, 9)
    )
    curves = compute_precision_curves(predictions, ground_truth, CLASS_NAMES, COCO_BINS)
    assert compute_defined_mean(curves) == pytest.approx(0.5 * 51 / 101)


def test_ap_is_zero_without_detections_and_none_without_ground_truth(make_predictions, make_ground_truth):
    ground_truth, predictions = (
        make_ground_truth(("a", "tank", 0, 0, 9, 9)),
        make_predictions(("a", "tank", 0.9, 0, 0, 9, 9)),
    )
    curves = compute_precision_curves(predictions[:0], ground_truth, CLASS_NAMES, COCO_BINS)
    assert [compute_defined_mean(curves[:, :, i]) for i in range(4)] == [None, None, 0, None]
    assert (
        compute_defined_mean(compute_precision_curves(predictions, ground_truth[:0], CLASS_NAMES, COCO_BINS))
        is None
    )


def test_chunking_by_class_does_not_change_curves(generate_dense_scenes, monkeypatch):
    predictions, ground_truth = generate_dense_scenes(3, CLASS_NAMES)
    expected = compute_precision_curves(predictions, ground_truth, CLASS_NAMES, COCO_BINS)
    monkeypatch.setattr("rsablate.evaluation.metrics.DETECTIONS_PER_CHUNK", 10)
    np.testing.assert_array_equal(
        compute_precision_curves(predictions, ground_truth, CLASS_NAMES, COCO_BINS), expected
    )


def test_metric_equals_unmodified_torchmetrics_at_coco_size_bins():
    generator = torch.Generator().manual_seed(0)
    top_left, sides = torch.rand(2, 3, 20, 2, generator=generator) * 150
    boxes = torch.cat([top_left, top_left + sides + 8], dim=-1)
    labels, scores = torch.arange(20) % 2, torch.rand(20, generator=generator)
    target = [{"boxes": image_boxes[:15], "labels": labels[:15]} for image_boxes in boxes]
    preds = [{"boxes": image_boxes + 3, "labels": labels, "scores": scores} for image_boxes in boxes]
    metric = CocoPrecision()
    reference = MeanAveragePrecision(
        iou_thresholds=metric.iou_thresholds, rec_thresholds=metric.rec_thresholds, extended_summary=True
    )
    metric.update(preds, target)
    reference.update(preds, target)
    torch.testing.assert_close(metric.compute()["precision"], reference.compute()["precision"][..., -1])


def test_compute_metrics_needs_only_the_two_tables(make_predictions, make_ground_truth):
    ground_truth = make_ground_truth(("a", "tank", 0, 0, 10, 10), ("a", "ship", 20, 0, 30, 10))
    predictions = make_predictions(("a", "tank", 0.9, 0, 0, 10, 7.2), ("a", "car", 0.3, 50, 50, 60, 60))
    results = compute_metrics(predictions, ground_truth)
    assert list(results.per_class) == ["car", "ship", "tank"]
    expected = {"map50": 0.5, "map75": 0, "map": 0.25, "misses": 1, "false_alarms": 1, "map_large": None}
    assert {key: results.metrics[key] for key in expected} == pytest.approx(expected)
    assert compute_metrics(predictions, ground_truth, confidence=0.5).metrics["false_alarms"] == 0
    assert compute_metrics(predictions, ground_truth[:0]).metrics["precision"] is None
    with pytest.raises(ValueError, match=r"\['car'\] are not in class_names"):
        compute_metrics(predictions, ground_truth, ["ship", "tank"])
