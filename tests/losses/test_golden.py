"""Golden numbers, keyed by `revision`. A run's id holds the revision, so changed numerics must raise it.

After an intended change, raise the class's `revision` and add the numbers that the failure prints to
golden.json. Never edit an existing entry. What rsablate 0.1.0 had was computed with it.
"""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from rsablate.losses import TaskAlignedAssigner
from rsablate.losses.assigners.matching import get_level_grids
from rsablate.losses.assigners.ratio import assign_by_ratio
from rsablate.losses.assigners.simota import assign_simota

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_bytes())
BOX_COUNTS = [5, 0, 24]


def assert_golden(module, case, actual):
    key = f"{type(module).__name__} revision {module.revision}: {case}"
    assert type(module.revision) is int
    assert key in GOLDEN, f"Add to golden.json: {json.dumps({key: actual})}"
    assert actual == pytest.approx(GOLDEN[key], rel=1e-4, abs=1e-7), f"Raise the revision: {key} changed."


@pytest.fixture
def rng():
    """NumPy's legacy generator, whose stream is the same in every version and on every CPU."""
    return np.random.RandomState(0)


def sample_uniform(rng, low, high, *shape):
    return torch.from_numpy(rng.uniform(low, high, shape)).float()


def sample_boxes(rng, centres, max_side=50):
    half_sizes = sample_uniform(rng, 2, max_side / 2, *centres.shape)
    return torch.cat((centres - half_sizes, centres + half_sizes), -1)


def summarize_tensor(rng, tensor):
    """Return the L2 norm and a randomly weighted L1 norm. Neither sum cancels, so both are stable."""
    weights = sample_uniform(rng, 0, 1, *tensor.shape)
    return [tensor.norm().item(), (tensor.abs() * weights).sum().item()]


@pytest.fixture
def scene(make_scene, assigner, rng):
    return resample_scene(make_scene(assigner, BOX_COUNTS), rng)


def resample_scene(scene, rng):
    """Return `scene` with maps, boxes and labels that do not depend on torch's generator."""
    scene.maps = [sample_uniform(rng, -2, 2, *level.shape) for level in scene.maps]
    for level in scene.maps:
        if scene.head.prediction_type == "distance bins":
            level[:, :64] -= (torch.arange(64) % 16 * 0.7)[:, None, None]
        elif scene.head.prediction_type == "distances":
            level[:, :4] += 2
    scene.boxes = sample_boxes(rng, sample_uniform(rng, 25, 70, sum(BOX_COUNTS), 2))
    scene.labels = sample_uniform(rng, 0, 3, sum(BOX_COUNTS)).long()
    return scene


def compute_box_loss_numbers(rng, loss):
    centres = sample_uniform(rng, 25, 600, 64, 2)
    target = sample_boxes(rng, centres)
    predicted = sample_boxes(rng, centres + sample_uniform(rng, -12, 12, 64, 2)).requires_grad_()
    if hasattr(loss, "observe"):
        loss.observe(predicted.detach(), target, torch.arange(64) % 4 > 0)
    losses = loss(predicted, target)
    [gradient] = torch.autograd.grad(losses.sum(), predicted)
    return [*gradient[0].tolist(), *summarize_tensor(rng, losses), *summarize_tensor(rng, gradient)]


def test_box_loss_gives_golden_numbers(build_box_loss, box_loss, rng):
    loss = build_box_loss(box_loss)
    assert_golden(loss, "default", compute_box_loss_numbers(rng, loss))


@pytest.mark.parametrize(
    ("option", "key", "value"),
    [
        ("siou", "theta", 4),
        ("wiou", "version", 1),
        ("wiou", "version", 2),
        ("piou", "version", 1),
        ("shape_iou", "scale", 1),
        ("ciou", "inner_ratio", 0.7),
        ("ciou", "focaler_interval", [0.1, 0.9]),
        ("ciou", "nwd_weight", 0.5),
    ],
)
def test_box_loss_variant_gives_golden_numbers(build_box_loss, rng, option, key, value):
    loss = build_box_loss(option, **{key: value})
    assert_golden(loss, f"{key}={value}", compute_box_loss_numbers(rng, loss))


