from unittest.mock import Mock

import numpy as np
import pytest
import torch

from rsablate.deployment.sources import create_scene_views
from rsablate.evaluation.detection import apply_nms, detect_objects, merge_tiles
from rsablate.evaluation.settings import EvaluationSettings
from rsablate.evaluation.speed import NMS_IOU, NMS_SCORE, OBJECTS, make_standard_scene


def test_nms_is_per_class_and_drops_empty_boxes():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 11], [50, 50, 60, 60], [70, 70, 70, 80]]).float()
    scores = torch.tensor([[0.9, 0.3], [0.8, 0.4], [0.2, 0.0005], [0.99, 0.99]])
    detections = apply_nms(boxes, scores, min_score=0.001, iou_threshold=0.7, max_detections=300)
    assert detections.scores.tolist() == pytest.approx([0.9, 0.4, 0.2])
    assert detections.labels.tolist() == [0, 1, 0]
    assert torch.equal(detections.boxes, boxes[:3])


def test_nms_keeps_the_highest_scores_up_to_max_detections():
    corners = torch.arange(500.0)[:, None] * 10
    scores = torch.linspace(0.1, 0.9, 500)[:, None]
    detections = apply_nms(
        corners + torch.tensor([0, 0, 5, 5]), scores, min_score=0.001, iou_threshold=0.7, max_detections=5
    )
    assert torch.equal(detections.scores, scores.flatten().flip(0)[:5])


@pytest.mark.parametrize(("anchors", "classes"), [(84, 1), (8400, 10), (25200, 20)])
def test_latency_scene_has_the_same_objects_for_every_head(anchors, classes):
    boxes, scores = make_standard_scene(anchors, classes, 640)
    assert scores.shape == (anchors, classes)
    assert len(apply_nms(boxes, scores, NMS_SCORE, NMS_IOU, 300).boxes) == OBJECTS


@pytest.mark.parametrize(("duplicate_count", "expected_count"), [(39, 2), (40, 1)])
def test_nms_considers_20_candidates_per_allowed_detection(duplicate_count, expected_count):
    boxes = torch.tensor([[0.0, 0, 5, 5]] * duplicate_count + [[10, 10, 15, 15]])
    scores = torch.linspace(0.9, 0.1, len(boxes))[:, None]
    assert len(apply_nms(boxes, scores, 0.001, 0.7, max_detections=2).boxes) == expected_count


class ConstantDetector:
    """Predicts one box of class 1 that extends beyond every view."""

    device = torch.device("cpu")
    needs_nms = True

    def __call__(self, images):
        return torch.tensor([[[8.0, -5, 99, 99]]]), torch.tensor([[[0, 0.5]]])


def test_detect_objects_needs_no_dataset_and_clips_to_the_image():
    views = create_scene_views(np.zeros((101, 803, 3), np.uint8), None, 0, 64, lambda fraction: None)
    [row] = detect_objects(ConstantDetector(), views).to_dict("records")
    expected = {"image": 0, "class_name": 1, "score": 0.5, "x1": 100.375, "y1": 0, "x2": 803, "y2": 101}
    assert row == pytest.approx(expected)
    named = detect_objects(ConstantDetector(), views, image_names=["a.png"], class_names=["ship", "tank"])
    assert named[["image", "class_name"]].to_numpy().tolist() == [["a.png", "tank"]]


def test_float32_rounding_does_not_move_a_box_outside_the_image():
    for width in range(100, 120):
        views = create_scene_views(np.zeros((width, width, 3), np.uint8), None, 0, 64, lambda fraction: None)
        assert detect_objects(ConstantDetector(), views)["x2"].item() <= width


@pytest.mark.parametrize(("nms_iou", "expected_count"), [(0.5, 1), (0.7, 2)])
def test_detect_objects_applies_nms_iou(nms_iou, expected_count):
    output = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 6]]]), torch.tensor([[[0.9], [0.8]]])
    detector = Mock(return_value=output, device=torch.device("cpu"))
    views = create_scene_views(np.zeros((64, 64, 3), np.uint8), None, 0, 64, lambda fraction: None)
    assert len(detect_objects(detector, views, EvaluationSettings(nms_iou=nms_iou))) == expected_count


def merge_two_tiles(*detections):
    """Merge rows of (tile, label, score, x1, x2) from tiles that overlap in 60 <= x <= 100."""
    tiles, labels, scores, x1, x2 = map(np.array, zip(*detections, strict=True))
    boxes = np.column_stack([x1, np.full(len(x1), 20), x2, np.full(len(x1), 40)]).astype(float)
    windows = np.array([[0, 0, 100, 100], [60, 0, 160, 100]])
    kept_indices, merged = merge_tiles(boxes, scores, labels, tiles, windows, margin=2)
    return list(zip(scores[kept_indices].tolist(), merged[:, [0, 2]].tolist(), strict=True))


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([(0, 0, 0.9, 80, 100), (1, 0, 0.4, 82, 120)], [(0.9, [82, 120])]),
        ([(0, 0, 0.4, 70, 90), (1, 0, 0.9, 71, 91)], [(0.9, [71, 91])]),
        ([(0, 0, 0.4, 30, 100), (1, 0, 0.9, 60, 130)], [(0.9, [30, 130])]),
        ([(0, 0, 0.4, 70, 90), (1, 1, 0.9, 70, 90)], [(0.4, [70, 90]), (0.9, [70, 90])]),
        (
            [(0, 0, 0.5, 68, 88), (0, 0, 0.5, 73, 93), (1, 0, 0.9, 72, 92)],
            [(0.5, [68, 88]), (0.9, [72, 92])],
        ),
    ],
    ids=["complete box", "highest score", "enclosing box", "other class", "one detection per tile"],
)
def test_merge_tiles_selects_score_and_box(detections, expected):
    assert merge_two_tiles(*detections) == expected
