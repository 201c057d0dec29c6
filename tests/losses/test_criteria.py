"""Properties of every criterion and assigner."""

import re

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import batched_nms, box_iou

from rsablate.errors import UserError
from rsablate.losses import IoULoss, Targets
from rsablate.losses.assigners import matching

BOX_COUNTS = [6, 0, 30]


class UnguardedLoss(nn.Module):
    """Not finite on empty boxes, and with no finite gradient on equal ones."""

    def forward(self, predicted, target):
        widths = (predicted[:, 2] - predicted[:, 0]) / (target[:, 2] - target[:, 0])
        return widths.log().abs() + (predicted - target).square().sum(1).sqrt()


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((str(operator), result.numel() if isinstance(result, torch.Tensor) else 0))
        return result


def run_criterion(scene, criterion, padding=0):
    return scene.compute_terms_and_gradients(lambda maps: criterion(maps, scene.build_targets(padding)))


def test_box_loss_changes_only_the_box_term(make_scene, assigner, box_loss):
    scene = make_scene(assigner, BOX_COUNTS)
    pairs, terms = [], []
    for criterion in (scene.build_criterion("ciou"), scene.build_criterion(box_loss)):
        criterion.box_loss.register_forward_pre_hook(lambda _, arguments: pairs.append(arguments))
        terms.append(criterion(scene.maps, scene.build_targets(padding=4)))
    torch.testing.assert_close(*pairs, rtol=0, atol=0)
    assert torch.equal(terms[0][1:], terms[1][1:])
    assert (terms[0][0] == terms[1][0]) == (box_loss == "ciou")


def test_terms_are_independent_of_padding_and_chunk_size(make_scene, assigner, monkeypatch):
    scene = make_scene(assigner, BOX_COUNTS, ties=True)
    expected = run_criterion(scene, scene.build_criterion("wiou"))
    torch.testing.assert_close(run_criterion(scene, scene.build_criterion("wiou")), expected, rtol=0, atol=0)
    torch.testing.assert_close(
        run_criterion(scene, scene.build_criterion("wiou"), padding=220), expected, rtol=1e-5, atol=1e-8
    )
    monkeypatch.setattr(matching, "CPU_CHUNK_SIZE", 4000)
    torch.testing.assert_close(
        run_criterion(scene, scene.build_criterion("wiou")), expected, rtol=1e-5, atol=1e-8
    )


def test_bf16_channels_last_maps_are_read_in_float32(make_scene, assigner):
    scene = make_scene(assigner, BOX_COUNTS)
    maps = [level.to(torch.bfloat16, memory_format=torch.channels_last) for level in scene.maps]
    rounded = [level.float().contiguous() for level in maps]
    with torch.autocast("cpu", torch.bfloat16):
        actual = scene.build_criterion()(maps, scene.build_targets()), scene.head.decode(maps)
    torch.testing.assert_close(
        actual, (scene.build_criterion()(rounded, scene.build_targets()), scene.head.decode(rounded))
    )


@pytest.mark.parametrize("box_counts", [BOX_COUNTS, [0, 0]])
def test_padding_keeps_an_unguarded_box_loss_finite(make_scene, assigner, box_counts):
    scene = make_scene(assigner, box_counts)
    criterion = scene.build_criterion()
    criterion.box_loss = UnguardedLoss()
    terms, gradients = run_criterion(scene, criterion, padding=9)
    assert terms.isfinite().all()
    assert all(level.isfinite().all() for level in gradients)
    assert (terms[0] > 0) == any(box_counts)


def test_box_loss_with_reduction_is_rejected(make_scene, assigner):
    scene = make_scene(assigner, BOX_COUNTS)
    criterion = scene.build_criterion()
    criterion.box_loss = nn.L1Loss()
    with pytest.raises(UserError, match=r"box_loss L1Loss returned shape \(\).*no mean or sum"):
        criterion(scene.maps, scene.build_targets())


