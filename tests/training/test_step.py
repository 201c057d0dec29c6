import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rsablate.errors import UserError
from rsablate.evaluation.inference import Inference
from rsablate.training.batches import DeviceBatches
from rsablate.training.cuda_graphs import check_replay
from rsablate.training.loss_scaling import GROWTH_INTERVAL, INITIAL_SCALE, LossScaler
from rsablate.training.optimizers import orthogonalize


class Tape(TorchDispatchMode):
    """Does on a CPU what a CUDA graph does: repeats the same operations, with Python's numbers frozen."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            by_mask = any(getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1:]))
            if operation is not torch.ops.aten.index.Tensor or by_mask:
                raise RuntimeError(f"{operation} waits for the device")
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        replayed_tensors = {}
        for operation, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda old: replayed_tensors.get(id(old), old), (args, kwargs)
            )
            replayed_tensors.update(
                zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True)
            )


class TapeRecorder:
    def record(self, work, warm_up):
        with Tape() as tape:
            work()
        return tape.replay


def train_module(module):
    """The step's state after every epoch on batches padded as for a GPU."""
    baseline = module.batches
    run = {"batch_size": baseline.batch_size, "epochs": baseline.epochs, "seed": baseline.seed}
    batches = DeviceBatches(baseline.views, baseline.recipe, device=torch.device("cpu"), resident=True, **run)
    if module.captured.recorder:
        module.batches = batches
        module.warm_up()
    for _ in range(baseline.epochs):
        for index, batch in enumerate(batches):
            module.training_step(batch, index)
        module.close_epoch()
    return module.step.get_state(), [row["loss"] for row in module.curve]


@pytest.mark.parametrize(
    "variant",
    [
        ("attention=ema", "neck=slim_pan", "box_loss=wiou"),
        ("preset=scs_yolo", "recipe=reference", "recipe.warmup_steps=0", "recipe.warmup_epochs=1"),
    ],
)
def test_replayed_step_equals_eager_one(make_module, variant, monkeypatch):
    """So the step has no data-dependent shape, no host sync and no Python number that changes."""
    monkeypatch.setattr("rsablate.training.batches.MIN_BOX_CAPACITY", 8)
    replayed = make_module(*variant, recorder=TapeRecorder())
    torch.testing.assert_close(train_module(replayed), train_module(make_module(*variant)))
    assert replayed.captured.recorder is not None
    assert 2 <= len(replayed.captured.recordings) < 6  # both methods are recorded, and recordings are reused


@pytest.mark.parametrize("resident", [True, False])
def test_rendering_never_reads_device(make_module, resident):
    baseline = make_module("recipe.augment.mixup=0.5").batches
    run = {"batch_size": 4, "epochs": 1, "seed": 0}
    batches = list(
        DeviceBatches(baseline.views, baseline.recipe, device=torch.device("meta"), resident=resident, **run)
    )
    assert all(tensor.is_meta for images, targets in batches for tensor in (images, *targets))
    assert {(images.shape, targets.boxes.shape) for images, targets in batches} == {
        ((4, 3, 64, 64), (128, 4))
    }


def add_python_counter(module):
    """Makes the forward pass depend on a Python counter, which a recording freezes."""
    calls = []
    module.detector.register_forward_pre_hook(
        lambda _, inputs: calls.append(0) or inputs[0].roll(8 * len(calls), 2)
    )
    return module


def add_host_sync(module):
    module.detector.register_forward_pre_hook(lambda _, inputs: inputs[0] / inputs[0].max().item())
    return module


