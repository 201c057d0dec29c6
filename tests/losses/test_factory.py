"""The choice of a criterion and its gains, the dual criterion, and ignored regions."""

import pytest
import torch

from rsablate.errors import UserError
from rsablate.losses import CIoULoss, TaskAlignedAssigner, build_criterion
from rsablate.losses.predictions import AnchorFreePredictions

YOLOV5_LOSS = {"assigner": "ratio", "box": 0.05, "obj": 1.0, "cls": 0.5}


def build_with_loss_keys(head, keys):
    settings = {"model": {"loss": keys}, "recipe": {"small_box_side": 0}, "image_size": 640}
    return build_criterion(head, settings, box_loss=CIoULoss())


@pytest.mark.parametrize(
    ("assigner", "options", "message"),
    [
        ("task_aligned", {"typo": 1}, r"Unknown key 'model\.loss\.typo'.*model\.loss\.dfl"),
        ("task_aligned", {"obj": 1}, r"Unknown key 'model\.loss\.obj'"),
        ("ratio", {"dfl": 1}, r"Unknown key 'model\.loss\.dfl'"),
        ("ratio", {"cls": -1}, r"model\.loss\.cls must be a number"),
        ("task_aligned", {"box": "high"}, r"model\.loss\.box must be a number"),
    ],
)
def test_invalid_loss_key_is_rejected_by_name(make_scene, assigner, options, message):
    with pytest.raises(UserError, match=message):
        make_scene(assigner, [1]).build_criterion(**options)


def test_missing_loss_key_and_undeclared_prediction_type_are_rejected(make_scene):
    head = make_scene("task_aligned", [1]).head
    with pytest.raises(UserError, match=r"model\.loss lacks dfl"):
        build_with_loss_keys(head, {"box": 1, "cls": 1})
    head.prediction_type = None
    with pytest.raises(UserError, match="must set `prediction_type`"):
        build_with_loss_keys(head, YOLOV5_LOSS)


@pytest.mark.parametrize(
    ("changed", "expected"), [({}, (7.5, 0.5, 1.5)), ({"box": 5, "cls": 1, "dfl": 2}, (5, 1, 2))]
)
def test_anchor_free_head_on_an_anchor_model_gets_anchor_free_gains(make_scene, changed, expected):
    criterion = build_with_loss_keys(make_scene("task_aligned", [1]).head, YOLOV5_LOSS | changed)
    assert (criterion.box_gain, criterion.class_gain, criterion.distance_gain) == expected
    assert type(criterion.assigner) is TaskAlignedAssigner


@pytest.mark.parametrize(("epoch", "epoch_count", "weight"), [(0, 1, 0.8), (2, 5, 0.45), (4, 5, 0.1)])
def test_dual_criterion_shifts_its_weight_to_the_one_to_one_branch(make_scene, epoch, epoch_count, weight):
    scene = make_scene("task_aligned", [5, 8], dual_bins=True)
    criterion, targets = scene.build_criterion(), scene.build_targets()
    buffer = criterion.one_to_many_weight
    criterion.start_epoch(epoch, epoch_count)
    assert criterion.one_to_many_weight is buffer  # a CUDA graph keeps reading it
    single = make_scene("task_aligned", [1]).build_criterion()
    one_to_many = single(scene.maps[:3], targets)
    single.assigner = TaskAlignedAssigner(7, one_to_one=True)
    expected = weight * one_to_many + (1 - weight) * single(scene.maps[3:], targets)
    torch.testing.assert_close(criterion(scene.maps, targets), expected)


def test_each_branch_keeps_its_own_running_statistic(make_scene):
    scene = make_scene("task_aligned", [5, 8], dual_bins=True)
    criterion = scene.build_criterion("wiou")
    criterion(scene.maps, scene.build_targets())
    means = {branch.box_loss.mean_iou_loss.item() for branch in (criterion, criterion.one_to_one)}
    assert len(means) == 2 and min(means) > 0.99 and max(means) < 1


def test_distance_term_without_bins_is_the_l1_error_relative_to_the_image(make_scene):
    scene = make_scene("task_aligned", [6], dual_bins=False)
    targets = scene.build_targets(padding=2)
    predictions = AnchorFreePredictions(scene.maps[:3], scene.strides, 3, scene.head.prediction_type)
    index, target_index, _, quality = TaskAlignedAssigner()(predictions, targets, 0)
    strides, boxes = predictions.strides[index], targets.boxes[target_index]
    centres = predictions.cells[index] + 0.5
    distances = torch.cat((centres - boxes[:, :2] / strides, boxes[:, 2:] / strides - centres), 1)
    errors = (predictions.box_outputs[0, index] - distances).abs() * strides / torch.tensor([128, 96] * 2)
    actual = scene.build_criterion().compute_branch_terms(scene.maps, targets)[0, 2]
    torch.testing.assert_close(actual, 1.5 * (errors.mean(1) * quality).sum() / quality.sum())


@pytest.mark.parametrize("class_loss", ["bce", "varifocal"])
def test_ignored_region_removes_only_the_gradients_of_its_negatives(make_head_scene, class_loss):
    scene = make_head_scene([1, 0], strides=(4, 8, 16, 32))
    scene.boxes = torch.tensor([[6.0, 5, 40, 44]])
    mask = torch.zeros(2, 24, 32, dtype=torch.bool)
    mask[0, :16, :16] = True  # covers the target
    mask[1, 9, 17] = True  # x from 68 to 72 and y from 36 to 40, smaller than most cells
    criterion = scene.build_criterion(slots={"class_loss": class_loss})

    def compute_gradients(targets):
        return scene.compute_terms_and_gradients(lambda maps: criterion(maps, targets))

    default_terms, default_gradients = compute_gradients(scene.build_targets())
    terms, gradients = compute_gradients(scene.build_targets()._replace(ignored_mask=mask))
    assert terms[0] == default_terms[0] > 0
    for default, actual in zip(default_gradients, gradients, strict=True):
        stride = 96 // default.shape[2]
        assert default[1, :, 36 // stride, 68 // stride].any()
        expected = default.clone()
        expected[1, :, 36 // stride, 68 // stride] = 0
        # Only a positive has a gradient in its box outputs, which come first among its channels.
        by_anchor = expected[0].unflatten(0, (3 if scene.assigner == "ratio" else 1, -1))
        covered = by_anchor[..., : 64 // stride, : 64 // stride]
        covered *= covered[:, :4].any(1, keepdim=True)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-9)