@pytest.mark.parametrize("value", [-200.0, 200.0])
def test_saturated_maps_give_finite_gradients(make_scene, assigner, box_loss, value):
    scene = make_scene(assigner, BOX_COUNTS)
    scene.maps = [level * 50 + value for level in scene.maps]
    terms, gradients = run_criterion(scene, scene.build_criterion(box_loss), padding=2)
    assert terms.isfinite().all()
    assert all(level.isfinite().all() for level in gradients)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_maps_give_a_non_finite_loss_without_raising(make_scene, assigner, value):
    scene = make_scene(assigner, BOX_COUNTS)
    scene.maps = [level * value for level in scene.maps]
    assert not run_criterion(scene, scene.build_criterion(), padding=2)[0].sum().isfinite()


def test_box_loss_that_returns_no_tensor_is_rejected(make_scene):
    scene = make_scene("ratio", BOX_COUNTS)
    criterion = scene.build_criterion()
    criterion.box_loss.register_forward_hook(lambda module, arguments, losses: (losses, losses))
    with pytest.raises(UserError, match="box_loss CIoULoss returned tuple"):
        criterion(scene.maps, scene.build_targets())


def test_observe_runs_before_forward_on_detached_boxes(make_scene, assigner):
    scene, calls = make_scene(assigner, BOX_COUNTS), []
    criterion = scene.build_criterion()
    criterion.box_loss.observe = lambda predicted, *_: calls.append(("observe", predicted.requires_grad))
    criterion.box_loss.register_forward_pre_hook(
        lambda _, pair: calls.append(("forward", pair[0].requires_grad))
    )
    run_criterion(scene, criterion)
    assert calls == [("observe", False), ("forward", True)]


def test_autocast_is_disabled_in_the_box_loss(make_scene):
    scene, autocast_states = make_scene("ratio", BOX_COUNTS), []
    criterion = scene.build_criterion()
    criterion.box_loss.register_forward_pre_hook(
        lambda *_: autocast_states.append(torch.is_autocast_enabled("cpu"))
    )
    with torch.autocast("cpu", torch.bfloat16):
        criterion(scene.maps, scene.build_targets())
    assert autocast_states == [False]


def test_each_gain_scales_the_term_of_its_name(make_scene, assigner):
    scene = make_scene(assigner, BOX_COUNTS)
    term_names = scene.build_criterion().term_names
    gains = dict.fromkeys(term_names, 1.0)
    unscaled = scene.build_criterion(**gains)(scene.maps, scene.build_targets())
    for index, name in enumerate(term_names):
        scaled = scene.build_criterion(**gains | {name: 3.0})(scene.maps, scene.build_targets())
        assert (scaled / unscaled).tolist() == pytest.approx([3 if i == index else 1 for i in range(3)])


def test_wiou_mean_is_updated_once_per_training_batch_from_positives(make_scene, assigner):
    scene, empty = make_scene(assigner, BOX_COUNTS), make_scene(assigner, [0, 0])
    criterion, pairs = scene.build_criterion("wiou"), []
    mean = criterion.box_loss.mean_iou_loss
    criterion(empty.maps, empty.build_targets(padding=8))
    criterion.eval()(scene.maps, scene.build_targets())
    assert mean == 1

    criterion.box_loss.register_forward_pre_hook(lambda _, arguments: pairs.append(arguments))
    criterion.train()(scene.maps, scene.build_targets(padding=50))
    [(predicted, target)] = pairs
    positive = (target[:, None] == scene.boxes).all(2).any(1)
    assert 0 < positive.sum() < len(positive)
    expected = 0.99 + 0.01 * IoULoss()(predicted[positive], target[positive]).mean()
    torch.testing.assert_close(mean, expected, rtol=0, atol=2e-7)
    assert criterion.state_dict() == {"box_loss.mean_iou_loss": mean}


