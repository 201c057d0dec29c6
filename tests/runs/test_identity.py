"""A run id changes with everything that can change the weights, and with nothing else."""

import math
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.resources import files

import pytest
import yaml

import rsablate.models.attention
from rsablate.data.dataset import load_dataset
from rsablate.losses.criterion import AnchorCriterion, AnchorFreeCriterion
from rsablate.models.attention import SqueezeExcite
from rsablate.models.slots import SLOTS
from rsablate.models.upsamplers import Nearest
from rsablate.runs import identity as identity_module
from rsablate.runs import omitted_keys
from rsablate.runs.code_identity import identify_code
from rsablate.runs.identity import identify_run, list_setting_inputs
from rsablate.runs.user_code import clear_source_cache
from rsablate.targets import find_targets

GATE = '''
from rsablate.models.attention import SqueezeExcite
from rsablate.models.blocks import Conv

class Gate(SqueezeExcite):
    """A gate."""
    helper = Conv
    def forward(self, x):
        return x * 2
'''
# A change here makes every user's stored runs train again.
PINNED_IDS = {
    "seed=0": "9e670abc3647ca6c@efe906a6",
    "model=yolov5n recipe=reference box_loss=wiou": "8e6b1869a4ffd21e@321e213f",
    "attention=se attention_stages=[3,4,5] upsampler=csc evaluation.confidence=0.5": (
        "92600dd942aba58c@92acbced"
    ),
}


@pytest.fixture
def edit_run_id(make_settings):
    """Return a function that gives the run id after replacing dotted keys, without composing again."""
    settings = make_settings("box_loss=wiou")

    def edit_run_id(overrides):
        values = settings.model_dump()
        for dotted_key, value in overrides.items():
            *parents, key = dotted_key.split(".")
            node = values
            for parent in parents:
                node = node[parent]
            node[key] = value
        return identify_run(type(settings).model_validate(values), "data").run_id

    return edit_run_id


def test_ids_are_pinned(make_identity):
    assert {arguments: make_identity(*arguments.split()).id for arguments in PINNED_IDS} == PINNED_IDS


