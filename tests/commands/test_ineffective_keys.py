"""Rows that differ only in a key without effect are rejected, and rows that train differently are not."""

import inspect

import pytest

from rsablate.errors import UserError
from rsablate.losses.factory import ASSIGNERS
from rsablate.runs.omitted_keys import ASSIGNER_CONFIGS


@pytest.mark.parametrize(
    "arguments",
    [
        "recipe.optimizer=sgd recipe.squares_momentum=0.9,0.99",
        "recipe.warmup_steps=100,200",  # both exceed max_phase_share of the run
        "recipe.mosaic_off_epochs=10,20",
        "recipe.nominal_batch=64,65 recipe.weight_decay=0",
        "class_loss=model_default,bce",
        "assigner=model_default,task_aligned",
        "model=yolov5n assigner=model_default,ratio",
        "model=yolov5n head=decoupled model.loss.obj=1,2",
        "box_loss.nwd_constant=1,2",
        "data.value_range=[0,100],[0,255]",
        "data.tile_size=4096 data.tile_overlap=0.1,0.5",
    ],
)
def test_rows_that_would_train_equal_weights_are_rejected(compose_plan, tiny_run, arguments):
    with pytest.raises(UserError, match="the same experiment"):
        compose_plan(*tiny_run, "-m", "epochs=20", *arguments.split())


@pytest.mark.parametrize(
    "arguments",
    [
        "recipe.warmup_steps=1,2",
        "recipe.mosaic_off_epochs=1,2",
        "assigner=model_default,atss",
        "attention@second.attention=se,ca",
    ],
)
def test_rows_that_train_differently_are_planned(compose_plan, tiny_run, arguments):
    assert (
        len(
            compose_plan(
                *tiny_run,
                "-m",
                "epochs=20",
                "recipe.warmup_epochs=0",
                "++second.attention_stages=[neck]",
                arguments,
            ).rows
        )
        == 2
    )


def test_assigner_configs_are_those_that_the_criterion_builds():
    assert ASSIGNER_CONFIGS.keys() == ASSIGNERS.keys()
    for name, assigner in ASSIGNERS.items():
        defaults = {
            key: parameter.default for key, parameter in inspect.signature(assigner).parameters.items()
        }
        defaults["_target_"] = f"rsablate.losses.{assigner.__name__}"
        assert ASSIGNER_CONFIGS[name].items() <= defaults.items()
