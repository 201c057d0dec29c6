from copy import deepcopy

import numpy as np
import pytest
import torch

from rsablate.training.optimizers import orthogonalize
from rsablate.training.schedule import Rates, build_schedule

CONSTANT_RATE = (
    "recipe.warmup_steps=0",
    "recipe.final_lr_factor=1",
    "recipe.clip_norm=null",
    "recipe.lr=0.01",
)


def group_parameters(parameters):
    decayed = [parameter for parameter in parameters if parameter.ndim > 1]
    return [{"params": decayed}, {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0}]


def step_with_reference(module, make_reference):
    """Our weights and the reference's after three steps on the same random gradients."""
    step = module.step
    copies = [parameter.detach().clone().requires_grad_() for parameter in step.weights.parameters]
    reference = make_reference(copies)
    generator = torch.Generator().manual_seed(0)
    for rates in module.rates[:3]:
        for copy, view in zip(copies, step.gradient_views, strict=True):
            copy.grad = view.copy_(torch.randn(view.shape, generator=generator)).clone()
        reference.step()
        step.update_weights(rates)
    return zip(step.weights.parameters, copies, strict=True)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        (
            "sgd",
            lambda p: torch.optim.SGD(group_parameters(p), 0.01, 0.937, weight_decay=0.05, nesterov=True),
        ),
        ("adamw", lambda p: torch.optim.AdamW(group_parameters(p), 0.01, (0.937, 0.99), weight_decay=0.05)),
    ],
)
def test_flat_optimizers_equal_torch(make_module, name, reference):
    for actual, reference_value in step_with_reference(
        make_module(f"recipe.optimizer={name}", *CONSTANT_RATE), reference
    ):
        torch.testing.assert_close(actual, reference_value, atol=1e-5, rtol=1e-4)


def test_muon_follows_torch_on_hidden_convolution(make_module):
    module = make_module(*CONSTANT_RATE)
    step = module.step
    index = next(i for i, weight in enumerate(step.weights.parameters) if weight.shape == (32, 16, 3, 3))
    weight, gradient = step.weights.parameters[index], step.gradient_views[index]
    start = weight.detach().flatten(1).clone()
    matrix = start.clone().requires_grad_()
    reference = torch.optim.Muon([matrix], 0.01, 0.05, 0.937, adjust_lr_fn="match_rms_adamw")
    torch.manual_seed(0)
    for rates in module.rates[:3]:
        matrix.grad = gradient.normal_().flatten(1).clone()
        reference.step()
        step.update_weights(rates)
    # torch iterates in bf16.
    assert (weight.flatten(1) - matrix).norm() < 0.05 * (matrix - start).norm()


def test_gram_shortcut_equals_plain_iteration():
    torch.manual_seed(0)
    low_rank = torch.randn(2, 64, 3) @ torch.randn(2, 3, 576) + 1e-3 * torch.randn(2, 64, 576)
    for matrices in (torch.randn(2, 64, 576), low_rank, torch.zeros(1, 8, 72)):
        exact = orthogonalize(matrices.double(), torch.float64)
        assert (orthogonalize(matrices, torch.float32) - exact).norm() <= 0.02 * exact.norm()


def test_average_ramps_and_covers_running_statistics(make_module):
    module = make_module()
    expected = deepcopy(module.detector.state_dict())
    for count, batch in enumerate(module.batches, 1):
        module.training_step(batch, count - 1)
        decay = 0.9999 * (1 - np.exp(-count / 2000))
        for name, value in module.detector.state_dict().items():
            expected[name] = decay * expected[name] + (1 - decay) * value
    for name, value in module.step.averaged_detector.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, expected[name])


def test_reference_schedule_of_yolov7_tiny(make_settings):
    recipe = make_settings("recipe=reference", "model=yolov7_tiny").recipe
    schedule = build_schedule(recipe, epochs=300, batches_per_epoch=50, batch_size=16)
    rates = Rates(*schedule.rates.T)
    assert (rates.lr[0], rates.bias_lr[0], rates.momentum[0]) == pytest.approx((0, 0.1, 0.8))
    assert rates.momentum[500] == pytest.approx((0.8 + 0.937) / 2)
    assert rates.lr[150 * 50 : 151 * 50] == pytest.approx(0.01 * (0.01 + 0.99 / 2))
    assert rates.lr[75 * 50] == pytest.approx(0.01 * (0.01 + 0.99 * (1 + 0.5**0.5) / 2))
    assert schedule.updates[:100].all()
    assert set(np.diff(np.flatnonzero(schedule.updates[1000:-1]))) == {4}
    assert schedule.updates[-1]
    assert recipe.scale_weight_decay(24) == pytest.approx(5e-4 * 24 * 3 / 64)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("yolov8n", ("linear", 0.01, 100, 10, 10, 0, 1.5)),
        ("yolov5s", ("linear", 0.01, 100, 10, 0, 0, 1.5)),
        ("yolov7_tiny", ("cosine", 0.01, 1000, None, 0, 0.05, 1.6)),
        ("yolov7", ("cosine", 0.1, 1000, None, 0, 0.15, 2.0)),
    ],
)
def test_each_base_takes_its_own_reference_recipe(make_settings, model, expected):
    r = make_settings("recipe=reference", f"model={model}").recipe
    actual = r.schedule, r.final_lr_factor, r.warmup_steps, r.clip_norm, r.mosaic_off_epochs
    assert (*actual, r.augment.mixup, r.augment.scale_max) == expected
