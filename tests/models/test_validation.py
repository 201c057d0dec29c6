"""Validation of valid and faulty custom modules before training."""

import random
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional as F

from rsablate.assembly.detector import assemble_criterion
from rsablate.assembly.validation import check_variant
from rsablate.errors import UserError

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class CustomModule(nn.Module):
    """A module whose forward pass is the given function of itself and the inputs."""

    def __init__(self, *_, body, **fields):
        super().__init__()
        self.body = body
        for name, make_field in fields.items():
            setattr(self, name, make_field())

    def forward(self, *inputs):
        return self.body(self, *inputs)


def make_option(body, **fields):
    return {"_target_": f"{__name__}.CustomModule", "body": body, **fields}


def make_conv():
    return nn.Conv2d(256, 256, 1)


def compute_distance(predicted, target):
    return (predicted - target).abs().sum(1)


def get_widths():
    return [64, 128, 256]


@pytest.mark.parametrize(
    ("slot", "option", "message"),
    [
        ("attention", make_option(lambda m, x: x.mean((2, 3), keepdim=True)), r"returned \(1, 256, 1, 1\)"),
        ("attention", make_option(lambda m, x: None), "returned NoneType"),
        (
            "attention",
            make_option(lambda m, x: x, unused=make_conv),
            "stage5.attention.unused.bias gets no gradient",
        ),
        (
            "attention",
            make_option(lambda m, x: m.layers[0](x), layers=lambda: [make_conv()]),
            "never be trained",
        ),
        ("attention", make_option(lambda m, x: make_conv()(x)), "never be trained"),
        (
            "attention",
            make_option(lambda m, x: m.layer(x), layer=lambda: nn.LazyConv2d(256, 1)),
            "lazy layer",
        ),
        ("attention", make_option(lambda m, x: x.detach()), "passes no gradient"),
        ("attention", make_option(lambda m, x: (x - 100).log()), "NaN"),
        ("attention", make_option(lambda m, x: x.view(7, -1)), r"test_validation.py, line \d+: .*invalid"),
        ("upsampler", make_option(lambda m, x: x), r"must return the shape \(1, 256, 4, 4\)"),
        (
            "neck",
            make_option(lambda m, maps: maps[::-1], out_channels=get_widths),
            r"returned \[\(1, 256, 2, 2\)",
        ),
        ("box_loss", make_option(lambda m, p, t: compute_distance(p, t).mean()), r"returned \(\)"),
        ("box_loss", make_option(lambda m, p, t: compute_distance(p.detach(), t)), "passes no gradient"),
        ("box_loss", make_option(lambda m, p, t: compute_distance(p, t), layer=make_conv), "has parameters"),
    ],
)
def test_error_names_faulty_module(check_settings, slot, option, message):
    with pytest.raises(UserError, match=f"{slot} CustomModule.*{message}"):
        check_settings(**{slot: option})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (make_option(lambda m, x: x * x.mean((0, 2, 3), keepdim=True).sigmoid()), "mixes the samples"),
        # A gate that starts at zero hides the fault at the initial weights.
        (
            make_option(lambda m, x: x + m.gain * x.flip(0), gain=lambda: nn.Parameter(torch.zeros(1))),
            "mixes the samples",
        ),
        (
            make_option(lambda m, x: m.norm(x), norm=lambda: nn.BatchNorm2d(256, track_running_stats=False)),
            "mixes the samples",
        ),
        (make_option(lambda m, x: F.dropout(x, 0.1)), "is random in evaluation mode"),
        (make_option(lambda m, x: x * (random.random() > 1e-9)), "is random in evaluation mode"),
    ],
)
def test_module_whose_predictions_depend_on_the_batch_or_on_chance_is_rejected(
    check_settings, option, message
):
    with pytest.raises(UserError, match=f"attention CustomModule {message}"):
        check_settings(attention=option)


def test_batch_statistics_and_dropout_in_training_mode_are_accepted(check_settings):
    layers = make_option(
        lambda m, x: m.layers(x), layers=lambda: nn.Sequential(nn.BatchNorm2d(256), nn.Dropout())
    )
    assert check_settings(attention=layers) == []


def test_neck_must_set_out_channels_and_use_the_chosen_upsampler(check_settings):
    with pytest.raises(UserError, match=r"must set `self.out_channels`"):
        check_settings(neck=make_option(lambda m, maps: maps))
    with pytest.raises(UserError, match=r"list of 3 channel counts.*not \[64, 128\]"):
        check_settings(neck=make_option(lambda m, maps: maps, out_channels=lambda: [64, 128]))
    identity_neck = make_option(lambda m, maps: maps, out_channels=get_widths)
    assert check_settings(neck=identity_neck) == []
    with pytest.raises(UserError, match=r"upsampler=carafe conflicts with neck=.*CustomModule"):
        check_settings("upsampler=carafe", neck=identity_neck)


