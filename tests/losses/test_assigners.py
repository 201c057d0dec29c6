"""The assigners on each type of head, against loops written from their definitions."""

import pytest
import torch
from torchvision.ops import box_iou

from rsablate.errors import UserError
from rsablate.losses import TaskAlignedAssigner
from rsablate.losses.predictions import AnchorFreePredictions, AnchorPredictions

LAYOUTS = [
    {"box_counts": [7, 0, 14]},
    {"box_counts": [20], "height": 64, "width": 64, "strides": (4, 8, 16, 32), "ties": True},
    {"box_counts": [0, 0]},
]


def make_predictions(scene):
    if scene.assigner == "ratio":
        return AnchorPredictions(scene.maps, scene.strides, scene.class_count, scene.head.anchors)
    return AnchorFreePredictions(scene.maps, scene.strides, scene.class_count, scene.head.prediction_type)


def run_assigner(assigner, scene, small_box_side=0):
    """Return the target of each positive prediction. No prediction may be positive twice."""
    matches = assigner(make_predictions(scene), scene.build_targets(padding=3), small_box_side)
    pairs = torch.stack(matches[:2], 1)[matches.positive].tolist()
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def get_centres(predictions):
    return (predictions.cells + 0.5) * predictions.strides


def compute_margins(centres, box):
    return torch.cat((centres - box[:2], box[2:] - centres), 1).amin(1)


def assign_atss_reference(scene, top_k):
    predictions = make_predictions(scene)
    centres = get_centres(predictions)
    sizes = predictions.anchor_sizes if scene.assigner == "ratio" else 5 * predictions.strides
    anchors = torch.cat((centres - sizes / 2, centres + sizes / 2), 1)
    best = {}
    for target, (box, image) in enumerate(zip(scene.boxes, scene.image_index.tolist(), strict=True)):
        order = (centres - (box[:2] + box[2:]) / 2).square().sum(1).argsort(stable=True)
        levels = [order[predictions.strides[order, 0] == stride] for stride in scene.strides]
        candidates = torch.cat([level[: top_k * predictions.per_cell_count] for level in levels])
        iou = box_iou(anchors[candidates].double(), box[None].double())[:, 0]
        positive = (iou >= iou.mean() + iou.std()) & (compute_margins(centres[candidates], box) > 0.01)
        for index, value in zip(candidates[positive].tolist(), iou[positive].tolist(), strict=True):
            key = image * predictions.count + index
            best[key] = max(best.get(key, (0, 0)), (value, -target))
    return {key: -target for key, (_, target) in best.items()}


