"""Each protocol against a loop-by-loop implementation of its rules, which shares no code with rsablate."""

import numpy as np
import pandas as pd
import pytest
import torch

from rsablate.data.settings import DataSettings
from rsablate.evaluation.detection import apply_nms
from rsablate.evaluation.metrics import compute_metrics
from rsablate.evaluation.protocols import apply_ignored_regions
from rsablate.evaluation.settings import PROTOCOLS, EvaluationSettings

CLASS_NAMES = ["ship", "plane", "tank", "absent"]
THRESHOLDS = np.linspace(0.5, 0.95, 10)
CORNERS = ["x1", "y1", "x2", "y2"]


def compute_overlap(box, target, is_crowd=False):
    width = max(0, min(box.x2, target.x2) - max(box.x1, target.x1))
    height = max(0, min(box.y2, target.y2) - max(box.y1, target.y1))
    box_area, target_area = ((row.x2 - row.x1) * (row.y2 - row.y1) for row in (box, target))
    return width * height / (box_area if is_crowd else box_area + target_area - width * height)


def compute_envelope(outcomes, box_count):
    """Return recalls and the highest precision at or after each, for (score, is true positive) pairs."""
    true_positives = np.cumsum([outcome for _, outcome in sorted(outcomes, key=lambda item: -item[0])])
    precisions = true_positives / np.arange(1, len(outcomes) + 1)
    return true_positives / box_count, [precisions[index:].max() for index in range(len(outcomes))]


def compute_area(outcomes, box_count):
    recalls, envelope = compute_envelope(outcomes, box_count)
    return float(np.dot(np.diff(recalls, prepend=0), envelope))


def score_like_visdrone(predictions, ground_truth, regions):
    """Return AP (class entry, threshold) and AR by limit. Coordinates must be integers."""
    scenes = []
    for image in sorted({*predictions["image"], *ground_truth["image"]}):
        mask = np.zeros((500, 500))
        for region in regions[regions["image"] == image].itertuples():
            mask[region.y1 : region.y2, region.x1 : region.x2] = 1
        boxes, targets = (
            [
                row
                for row in rows[rows["image"] == image].itertuples()
                if mask[row.y1 : row.y2, row.x1 : row.x2].mean() < 0.5
            ]
            for rows in (predictions, ground_truth)
        )
        scenes.append((sorted(boxes, key=lambda row: -row.score), targets))

    def score_class(name, threshold, limit):
        outcomes, box_count = [], 0
        for boxes, targets in scenes:
            crowds = [row for row in targets if row.class_name == name and row.crowd]
            free = [row for row in targets if row.class_name == name and not row.crowd]
            box_count += len(free)
            for box in (row for row in boxes[:limit] if row.class_name == name):
                best = max(free, key=lambda target: compute_overlap(box, target), default=None)
                if best and compute_overlap(box, best) >= threshold:
                    free.remove(best)
                    outcomes.append((box.score, True))
                elif not any(compute_overlap(box, crowd, is_crowd=True) >= threshold for crowd in crowds):
                    outcomes.append((box.score, False))
        return compute_area(outcomes, box_count), sum(outcome for _, outcome in outcomes) / box_count

    entries = [name for _, targets in scenes for name in {row.class_name for row in targets}]
    scores = {}
    for limit in (1, 10, 100, 500):
        by_class = {name: [score_class(name, iou, limit) for iou in THRESHOLDS] for name in set(entries)}
        scores[limit] = np.array([by_class[name] for name in entries])
    return scores[500][..., 0], {limit: values[..., 1].mean() for limit, values in scores.items()}


def test_visdrone_protocol_agrees_with_reference_implementation(generate_dense_scenes):
    predictions, ground_truth = generate_dense_scenes(0, CLASS_NAMES, image_count=4)
    # Image 0 exceeds the limit of 500 detections, and the tanks are in one image only.
    extra = generate_dense_scenes(1, CLASS_NAMES)[0].assign(image="0.png").iloc[300:]
    predictions = pd.concat([predictions, extra.assign(score=extra["score"] ** 0.3)], ignore_index=True)
    ground_truth = ground_truth[(ground_truth["class_name"] != "tank") | (ground_truth["image"] == "1.png")]
    predictions, ground_truth = (
        rows.assign(**(rows[CORNERS] + 50).round().astype(int)).reset_index(drop=True)
        for rows in (predictions, ground_truth.assign(difficult=False))
    )
    regions = pd.DataFrame(
        [("0.png", 50, 50, 120, 150), ("0.png", 100, 60, 170, 140), ("1.png", 200, 100, 400, 400)],
        columns=["image", *CORNERS],
    )
    protocol = PROTOCOLS["visdrone"]
    scored = apply_ignored_regions(predictions, ground_truth, regions, protocol)
    assert len(scored[1]) < len(ground_truth) and (scored[0]["image"] == "0.png").sum() > 500

    actual = compute_metrics(*scored, CLASS_NAMES, protocol=protocol).metrics
    precisions, recalls = score_like_visdrone(predictions, ground_truth, regions)
    expected = {"map50": precisions[:, 0].mean(), "map75": precisions[:, 5].mean(), "map": precisions.mean()}
    expected |= {f"ar{limit}": recall for limit, recall in recalls.items()}
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert abs(actual["map50"] - compute_metrics(*scored, CLASS_NAMES).metrics["map50"]) > 0.01


