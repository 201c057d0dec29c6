"""The loss slots in short runs, on other levels and heads."""

import math

import pytest

from rsablate.assembly.validation import check_variant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "overrides",
    [
        "model=yolov5n levels=[2,3,4,5] assigner=atss class_loss=slide",
        "model=yolov5n levels=[3,4,5,6] assigner=task_aligned class_loss=varifocal box_loss=piou",
        "model=yolov5n head=decoupled levels=[2,3,4] assigner=simota box_loss.inner_ratio=0.7",
        "model=yolo26n levels=[3,4,5,6] assigner=atss class_loss=quality_focal box_loss=shape_iou",
        "model=yolov10n levels=[3,4] assigner=simota class_loss=slide box_loss=wiou box_loss.nwd_weight=0.5",
    ],
)
def test_options_are_capturable_and_train_on_other_levels(make_module, overrides):
    module = make_module(*overrides.split())
    assert check_variant(module.detector, module.criterion, 64) == []
    for _ in range(module.batches.epochs):
        module.on_train_epoch_start()
        for batch_index, batch in enumerate(module.batches):
            module.training_step(batch, batch_index)
        module.close_epoch()
    assert all(math.isfinite(row["loss"]) and row["loss_box"] > 0 for row in module.curve)
    if module.detector.head.has_one_to_one_branch:
        assert module.criterion.one_to_many_weight.item() == pytest.approx(0.1)