def test_step_that_cannot_be_captured_continues_eagerly_and_exactly(make_module, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rsablate"), "propagate", True)
    module = add_host_sync(make_module(recorder=TapeRecorder()))
    torch.testing.assert_close(
        train_module(module), train_module(add_host_sync(make_module())), rtol=0, atol=0
    )
    assert "waits for the device). Training continues eagerly" in caplog.text


def test_replay_that_differs_from_eager_step_is_not_used(make_module, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rsablate"), "propagate", True)
    module = add_python_counter(make_module(recorder=TapeRecorder()))
    train_module(module)
    assert module.captured.recorder is None
    assert "differs from the eager step" in caplog.text


def test_bf16_keeps_float32_weights_and_stays_near_fp32(make_module):
    state, losses = train_module(make_module("epochs=1", dtype=torch.bfloat16))
    assert {tensor.dtype for tensor in state if tensor.is_floating_point()} == {torch.float32}
    assert losses == pytest.approx(train_module(make_module("epochs=1"))[1], rel=0.2)


def test_non_finite_loss_is_named(make_module):
    module = make_module()
    module.detector.register_forward_pre_hook(lambda _, inputs: inputs[0] * torch.nan)
    with pytest.raises(UserError, match=r"Non-finite .*loss_cls.* in epoch 1"):
        train_module(module)


def test_running_statistics_start_from_real_batch(make_module):
    module = make_module()
    images, _ = next(iter(module.batches))
    uninitialized = module.detector.eval()(images)[0]
    module.detector.train()
    module.step.initialize_running_statistics(images)
    initialized = module.detector.eval()(images)[0]
    in_training = module.detector.train()(images)[0]
    assert (initialized - in_training).abs().mean() < 0.7 * (uninitialized - in_training).abs().mean()
    assert initialized.std((0, 2, 3)).mean() > 0.5 * in_training.std((0, 2, 3)).mean()  # it sees its input
    assert {layer.momentum for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)} == {0.03}


def make_noisy_states(noise, count):
    generator = torch.Generator().manual_seed(0)
    change = torch.randn(1000, generator=generator)
    return [[change + noise * torch.randn(1000, generator=generator)] for _ in range(count)]


@pytest.mark.parametrize("noise", [0, 1e-4, 0.3])
def test_replay_within_noise_of_two_eager_steps_matches(noise):
    states = make_noisy_states(noise, 4)
    assert check_replay([torch.zeros(1000)], states[:2], states[2:]).is_match


@pytest.mark.parametrize(("noise", "factor"), [(0, 1.01), (1e-4, 1.01), (0.05, 0), (0.3, torch.nan)])
def test_replay_outside_noise_of_two_eager_steps_is_rejected(noise, factor):
    states = make_noisy_states(noise, 4)
    replayed_states = [[factor * tensor] for [tensor] in states[2:]]
    assert not check_replay([torch.zeros(1000)], states[:2], replayed_states).is_match


def test_fp16_step_is_replayable_across_overflows(make_module):
    modules = [make_module(dtype=torch.float16, recorder=recorder) for recorder in (TapeRecorder(), None)]
    for module in modules:
        module.step.loss_scaler.scale.fill_(2.0**14)
    torch.testing.assert_close(*map(train_module, modules))
    assert len(modules[0].captured.checks) == 2 and modules[0].captured.failure is None
    assert 0 < sum(row["skipped_updates"] for row in modules[0].curve) < 5


def test_fp16_gradient_is_unscaled_before_update(make_module):
    velocities = []
    for dtype in (torch.float16, torch.float32):
        module = make_module("recipe.optimizer=sgd", "recipe.clip_norm=null", dtype=dtype)
        if scaler := module.step.loss_scaler:
            scaler.scale.fill_(8)
        module.training_step(next(iter(module.batches)), 0)
        velocities.append(module.step.optimizer.velocity.norm().item())
    assert velocities[0] == pytest.approx(velocities[1], rel=0.3)


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
@pytest.mark.parametrize("overflow", ["forward", "backward"])
def test_fp16_overflow_skips_update_and_corrupts_nothing(make_module, optimizer, overflow):
    module = make_module(f"recipe.optimizer={optimizer}", "box_loss=wiou", dtype=torch.float16)
    step, (first, second, third) = module.step, module.batches
    step.loss_scaler.scale.fill_(8)
    module.training_step(first, 0)
    protected = [step.weights.trainable, step.average.values, *step.optimizer.get_state()]
    if overflow == "forward":
        second = second._replace(images=second.images * 1e6)
        protected += [step.weights.values, step.loss_sums, *module.criterion.buffers()]
    else:
        step.loss_scaler.scale.fill_(2.0**24)
    expected, scale = [tensor.clone() for tensor in protected], step.loss_scaler.scale.item()

    module.training_step(second, 1)
    torch.testing.assert_close(protected, expected, rtol=0, atol=0)
    assert step.loss_scaler.scale == scale / 2

    step.loss_scaler.scale.fill_(8)
    module.training_step(third, 2)
    assert not torch.equal(step.weights.trainable, expected[0])
    loss_sum = step.loss_sums.sum().item()
    row = module.close_epoch()
    assert row["skipped_updates"] == 1
    assert row["loss"] == pytest.approx(loss_sum / (2 if overflow == "forward" else 3))
    assert all(tensor.isfinite().all() for tensor in step.get_state())


def test_fp16_overflow_in_first_batch_keeps_running_statistics_finite(make_module):
    module = make_module(dtype=torch.float16)
    module.step.initialize_running_statistics(next(iter(module.batches)).images * 1e6)
    assert module.step.weights.values.isfinite().all()


def test_fp16_run_that_always_overflows_fails(make_module):
    module = make_module(dtype=torch.float16)
    module.detector.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1e6)
    with pytest.raises(UserError, match=r"Non-finite .*loss_cls.* in epoch 1.*precision=fp32"):
        train_module(module)


def test_fp16_run_with_non_finite_gradients_at_every_scale_fails(make_module):
    module = make_module("epochs=7", dtype=torch.float16)
    module.step.weights.parameters[0].register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(UserError, match="Non-finite gradients in epoch 6"):
        train_module(module)


def test_loss_scale_doubles_after_interval_without_overflow():
    scaler, scales = LossScaler(torch.device("cpu")), []
    for value in [1.0] * (GROWTH_INTERVAL - 1) + [torch.inf] + [1.0] * GROWTH_INTERVAL:
        scaler.unscale_gradient(torch.tensor([value]))
        scales.append(scaler.scale.item() / INITIAL_SCALE)
    assert scales == [1] * (GROWTH_INTERVAL - 1) + [0.5] * GROWTH_INTERVAL + [1]


def test_fp16_inference_overflow_is_recomputed_in_float32(make_module):
    detector, images = make_module().detector, torch.full((1, 3, 64, 64), 1e6)
    torch.testing.assert_close(Inference(detector, "fp16")(images), Inference(detector, "fp32")(images))


def test_new_box_capacity_is_recorded_while_gradient_is_overflowed(make_module):
    """An eager step beside the graphs' pool would need the step's memory twice."""
    module = make_module(dtype=torch.float16, recorder=TapeRecorder())
    module.step.loss_scaler.scale.fill_(8)
    images, targets = next(iter(module.batches))
    module.captured.run(module.step.accumulate_gradient, images, *targets)
    module.step.gradient[0] = torch.inf
    module.captured.run(module.step.accumulate_gradient, images, *(field[:-1] for field in targets))
    assert len(module.captured.recordings) == 2


def test_fp16_orthogonalization_is_close_to_fp32():
    torch.manual_seed(0)
    matrices = 1e-4 * torch.randn(1, 32, 288)
    expected = orthogonalize(matrices, torch.float32)
    assert (orthogonalize(matrices, torch.float16) - expected).norm() < 0.02 * expected.norm()