def compute_criterion_numbers(rng, scene, criterion, **target_fields):
    # A fixed L2 box loss keeps these numbers independent of the box losses' revisions.
    for branch in criterion.modules():
        if hasattr(branch, "box_loss"):
            branch.box_loss.forward = lambda predicted, target: (predicted - target).square().mean(1) / 100
    targets = scene.build_targets(padding=3)._replace(**target_fields)
    terms, gradients = scene.compute_terms_and_gradients(lambda maps: criterion(maps, targets))
    gradient_norms = [norm for level in gradients for norm in summarize_tensor(rng, level)]
    return [*terms.tolist(), *gradient_norms]


def test_criterion_gives_golden_numbers(scene, rng):
    criterion = scene.build_criterion(small_box_side=16)
    assert_golden(criterion, f"{scene.assigner} terms", compute_criterion_numbers(rng, scene, criterion))


def test_criterion_with_ignored_regions_gives_golden_numbers(make_head_scene, rng):
    scene = resample_scene(make_head_scene(BOX_COUNTS), rng)
    criterion, mask = scene.build_criterion(small_box_side=16), sample_uniform(rng, 0, 1, 3, 24, 32) < 0.02
    actual = compute_criterion_numbers(rng, scene, criterion, ignored_mask=mask)
    assert_golden(criterion, f"{scene.head.prediction_type} with ignored regions", actual)


@pytest.mark.parametrize(
    ("option", "default_assigner"),
    [*product(["task_aligned", "simota", "atss"], ["ratio", "task_aligned"]), ("ratio", "ratio")],
)
def test_assigner_option_gives_golden_numbers(make_scene, rng, option, default_assigner):
    scene = resample_scene(make_scene(default_assigner, BOX_COUNTS), rng)
    criterion = scene.build_criterion(small_box_side=16, slots={"assigner": option})
    actual = compute_criterion_numbers(rng, scene, criterion)
    assert_golden(criterion.assigner, scene.head.prediction_type, actual)


def test_class_loss_gives_golden_numbers(build_option, class_loss, rng):
    loss, logits = build_option("class_loss", class_loss), sample_uniform(rng, -4, 4, 64, 3).requires_grad_()
    losses = loss(logits, sample_uniform(rng, -1, 1, 64, 3).relu())
    [gradient] = torch.autograd.grad(losses.sum(), logits)
    assert_golden(loss, "default", [*summarize_tensor(rng, losses), *summarize_tensor(rng, gradient)])


def test_assigner_gives_golden_matches(scene, rng):
    targets, grids = scene.build_targets(padding=3), get_level_grids(scene.maps, scene.strides)
    batch_size, point_count = len(BOX_COUNTS), sum(grid.height * grid.width for grid in grids)
    soft_target_norms = []
    if scene.assigner == "task_aligned":
        boxes = sample_boxes(rng, sample_uniform(rng, 25, 70, batch_size, point_count, 2))
        logits = sample_uniform(rng, -2, 2, batch_size, point_count, 3)
        matches = TaskAlignedAssigner().assign(boxes, logits, targets, grids, 16)
        soft_target_norms = summarize_tensor(rng, matches.quality[matches.positive].sort().values)
    else:
        matches = assign_by_ratio(targets, grids, scene.head.anchors)
    if scene.assigner == "simota":
        prediction_count, index = batch_size * 3 * point_count, matches.prediction_index
        boxes = sample_boxes(rng, sample_uniform(rng, 25, 70, prediction_count, 2))
        logits = sample_uniform(rng, -2, 2, prediction_count, 4)
        matches = assign_simota(matches, boxes[index], logits[index], targets, batch_size, 3 * point_count)
    # The checksum is below 1,000, so that the relative tolerance cannot hide a changed match.
    pairs = (matches.prediction_index * 37 + matches.target_index)[matches.positive]
    checksum = pairs.square().sum().item() % 997
    assert_golden(
        scene.build_criterion(), f"{scene.assigner} matches", [len(pairs), checksum, *soft_target_norms]
    )
