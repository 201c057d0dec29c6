"""Every model and every slot option in conf/ learns the demo data.

Each run takes one option of each slot that still has untested ones, so about twenty runs cover them all.
Models are narrowed where their YAML allows it. `-s` prints each run's options and score.
"""

from pathlib import Path

import pytest

from benchmarks.steps import OFFLINE_OVERRIDES, list_other_options
from rsablate.config.composition import ConfigComposer, compose_settings
from rsablate.data.dataset import load_dataset
from rsablate.data.demo import CLASS_NAMES
from rsablate.data.views import load_views
from rsablate.errors import UserError
from rsablate.evaluation.evaluator import validate_detector
from rsablate.models.slots import get_slot_names
from rsablate.runs.job import Placement
from rsablate.runs.train import build_module
from rsablate.runs.variant import build_variant

pytestmark = pytest.mark.slow

MODELS = sorted(path.stem for path in (Path(__file__).resolve().parents[2] / "conf/model").glob("*.yaml"))
# Every level's features pass through stage 3, so attention that blocks learning there fails the run.
SETTINGS = [
    *("data=demo", "image_size=96", "batch_size=4", "attention_stages=[3]"),
    *("recipe.augment.mosaic=0", "recipe.augment.scale_min=1", "recipe.augment.scale_max=1"),
    *("device=cpu", "precision=fp32"),
]
# An anchor-free and an anchor-based host for the options that are left after one run of each model.
FALLBACK_MODELS = ("yolov8n", "yolov5n")
STEM_WIDTH = 8
# A run that is below MIN_MAP50 after the short schedule is repeated with the long one. An epoch has 80 steps.
EPOCH_COUNTS = (1, 5)
MIN_MAP50 = 0.1


def compose_run(overrides):
    return compose_settings([*SETTINGS, *overrides])


def make_width_overrides(model):
    """Return overrides that scale `model` to a stem of STEM_WIDTH channels; none if its widths are fixed."""
    config = compose_settings([f"model={model}"]).model_dump()["model"]
    return [
        f"model.{key}={[width * STEM_WIDTH // config['widths'][0] for width in config[key]]}"
        for key in ("widths", "neck_widths")
        if "widths" in config
    ]


def can_build(overrides):
    try:
        build_variant(compose_run(overrides), CLASS_NAMES)
    except UserError:
        return False
    return True


def add_untested_options(overrides, untested):
    """Return `overrides` plus the first compatible option of each list in `untested`, and remove those."""
    for options in untested:
        for option in options:
            if can_build(extended := [*overrides, option, *OFFLINE_OVERRIDES.get(option, [])]):
                overrides = extended
                options.remove(option)
                break
    return overrides


@pytest.fixture(scope="module")
def planned_runs():
    """The overrides of one run for each model, and under "remaining" those of the runs for other options."""
    composer, defaults = ConfigComposer("train"), compose_settings()
    untested = [
        list_other_options(composer, [slot], defaults) for slot in get_slot_names() if slot != "model"
    ]
    runs = {"remaining": []}
    for model in MODELS:
        widths = make_width_overrides(model)
        runs[model] = [add_untested_options([f"model={model}", *widths], untested if widths else [])]
    for model in FALLBACK_MODELS:
        host = [f"model={model}", *make_width_overrides(model)]
        while (overrides := add_untested_options(host, untested)) != host:
            runs["remaining"].append(overrides)
    assert not any(untested), f"No model builds these options: {list(filter(None, untested))}"
    return runs


def train_and_score(overrides, epoch_count):
    """Return the validation mAP50 after training by the product's step, schedule and batches."""
    settings = compose_run([*overrides, f"epochs={epoch_count}"])
    dataset = load_dataset(settings.data)
    views = load_views(dataset, "train", settings.image_size)
    variant = build_variant(settings, dataset.class_names, views)
    module = build_module(settings, variant, views, Placement("cpu"))
    for _ in range(settings.epoch_count):
        module.on_train_epoch_start()
        for index, batch in enumerate(module.batches):
            module.training_step(batch, index)
        module.close_epoch()
    scoring = dataset, settings.image_size, settings.evaluation, settings.batch_size, settings.precision
    map50 = validate_detector(module.step.averaged_detector, *scoring)["map50"]
    print(f"mAP50 {map50:.3f} with epochs={epoch_count} {' '.join(overrides)}")
    return map50


@pytest.mark.parametrize("name", [*MODELS, "remaining"])
def test_options_learn_demo_data(planned_runs, name):
    failures = [
        " ".join(overrides)
        for overrides in planned_runs[name]
        if not any(train_and_score(overrides, count) >= MIN_MAP50 for count in EPOCH_COUNTS)
    ]
    assert not failures, f"mAP50 is below {MIN_MAP50} with {failures}, under {' '.join(SETTINGS)}"


def test_run_that_cannot_learn_scores_far_below_threshold():
    overrides = [*make_width_overrides("yolov8n"), "recipe.lr=1e-9"]
    assert train_and_score(overrides, EPOCH_COUNTS[0]) < MIN_MAP50 / 10