class NeckWithUnusedUpsampler(nn.Identity):
    def __init__(self, plan, upsampler):
        super().__init__()
        self.out_channels, self.upsampler = plan.channels, upsampler(8)


def test_upsampler_that_is_built_but_never_called_is_rejected(check_settings):
    with pytest.raises(UserError, match="upsampler Nearest is built but never called"):
        check_settings(neck={"_target_": f"{__name__}.NeckWithUnusedUpsampler"})


def test_nested_slot_is_validated(check_settings, compose_settings):
    upsampler = compose_settings()["upsampler"] | {"refine": make_option(lambda m, x: x[:, :1])}
    with pytest.raises(UserError, match=r"upsampler.refine CustomModule returned \(1, 1, 2, 2\)"):
        check_settings(upsampler=upsampler)


def normalise_by_reassigned_mean(module, predicted, target):
    losses = compute_distance(predicted, target)
    module.mean = 0.9 * module.mean + 0.1 * losses.mean().detach()
    return losses / module.mean


@pytest.mark.parametrize(
    ("slot", "option", "reason"),
    [
        (
            "attention",
            make_option(lambda m, x: x if x.abs().mean() > 0 else -x),
            "attention CustomModule reads a tensor's value",
        ),
        (
            "attention",
            make_option(lambda m, x: x + 0 * x[x > 0].mean()),
            "attention CustomModule indexes with a boolean mask",
        ),
        ("attention", make_option(lambda m, x: x * len(x.nonzero())), "attention CustomModule calls nonzero"),
        (
            "attention",
            make_option(lambda m, x: x + 0 * x[0, :, 0, 0].tolist()[0]),
            "attention CustomModule copies a tensor",
        ),
        (
            "attention",
            make_option(lambda m, x: x * x.new_tensor([2.0])),
            "attention CustomModule creates a tensor from",
        ),
        (
            "attention",
            make_option(lambda m, x: x * (1 + (random.random() if m.training else 0))),
            "Python's or NumPy's random generator",
        ),
        (
            "upsampler",
            make_option(lambda m, x: F.interpolate(x.cpu(), scale_factor=2)),
            "upsampler CustomModule copies",
        ),
        (
            "box_loss",
            make_option(normalise_by_reassigned_mean, mean=lambda: 1.0),
            "box_loss CustomModule reassigns self.mean",
        ),
    ],
)
def test_capture_blocker_names_its_slot(check_settings, slot, option, reason):
    assert [reason in blocker for blocker in check_settings(**{slot: option})] == [True]


def test_module_that_supports_only_the_configured_size_passes(check_settings):
    positions = make_option(lambda m, x: x + m.table, table=lambda: nn.Parameter(torch.zeros(256, 4, 4)))
    assert check_settings(image_size=128, attention=positions) == []
    with pytest.raises(UserError, match="attention CustomModule failed"):
        check_settings(image_size=160, attention=positions)


def test_validation_modifies_no_state(build_detector, compose_settings):
    detector = build_detector("preset=ema_slim_yolo")
    criterion = assemble_criterion(compose_settings("preset=ema_slim_yolo"), detector.head)
    modules = nn.ModuleList([detector, criterion])
    before, generator = {name: x.clone() for name, x in modules.state_dict().items()}, torch.get_rng_state()
    assert check_variant(detector, criterion, 64) == []
    assert all(before[name].equal(x) for name, x in modules.state_dict().items())
    assert all(weight.grad is None for weight in detector.parameters())
    assert torch.get_rng_state().equal(generator)


@pytest.mark.parametrize("model", ["yolov8n", "yolov7_tiny"])
def test_examples_work_together(build_detector, check_settings, monkeypatch, model):
    monkeypatch.syspath_prepend(EXAMPLES)
    options = {file.parent.name: yaml.safe_load(file.read_bytes()) for file in EXAMPLES.glob("*/*.yaml")}
    assert set(options) == {"attention", "neck", "upsampler", "box_loss"}
    assert check_settings(f"model={model}", **options) == []
    upsamplers = build_detector(**options).get_slot_modules("upsampler")
    assert [module.correction.weight.any() for module in upsamplers] == [False, False]