def test_every_effective_key_changes_the_run_id(edit_run_id, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    attention = {"attention._target_": "rsablate.models.attention.SqueezeExcite"}
    changes = [
        {},
        *({key: 3} for key in ("seed", "epochs", "batch_size", "model.loss.box", "model.neck_depth")),
        *({f"recipe.{key}": 0.5} for key in ("lr", "squares_momentum", "warmup_momentum", "warmup_bias_lr")),
        *(
            {f"recipe.{key}": 8}
            for key in ("nominal_batch", "small_box_side", "start_box_cells", "average_ramp")
        ),
        *({f"recipe.augment.{key}": 0.5} for key in ("hue", "mixup", "rare_classes")),
        *({"image_size": 96}, {"precision": "bf16"}, {"recipe.schedule": "cosine"}),
        *({"box_loss.alpha": 2}, {"box_loss.momentum": 0.5}, {"box_loss.version": 2}),
        {"box_loss.version": 2, "box_loss.gamma": 2},
        *({"box_loss.delta": value} for value in (math.inf, -math.inf, math.nan, None)),
        *(attention, attention | {"attention_stages": [4]}),
        *({"weights": tmp_path / name} for name in "ab"),
        {"callbacks.clip": {"_target_": "lightning.pytorch.callbacks.ModelPruning"}},
    ]
    assert len({edit_run_id(change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("context", "change"),
    [
        ({}, {"runs_dir": "x", "device": "auto", "threads": 2, "cuda_graphs": False, "callbacks": {}}),
        ({}, {"evaluation.nms_iou": 0.5, "model.nms_iou": 0.5, "model.family": "v5"}),
        ({}, {"attention_stages": [3, 4], "box_loss.delta": 3, "box_loss.gamma": 2}),
        ({}, {"recipe.nominal_batch": 4, "recipe.warmup_momentum": 0.937}),
        ({"recipe.optimizer": "sgd"}, {"recipe.squares_momentum": 0.5}),
        ({"model.loss": {"assigner": "ratio"}}, {"recipe.small_box_side": 0, "recipe.start_box_cells": 3}),
        ({"recipe.warmup_steps": 0}, {"recipe.warmup_bias_lr": 1, "recipe.warmup_momentum": 0.5}),
        ({"recipe.max_phase_share": 0}, {"recipe.warmup_bias_lr": 1}),
        ({"recipe.final_lr_factor": 1}, {"recipe.schedule": "cosine", "recipe.schedule_unit": "epoch"}),
        ({"recipe.average_decay": 0}, {"recipe.average_ramp": 1}),
        ({"recipe.augment.mosaic": 0}, {"recipe.augment.mixup": 1, "recipe.mosaic_off_epochs": 1}),
        ({"recipe.augment.mosaic": 0}, {"recipe.augment.rare_classes": 1}),
        ({"recipe.max_phase_share": 0}, {"recipe.warmup_steps": 7, "recipe.mosaic_off_epochs": 7}),
        ({"box_loss.version": 1}, {"box_loss.momentum": 0.5, "box_loss.gamma": 1, "box_loss.alpha": 1}),
        ({"box_loss.version": 2}, {"box_loss.alpha": 1, "box_loss.delta": 1}),
    ],
)
def test_key_without_effect_keeps_the_run_id(edit_run_id, context, change):
    assert edit_run_id(context | change) == edit_run_id(context)


def test_new_key_at_its_neutral_value_keeps_the_inputs(make_identity, monkeypatch):
    identity = make_identity()
    row = (("recipe.blur",), omitted_keys.make_equality_condition("recipe.blur", 0))
    monkeypatch.setattr(omitted_keys, "OMITTED_KEYS", [*omitted_keys.OMITTED_KEYS, row])
    neutral, active = (
        list_setting_inputs(
            identity.settings | {"recipe": identity.settings["recipe"] | {"blur": blur}}, 0, "data"
        )
        for blur in (0.0, 0.5)
    )
    assert (neutral, active) == (identity.inputs, identity.inputs | {"recipe.blur": 0.5})


def test_data_and_starting_weights_count_by_content(make_settings, tiny_data, tmp_path):
    def get_run_id(*arguments):
        settings = make_settings(*arguments)
        return identify_run(settings, load_dataset(settings.data).fingerprint).run_id

    (tmp_path / "run").mkdir()
    for path in (tmp_path / "copy.pt", tmp_path / "run" / "weights.pt"):
        path.write_text("equal")
    moved_data = shutil.copytree(tiny_data, tmp_path / "moved")
    expected = get_run_id(f"weights={tmp_path / 'copy.pt'}")
    assert get_run_id(f"weights={tmp_path / 'run'}", f"data.root={moved_data}") == expected
    assert get_run_id(f"weights={tmp_path / 'run'}", "data.split=random") != expected


def test_evaluation_changes_only_the_evaluation_id(make_identity, monkeypatch):
    first, second = make_identity(), make_identity("evaluation.nms_iou=0.5")
    ids = {first.id, second.id}
    monkeypatch.setattr(identity_module, "EVALUATOR_REVISION", 2)
    assert len(ids | {first.id}) == 3
    assert first.run_id == second.run_id


@pytest.mark.parametrize(
    ("owner", "attribute", "changes_id"),
    [
        (identity_module, "TRAINING_REVISION", True),
        (AnchorFreeCriterion, "revision", True),
        (Nearest, "revision", True),
        (AnchorCriterion, "revision", False),
        (SqueezeExcite, "revision", False),
    ],
)
def test_only_a_revision_that_the_run_uses_counts(make_settings, monkeypatch, owner, attribute, changes_id):
    settings = make_settings()
    before = identify_run(settings, "data").run_id
    monkeypatch.setattr(owner, attribute, 99)
    assert (identify_run(settings, "data").run_id != before) == changes_id


def test_shipped_options_are_not_user_code():
    paths = [path for slot in SLOTS for path in (files("rsablate.conf") / slot).iterdir()]
    code = identify_code(find_targets([yaml.safe_load(path.read_bytes()) for path in paths]))
    assert (code.user_code.digest, code.user_code.files) == (None, {})


def test_user_code_counts_by_syntax_tree_and_builtin_revisions(make_identity, write_gate, monkeypatch):
    first = make_identity(*write_gate(GATE))
    assert list(first.code.user_code.files) == ["run_gate.py"]
    reworded = f"# note\n{GATE.replace('A gate.', 'Reworded.')}\nclass Unused: ..."
    assert make_identity(*write_gate(reworded)).id == first.id
    assert make_identity(*write_gate(GATE.replace("x * 2", "x * 3"))).id != first.id
    monkeypatch.setattr(SqueezeExcite, "revision", 2)
    assert make_identity(*write_gate(GATE)).inputs == first.inputs | {"revision.SqueezeExcite": 2}


def test_class_added_to_a_clone_is_user_code(tmp_path, monkeypatch):
    package = rsablate.models.attention
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    find_spec = PathFinder.find_spec
    # The analysis searches the package's directories on disk, so redirect it to the added file too.
    monkeypatch.setattr(
        PathFinder,
        "find_spec",
        lambda name, path=None, target=None: find_spec(
            name, [str(tmp_path)] if name == "added" else path, target
        ),
    )

    def analyze(scale):
        (tmp_path / "added.py").write_text(
            GATE.replace("* 2", "* get_scale()") + f"def get_scale(): return {scale}"
        )
        clear_source_cache()
        return identify_code(["rsablate.models.attention.added.Gate"]).user_code

    try:
        first, second = analyze(2), analyze(3)
    finally:
        sys.modules.pop("rsablate.models.attention.added", None)
        vars(package).pop("added", None)
    assert first.digest != second.digest
    assert list(first.files) == ["rsablate/models/attention/added.py"]


def test_evaluation_id_holds_the_resolved_protocol(make_identity):
    default_id = make_identity().id
    assert make_identity("evaluation.protocol=coco").id == default_id
    assert make_identity("data=aitod").id == make_identity("evaluation.protocol=aitod").id != default_id
    assert (
        make_identity("evaluation.nms=soft", "evaluation.nms_iou=0.1").id
        == make_identity("evaluation.nms=soft").id
    )


def test_pretrained_backbone_counts_by_content(make_identity, tmp_path):
    pytest.importorskip("timm")
    for name, content in {"a (1)": "equal", "b": "equal", "c": "other"}.items():
        (tmp_path / name).write_text(content)
    first, second, third = (
        make_identity("backbone=timm", f"backbone.pretrained={tmp_path / name}").id
        for name in ("a (1)", "b", "c")
    )
    assert first == second != third