@pytest.mark.parametrize("top_k", [9, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("assigner", ["ratio", "task_aligned"])
def test_atss_equals_reference(make_scene, build_option, assigner, layout, top_k):
    scene = make_scene(assigner, **layout)
    expected = assign_atss_reference(scene, top_k)
    assert len(expected) >= len(scene.boxes) / 3
    assert run_assigner(build_option("assigner", "atss", top_k=top_k), scene) == expected


def assign_simota_reference(scene, image):
    predictions = make_predictions(scene)
    centres, boxes, scores = (
        get_centres(predictions),
        predictions.boxes[image],
        predictions.score_logits[image],
    )
    targets = (scene.image_index == image).nonzero()[:, 0]
    if not len(targets):
        return {}
    is_candidate = torch.zeros(predictions.count, dtype=torch.bool)
    for box in scene.boxes[targets]:
        distance = (predictions.cells - ((box[:2] + box[2:]) / 2 / predictions.strides).floor()).abs().amax(1)
        is_candidate |= (distance <= 2) & (compute_margins(centres, box) > 0)
        is_candidate |= (distance == 0) & (predictions.strides[:, 0] == scene.strides[0])
    iou = box_iou(scene.boxes[targets], boxes[is_candidate])
    scores = scores[is_candidate].sigmoid().sqrt()
    one_hot = torch.eye(scene.class_count, dtype=torch.bool)[scene.labels[targets], None]
    cost = -scores.where(one_hot, 1 - scores).log().sum(2) - 3 * (iou + 1e-8).log()
    selected = torch.zeros_like(iou, dtype=torch.bool)
    for row in range(len(targets)):
        count = max(1, int(iou[row].sort(descending=True).values[:10].sum()))
        selected[row, cost[row].argsort(stable=True)[:count]] = True
    rows = torch.where(selected.sum(0) > 1, cost.argmin(0), selected.int().argmax(0))
    pairs = torch.stack((is_candidate.nonzero()[:, 0] + image * predictions.count, targets[rows]), 1)
    return dict(pairs[selected.any(0)].tolist())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_anchor_free_simota_equals_reference(make_scene, build_option, layout):
    scene, expected = make_scene("task_aligned", **layout | {"ties": False}), {}
    for image in range(len(layout["box_counts"])):
        expected |= assign_simota_reference(scene, image)
    assert len(expected) >= len(scene.boxes) / 2
    assert run_assigner(build_option("assigner", "simota"), scene) == expected


@pytest.mark.parametrize("assigner", ["ratio", "task_aligned"])
def test_task_aligned_selects_the_top_k_by_its_exponents(make_scene, build_option, assigner):
    scene = make_scene(assigner, [1])
    scene.boxes = torch.tensor([[30.0, 22, 71, 60]])
    predictions = make_predictions(scene)
    boxes, scores = (values[0] for values in scene.head.decode(scene.maps))
    overlap = scene.build_criterion().box_loss(boxes, scene.boxes.expand_as(boxes)).neg().add(1).relu()
    inside = compute_margins(get_centres(predictions), scene.boxes[0]) > 0
    expected = (scores[:, scene.labels[0]] ** 2 * overlap**3 * inside).topk(5).indices
    actual = run_assigner(build_option("assigner", "task_aligned", top_k=5, alpha=2, beta=3), scene)
    assert set(actual) == set(expected.tolist())


def test_one_to_one_keeps_each_targets_best_match(make_scene):
    scene = make_scene("task_aligned", [25, 0, 10])
    predictions, targets = make_predictions(scene), scene.build_targets(padding=3)
    many = TaskAlignedAssigner(7)(predictions, targets, 0)
    # Within a target, the quality is proportional to the alignment.
    order = many.quality.argsort()
    pairs = torch.stack((many.target_index, many.prediction_index), 1)[order][many.positive[order]]
    expected = {index: target for target, index in dict(pairs.tolist()).items()}
    assert len(expected) > 20
    assert run_assigner(TaskAlignedAssigner(7, one_to_one=True), scene) == expected


def test_ratio_assigner_is_rejected_without_anchors(make_scene):
    with pytest.raises(
        UserError, match=r"assigner RatioAssigner conflicts with the head \w+: it needs anchor"
    ):
        make_scene("task_aligned", [1]).build_criterion(slots={"assigner": "ratio"})


@pytest.mark.parametrize("option", ["atss", "simota", "task_aligned"])
def test_padding_and_non_finite_maps_are_handled_on_every_head(make_head_scene, option):
    scene = make_head_scene([4, 0, 6], height=64, width=64)
    criterion = scene.build_criterion(slots={"assigner": option})
    expected = criterion(scene.maps, scene.build_targets())
    assert (expected > 0).all()
    torch.testing.assert_close(criterion(scene.maps, scene.build_targets(padding=40)), expected)
    maps = [level * torch.nan for level in scene.maps]
    assert criterion(maps, scene.build_targets(padding=2)).sum().isnan()


@pytest.mark.parametrize(("key", "value"), [("top_k", 0), ("top_k", 2.5), ("alpha", -1), ("beta", 0)])
def test_invalid_argument_is_rejected_by_key(build_option, key, value):
    with pytest.raises(UserError, match=f"assigner.{key} must be"):
        build_option("assigner", "task_aligned", **{key: value})