@pytest.mark.parametrize("protocol", ["voc07", "voc12"])
def test_voc_protocol_agrees_with_reference_implementation(generate_dense_scenes, protocol):
    predictions, ground_truth = generate_dense_scenes(2, CLASS_NAMES, image_count=3)
    ground_truth = ground_truth.assign(crowd=False)
    actual = compute_metrics(predictions, ground_truth, CLASS_NAMES, protocol=PROTOCOLS[protocol])
    for name in CLASS_NAMES[:-1]:
        targets = list(ground_truth[ground_truth["class_name"] == name].itertuples())
        outcomes, taken = [], set()
        for box in predictions[predictions["class_name"] == name].sort_values("score")[::-1].itertuples():
            candidates = [row for row in targets if row.image == box.image]
            best = max(candidates, key=lambda target: compute_overlap(box, target), default=None)
            if not best or compute_overlap(box, best) < 0.5:
                outcomes.append((box.score, False))
            elif not best.difficult:
                outcomes.append((box.score, best.Index not in taken))
                taken.add(best.Index)
        box_count = sum(not row.difficult for row in targets)
        recalls, envelope = compute_envelope(outcomes, box_count)
        points = [np.max(envelope, where=recalls >= step / 10, initial=0) for step in range(11)]
        expected = np.mean(points) if protocol == "voc07" else compute_area(outcomes, box_count)
        assert actual.per_class[name]["ap50"] == pytest.approx(expected, abs=1e-9)
    assert actual.per_class["absent"]["ap50"] is None


@pytest.mark.parametrize("protocol", PROTOCOLS.values())
def test_protocol_scores_no_detections_as_zero(make_predictions, make_ground_truth, protocol):
    ground_truth = make_ground_truth(("a", "ship", 0, 0, 40, 40))
    metrics = compute_metrics(make_predictions(), ground_truth, ["ship"], protocol=protocol).metrics
    assert (metrics["map"], metrics["map_medium"], metrics["map_small"]) == (0, 0, None)


def test_aitod_has_four_size_bins(make_predictions, make_ground_truth):
    boxes = [("a", "ship", 100 * side, 0, 101 * side, side) for side in (6, 12, 24, 48)]
    predictions = make_predictions(*((*boxes[index][:2], 0.9, *boxes[index][2:]) for index in (0, 2)))
    settings = EvaluationSettings().resolve_protocol(DataSettings(kind="aitod"))
    metrics = compute_metrics(
        predictions, make_ground_truth(*boxes), None, 0.25, settings.get_size_bins(), settings.get_protocol()
    ).metrics
    actual = [metrics[f"map_{size}"] for size in ("very_tiny", "tiny", "small", "medium")]
    assert actual == pytest.approx([1, 0, 1, 0]) and "map_large" not in metrics


def test_ignored_regions_count_as_their_union(make_predictions, make_ground_truth):
    regions = pd.DataFrame(
        [("a", 0, 0, 3, 10), ("a", 0, 0, 3, 10), ("a", 8, 0, 10, 10), ("b", 100, 0, 200, 100)],
        columns=["image", *CORNERS],
    )
    predictions = make_predictions(
        ("a", "ship", 0.9, 0, 0, 10, 10),  # exactly half inside, in two regions
        ("a", "ship", 0.8, 0, 0, 8, 10),  # the duplicated region counts once
        ("a", "ship", 0.7, 110, 10, 120, 20),  # the region is in another image
        ("b", "ship", 0.6, 110, 10, 120, 20),
    )
    ground_truth = make_ground_truth(("b", "ship", 110, 10, 120, 20), ("b", "ship", 0, 0, 10, 10))
    predictions, ground_truth = apply_ignored_regions(predictions, ground_truth, regions, PROTOCOLS["coco"])
    assert predictions["score"].tolist() == [0.8, 0.7]
    assert ground_truth["difficult"].tolist() == [True, False]


def test_soft_nms_decays_scores_within_a_class():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 5], [20, 20, 30, 30.0]])
    scores = torch.tensor([[0.9, 0], [0.8, 0.3], [0.7, 0], [0.0015, 0]])
    detections = apply_nms(boxes, scores, 0.001, 0.7, 10, "soft")
    # The third box overtakes the second, whose score then decays twice.
    third = 0.7 * np.exp(-(0.5**2) / 0.5)
    second = 0.8 * np.exp(-(0.8**2) / 0.5) * np.exp(-((5 / 8) ** 2) / 0.5)
    assert detections.scores.tolist() == pytest.approx([0.9, third, 0.3, second, 0.0015])
    assert detections.labels.tolist() == [0, 0, 1, 0, 0]
    assert detections.boxes[:, 3].tolist() == [10, 5, 8, 8, 30]
    assert len(apply_nms(boxes, scores, 0.2, 0.7, 10, "soft").scores) == 3
    assert len(apply_nms(boxes, scores, 0.95, 0.7, 10, "soft").scores) == 0


def test_nms_free_selection_keeps_the_best_overlapping_boxes():
    boxes = torch.tensor([[0, 0, 10, 10.0]]).repeat(3, 1)
    detections = apply_nms(boxes, torch.tensor([[0.5, 0.1], [0.9, 0.7], [0.2, 0]]), 0.001, 0.7, 3, "none")
    assert detections.scores.tolist() == pytest.approx([0.9, 0.7, 0.5])
