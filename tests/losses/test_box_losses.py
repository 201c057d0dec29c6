"""Each box loss, built from its YAML file, against values computed independently from its paper."""

import inspect
import json
import math
from pathlib import Path

import pytest
import torch

import rsablate.losses
from rsablate.errors import UserError
from rsablate.losses.geometry import BoxPairs

CASES = json.loads(Path(__file__).with_name("box_losses.json").read_text())["cases"]
GRADIENT_CASES = [case for case in CASES if "grad_pred" in case]
# The option and the overrides for each key of box_losses.json.
VARIANTS = {
    **{name: (name, {}) for name in ("iou", "giou", "diou", "ciou", "eiou", "nwd", "mpdiou")},
    "siou_theta1": ("siou", {}),
    "siou_theta4": ("siou", {"theta": 4}),
    "wiou_v1": ("wiou", {"version": 1}),
    "wiou_v2": ("wiou", {"version": 2}),
    "wiou_v3": ("wiou", {}),
}
# One pair: IoU 1/7, centres 10 px apart on each axis, and an enclosing box of 30 × 30 px.
PREDICTED, TARGET = torch.tensor([[0.0, 0, 20, 20]]), torch.tensor([[10.0, 10, 30, 30]])
CHECK_PREDICTED, CHECK_TARGET = torch.tensor([[10.0, 10, 30, 30]]), torch.tensor([[14.0, 14, 44, 30]])
IOU_LOSS = 6 / 7
WIOU_V1_LOSS = math.exp(200 / 1800) * IOU_LOSS


@pytest.fixture
def build_variant(build_box_loss):
    def build(variant):
        option, overrides = VARIANTS[variant]
        loss = build_box_loss(option, **overrides)
        if option == "wiou":
            loss.mean_iou_loss.fill_(0.5)
        return loss

    return build


def stack_values(cases, key, dtype=torch.float64):
    return torch.tensor([case[key] for case in cases], dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("variant", VARIANTS)
def test_values_equal_reference(build_variant, variant, dtype):
    predicted = stack_values(CASES, "pred", dtype).requires_grad_()
    losses = build_variant(variant)(predicted, stack_values(CASES, "target", dtype))
    expected = [case["loss"][variant] for case in CASES]
    assert losses.tolist() == pytest.approx(expected, abs=1e-4 if variant == "nwd" else 1e-6)
    assert torch.autograd.grad(losses.sum(), predicted)[0].isfinite().all()


@pytest.mark.parametrize(
    ("option", "overrides", "expected"),
    [
        ("nwd", {"constant": 5}, 1 - math.exp(-math.sqrt(200) / 5)),
        ("mpdiou", {"image_size": 40}, IOU_LOSS + 400 / 3200),
        # The running mean starts at 1, so the outlier degree is the IoU loss.
        ("wiou", {"version": 2, "gamma": 2}, WIOU_V1_LOSS * IOU_LOSS**2),
        ("wiou", {"alpha": 1.4}, WIOU_V1_LOSS * IOU_LOSS / (3 * 1.4 ** (IOU_LOSS - 3))),
        ("wiou", {"delta": 5}, WIOU_V1_LOSS * IOU_LOSS / (5 * 1.9 ** (IOU_LOSS - 5))),
    ],
)
def test_constructor_argument_sets_the_value(build_box_loss, option, overrides, expected):
    assert build_box_loss(option, **overrides)(PREDICTED, TARGET).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("momentum", [0, 0.25, 1])
def test_wiou_momentum_weights_the_mean_of_the_positives(build_box_loss, momentum):
    loss = build_box_loss("wiou", momentum=momentum)
    loss.observe(PREDICTED.repeat(2, 1), torch.cat((TARGET, TARGET + 50)), torch.tensor([True, False]))
    assert loss.mean_iou_loss.item() == pytest.approx(1 - momentum + momentum * IOU_LOSS)


def test_yaml_has_a_flat_target_and_every_argument_at_its_default(box_loss_configs, box_loss):
    config = box_loss_configs[box_loss]
    package, _, class_name = config.pop("_target_").rpartition(".")
    assert package == "rsablate.losses"
    loss_class = getattr(rsablate.losses, class_name)
    signature = inspect.signature(loss_class)
    defaults = {
        name: f"${{{name}}}" if parameter.default is parameter.empty else parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    if issubclass(loss_class, rsablate.losses.IoULoss):
        modifiers = inspect.signature(rsablate.losses.IoULoss).parameters
        defaults |= json.loads(json.dumps({name: value.default for name, value in modifiers.items()}))
    assert config == defaults


@pytest.mark.parametrize(
    ("option", "overrides", "expected"),
    [
        ("ciou", {}, 0.646373),
        ("ciou", {"inner_ratio": 0.7}, 0.792484),
        ("ciou", {"focaler_interval": [0, 0.95]}, 0.624780),
        ("ciou", {"nwd_weight": 0.5}, 0.606064),
        # The inner IoU is 0.410256 + 0.646373 - 0.792484.
        ("ciou", {"inner_ratio": 0.7, "focaler_interval": [0.1, 0.6]}, 1.056629 - (0.264145 - 0.1) / 0.5),
        ("iou", {"nwd_weight": 1, "nwd_constant": 5}, 1 - math.exp(-math.sqrt(114) / 5)),
        ("piou", {"version": 1}, 0.633895),
        ("piou", {}, 0.662148),
        ("shape_iou", {}, 0.648139),
        ("shape_iou", {"scale": 1}, 0.631617),
    ],
)
def test_value_equals_the_published_formula(build_box_loss, option, overrides, expected):
    actual = build_box_loss(option, **overrides)(CHECK_PREDICTED, CHECK_TARGET)
    assert actual.item() == pytest.approx(expected, abs=3e-6)


def test_modifiers_apply_to_every_iou_loss(build_box_loss, box_loss):
    if box_loss == "nwd":
        with pytest.raises(UserError, match="inner_ratio"):
            build_box_loss(box_loss, inner_ratio=0.7)
        return
    unmodified = build_box_loss(box_loss)(CHECK_PREDICTED, CHECK_TARGET).item()
    actual = build_box_loss(box_loss, inner_ratio=0.7, nwd_weight=0.25)(CHECK_PREDICTED, CHECK_TARGET).item()
    assert actual == pytest.approx(0.75 * (unmodified + 0.146111) + 0.25 * 0.565755, abs=3e-6)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("inner_ratio", 0),
        ("inner_ratio", True),
        ("focaler_interval", 0.95),
        ("focaler_interval", [0.5, 0.5]),
        ("focaler_interval", [0, 2]),
        ("nwd_weight", 1.5),
        ("nwd_constant", "wide"),
        ("version", 3),
    ],
)
def test_invalid_argument_is_rejected_by_key(build_box_loss, key, value):
    with pytest.raises(UserError, match=f"box_loss.{key} must be"):
        build_box_loss("piou", **{key: value})