def assert_capturable(scene, criterion):
    """Fake tensors raise on a value read or a data-dependent shape; the log reveals host constants."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        maps = [mode.from_tensor(level.bfloat16()).requires_grad_() for level in scene.maps]
        targets = Targets(*map(mode.from_tensor, scene.build_targets(padding=3)))
        with OperatorLog() as log:
            criterion(maps, targets).sum().backward()
    assert all(level.grad.shape == level.shape for level in maps)
    assert not [name for name, _ in log.calls if "lift_fresh" in name or "_local_scalar" in name]


def test_criterion_has_no_host_sync(make_scene, assigner):
    scene = make_scene(assigner, BOX_COUNTS)
    assert_capturable(scene, scene.build_criterion("wiou", small_box_side=16))


@pytest.mark.parametrize(
    ("assigner", "class_loss"), [("atss", "slide"), ("simota", "focal"), ("task_aligned", "varifocal")]
)
def test_options_and_ignored_regions_have_no_host_sync(make_head_scene, assigner, class_loss):
    calls = []
    for box_counts, padding, ignored_fraction in (([6, 0, 9], 1, 0.1), ([0, 2, 0], 14, 0)):
        scene = make_head_scene(box_counts, strides=(8, 16))
        targets = scene.build_targets(padding)._replace(ignored_mask=torch.rand(3, 24, 32) < ignored_fraction)
        criterion = scene.build_criterion(slots={"assigner": assigner, "class_loss": class_loss})
        with OperatorLog() as log:
            criterion([level.requires_grad_() for level in scene.maps], targets).sum().backward()
        calls.append(log.calls)
    assert calls[0] == calls[1]  # the same operators and sizes for other data
    assert not [
        name for name, _ in calls[0] if re.search("lift_fresh|_local_scalar|nonzero|masked_select", name)
    ]


def test_box_loss_has_no_host_sync(make_scene, box_loss):
    scene = make_scene("ratio", BOX_COUNTS)
    assert_capturable(scene, scene.build_criterion(box_loss))


@pytest.mark.parametrize(
    "body", [lambda x: x * x.max().item(), lambda x: x * torch.tensor([2.0]), lambda x: x + x[x > 0].sum()]
)
def test_assert_capturable_detects_host_sync(make_scene, body):
    scene = make_scene("ratio", BOX_COUNTS)
    criterion = scene.build_criterion()
    criterion.box_loss.register_forward_hook(lambda module, arguments, losses: body(losses))
    with pytest.raises((AssertionError, RuntimeError)):
        assert_capturable(scene, criterion)


def test_no_tensor_has_boxes_times_predictions_elements(make_scene, assigner):
    scene = make_scene(assigner, [1], height=320, width=320)
    with OperatorLog() as log:
        scene.build_criterion()(scene.maps, scene.build_targets(padding=1023))
    assert max(size for _, size in log.calls) < 1024 * 2100 / 3


@pytest.mark.parametrize("class_count", [1, 3])
def test_head_overfits_one_batch_and_decodes_its_boxes(make_scene, assigner, class_count):
    # An anchor head is one linear layer, so it needs wide features to separate the cells.
    channels, step_count, learning_rate = (32, 60, 0.02) if assigner == "task_aligned" else (256, 120, 0.003)
    scene = make_scene(assigner, [2, 0, 2], height=64, width=96, class_count=class_count, channels=channels)
    scene.boxes = torch.tensor([[5.0, 7, 29, 33], [35, 9, 90, 50], [52, 33, 81, 58], [3, 2, 36, 61]])
    scene.labels = torch.tensor([0, 1, 2, 1]) % class_count
    criterion, optimiser = (
        scene.build_criterion(),
        torch.optim.Adam(scene.head.parameters(), betas=(0.8, 0.9)),
    )
    for step in range(step_count):
        optimiser.param_groups[0]["lr"] = learning_rate * (1 - step / step_count)
        optimiser.zero_grad()
        criterion(maps := scene.head(scene.features), scene.build_targets()).sum().backward()
        optimiser.step()

    for image, (boxes, scores) in enumerate(zip(*scene.head.decode(maps), strict=True)):
        scores, labels = scores.max(1)
        kept = batched_nms(boxes, scores, labels, 0.5)
        kept = kept[scores[kept] > 0.5]
        in_image = scene.image_index == image
        assert len(kept) == in_image.sum()
        same_class = scene.labels[in_image, None] == labels[kept]
        assert ((box_iou(scene.boxes[in_image], boxes[kept]) > 0.9) & same_class).any(1).all()
