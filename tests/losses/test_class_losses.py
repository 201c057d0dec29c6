"""Each class loss, built from its YAML file, against its published formula."""

import math

import pytest
import torch
from torch import nn

from rsablate.errors import UserError
from rsablate.losses import BCELoss

# Pairs of a probability and a target.
CASES = [(0.3, 0.0), (0.9, 0.0), (0.2, 0.35), (0.6, 0.45), (0.2, 0.7), (0.8, 1.0)]


@pytest.mark.parametrize(
    ("option", "overrides", "compute_weight"),
    [
        ("bce", {}, lambda p, q: 1),
        ("focal", {}, lambda p, q: (q + 3 * (1 - q)) * (q * (1 - p) + (1 - q) * p) ** 1.5),
        ("focal", {"alpha": 0.5, "gamma": 2, "gain": 1}, lambda p, q: 0.5 * (q * (1 - p) + (1 - q) * p) ** 2),
        ("varifocal", {}, lambda p, q: q if q > 0 else 0.75 * p**2),
        ("varifocal", {"alpha": 2, "gamma": 1}, lambda p, q: q if q > 0 else 2 * p),
        ("quality_focal", {}, lambda p, q: 4 * (q - p) ** 2),
        ("quality_focal", {"beta": 0.5, "gain": 1}, lambda p, q: abs(q - p) ** 0.5),
        ("slide", {}, lambda p, q: 1 if q <= 0.4 else math.exp(0.5) if q < 0.5 else math.exp(1 - q)),
    ],
)
def test_value_equals_the_published_formula(build_option, option, overrides, compute_weight):
    loss = build_option("class_loss", option, **overrides)
    probabilities, target = torch.tensor(CASES, dtype=torch.float64).T
    expected = [-compute_weight(p, q) * (q * math.log(p) + (1 - q) * math.log(1 - p)) for p, q in CASES]
    assert loss(probabilities.logit(), target).tolist() == pytest.approx(expected, rel=1e-6)
    # No weight is detached.
    assert torch.autograd.gradcheck(
        lambda logits: loss(logits, target), probabilities.logit().requires_grad_()
    )


@pytest.mark.parametrize(
    ("option", "key"), [("focal", "gamma"), ("varifocal", "gamma"), ("quality_focal", "beta")]
)
def test_saturated_logits_give_finite_gradients_and_negative_exponent_is_rejected(build_option, option, key):
    logits = torch.tensor([-200.0, 200, 0, -200, 200], requires_grad=True)
    build_option("class_loss", option, **{key: 0.5})(logits, torch.tensor([0, 1, 0.5, 1, 0])).sum().backward()
    assert logits.grad.isfinite().all()
    with pytest.raises(UserError, match=f"class_loss.{key} must be"):
        build_option("class_loss", option, **{key: -1})


@pytest.mark.parametrize(
    ("positive", "expected"), [([True, True, False], 0.75), ([False, False, True], 0.2), ([False] * 3, 0.5)]
)
def test_slide_threshold_is_the_mean_iou_of_the_positives(build_option, positive, expected):
    loss = build_option("class_loss", "slide")
    predicted = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 1]])
    loss.observe(predicted, predicted[:1].expand(3, 4), torch.tensor(positive))
    assert loss.threshold.item() == pytest.approx(expected)


def test_class_loss_leaves_the_box_term_unchanged(make_scene, assigner, class_loss):
    scene = make_scene(assigner, [6, 0, 9])
    default, actual = (
        scene.build_criterion(slots=slots)(scene.maps, scene.build_targets(padding=2))
        for slots in ({}, {"class_loss": class_loss})
    )
    assert actual[0] == default[0]
    assert torch.equal(actual, default) == (class_loss == "bce")


def test_dense_path_equals_the_sparse_bce(make_head_scene):
    scene = make_head_scene([6, 0, 9])
    targets = scene.build_targets(padding=2)._replace(ignored_mask=torch.rand(3, 24, 32) < 0.05)
    criterion = scene.build_criterion()
    expected = scene.compute_terms_and_gradients(lambda maps: criterion(maps, targets))
    criterion.class_loss = BCELoss()
    actual = scene.compute_terms_and_gradients(lambda maps: criterion(maps, targets))
    torch.testing.assert_close(actual, expected)


def test_class_loss_with_reduction_is_rejected(make_scene):
    scene = make_scene("task_aligned", [2])
    criterion = scene.build_criterion()
    criterion.class_loss = nn.BCEWithLogitsLoss()
    with pytest.raises(UserError, match=r"class_loss BCEWithLogitsLoss returned shape \(\).*no mean or sum"):
        criterion(scene.maps, scene.build_targets())