@pytest.mark.parametrize("variant", ["ciou", "wiou_v1", "wiou_v2", "wiou_v3"])
def test_gradients_with_detached_factors_equal_reference(build_variant, variant):
    predicted = stack_values(GRADIENT_CASES, "pred").requires_grad_()
    build_variant(variant)(predicted, stack_values(GRADIENT_CASES, "target")).sum().backward()
    expected = stack_values([case["grad_pred"] for case in GRADIENT_CASES], variant)
    torch.testing.assert_close(predicted.grad, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "option", ["iou", "giou", "diou", "eiou", "siou", "nwd", "mpdiou", "piou", "shape_iou"]
)
def test_gradients_equal_finite_differences(build_box_loss, option):
    loss, target = build_box_loss(option), stack_values(GRADIENT_CASES, "target")
    predicted = stack_values(GRADIENT_CASES, "pred").requires_grad_()
    assert torch.autograd.gradcheck(lambda boxes: loss(boxes, target), predicted)


@pytest.mark.parametrize("variant", VARIANTS)
def test_equal_and_degenerate_boxes_have_finite_gradients(build_variant, variant):
    corners = torch.rand(200, 2, 2, generator=torch.Generator().manual_seed(0)) * 640
    boxes = corners.sort(1).values.flatten(1)
    predicted = torch.cat((boxes, boxes[:, [0, 1, 0, 1]], boxes[:, [0, 1, 2, 1]])).requires_grad_()
    losses = build_variant(variant)(predicted, boxes.repeat(3, 1))
    assert losses[:200].abs().max() < 1e-4
    assert losses[200:].min() > 0
    assert torch.autograd.grad(losses.sum(), predicted)[0].isfinite().all()


def test_siou_with_theta_below_one_has_finite_gradients_at_equal_sizes(build_box_loss):
    predicted = PREDICTED.clone().requires_grad_()
    build_box_loss("siou", theta=0.5)(predicted, TARGET).backward()
    assert predicted.grad.isfinite().all()


@pytest.mark.parametrize(
    ("key", "value"), [("version", 0), ("version", 4), ("momentum", -0.1), ("momentum", 2)]
)
def test_wiou_rejects_out_of_range_arguments(build_box_loss, key, value):
    with pytest.raises(UserError, match=f"box_loss.{key} must be .*, got {value}"):
        build_box_loss("wiou", **{key: value})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_target_": "no_such_module.Loss"}, "no_such_module"),
        ({"_target_": "rsablate.losses.SIoULoss", "thetta": 4}, "thetta"),
        ({"theta": 4}, "_target_"),
    ],
)
def test_invalid_config_error_names_the_slot_and_the_cause(make_scene, config, message):
    with pytest.raises(UserError, match=f"(?s)box_loss.*{message}"):
        make_scene("ratio", [0]).build_criterion(config)


def test_wiou_v2_is_finite_when_rounding_puts_the_iou_above_one(build_box_loss, monkeypatch):
    monkeypatch.setattr(BoxPairs, "iou", torch.tensor([1 + 2**-23]))
    assert build_box_loss("wiou", version=2)(TARGET, TARGET).tolist() == [0]
