"""Opening a stored run: the format-1 migration, and which targets its settings may instantiate."""

import json
import sys
from pathlib import Path

import pytest
import torch

from rsablate.config.composition import compose_config
from rsablate.errors import UserError
from rsablate.runs.load import open_run

CUSTOM_MODULE = """
from pathlib import Path
from torch import nn

class Gate(nn.Identity): ...
class Options: ...
def make_gate(channels) -> nn.Module:
    return nn.ReLU()
def create_file(path):
    Path(path).touch()
"""
NARROW_MODEL = "model.widths=[8,8,8,16,16] model.neck_widths=[8,8,16]"
CREATE_MARKER = {
    "_target_": "pathlib.Path.touch",
    "_args_": [{"_target_": "pathlib.Path", "_args_": ["MARKER"]}],
}


@pytest.fixture(scope="module")
def weights(build_detector):
    return build_detector(NARROW_MODEL, seed=7).state_dict()


@pytest.fixture(scope="module")
def other_settings():
    config = compose_config("train")
    return {key: config[key] for key in ("data", "evaluation")}


@pytest.fixture
def store_run(compose_settings, other_settings, weights, tmp_path, monkeypatch):
    """Return a function that stores a run with replaced settings in the working directory, `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def store_run(weights=weights, **replaced):
        result = {"id": "run", "choices": {}, "params": 1, "gflops": 1, "class_names": list("abcd")}
        result["metrics"] = dict.fromkeys(["precision", "recall", "map50", "map", "confidence"], 0.5)
        result["protocol"] = {"confidence_rule": "", "max_detections": 100}
        result |= {"format": 1, "seed": 0, "num_classes": 4, "provenance": {"code": ""}}
        result["settings"] = compose_settings(NARROW_MODEL, batch_size=2, precision="fp32", **replaced)
        result["settings"] |= other_settings
        (tmp_path / "result.json").write_text(json.dumps(result))
        torch.save(weights, tmp_path / "weights.pt")
        return tmp_path

    return store_run


@pytest.fixture
def config_directory(tmp_path):
    directory = tmp_path / "modules"
    directory.mkdir()
    (directory / "stored_gate.py").write_text(CUSTOM_MODULE)
    yield directory
    sys.modules.pop("stored_gate", None)


def test_format_1_targets_and_weight_keys_are_migrated(store_run, weights):
    kernel = torch.rand(1, 1, 3)
    path = store_run(
        weights | {"attention.stage5.neighbours.weight": kernel},
        attention={"_target_": "rsablate.models.attention.eca.EfficientChannelAttention", "kernel": 3},
    )
    run = open_run(path)
    assert run.detector.get_slot_modules("attention")[0].neighbours.weight.equal(kernel)
    assert (
        run.result.settings["attention"]["_target_"] == "rsablate.models.attention.EfficientChannelAttention"
    )


@pytest.mark.parametrize(
    ("attention", "expected_type"),
    [
        ({"_target_": "stored_gate.Gate", "options": {"_target_": "stored_gate.Options"}}, "Gate"),
        ({"_target_": "stored_gate.make_gate"}, "ReLU"),
        ({"_target_": "torch.nn.Identity", "inner": [{"_target_": "torch.nn.GELU"}]}, "Identity"),
    ],
)
def test_trusted_target_is_instantiated(store_run, config_directory, attention, expected_type):
    detector = open_run(store_run(attention=attention), [config_directory]).detector
    assert type(detector.get_slot_modules("attention")[0]).__name__ == expected_type


@pytest.mark.parametrize(
    "argument",
    [
        CREATE_MARKER,
        {"_target_": "numpy.save", "_args_": ["MARKER", 0]},
        {"_target_": "torch.save", "_args_": [0, "MARKER"]},
        {"_target_": "torch.nn.functional.torch.save", "_args_": [0, "MARKER"]},
        {"_target_": "torch.nn.init.calculate_gain", "_args_": ["relu"]},
        {"_target_": "torchmetrics.MeanMetric"},
        {"_target_": "rsablate.errors.UserError"},
        {"_target_": "rsablate.models.slots.get_stages_keys"},
        {"_target_": "stored_gate.Path"},
        {"_target_": "stored_gate.create_file", "path": "MARKER"},
    ],
    ids=lambda argument: argument["_target_"],
)
def test_untrusted_nested_target_is_rejected_before_any_call(store_run, config_directory, argument):
    path = store_run(attention={"_target_": "torch.nn.Identity", "arguments": [{"nested": argument}]})
    repository = Path(__file__).resolve().parents[2]
    with pytest.raises(UserError, match=f"`_target_: {argument['_target_']}`, which is not a built-in"):
        open_run(path, [config_directory, repository])
    assert not list(path.glob("MARKER*"))


def test_all_slots_are_checked_before_the_first_is_built(store_run, compose_settings):
    invalid_model = compose_settings()["model"] | {"unknown_argument": 1}
    with pytest.raises(UserError, match=r"stored upsampler\.refine names `_target_: pathlib"):
        open_run(
            store_run(
                model=invalid_model, upsampler={"_target_": "torch.nn.Identity", "refine": CREATE_MARKER}
            )
        )


def test_interpolation_is_rejected(store_run):
    path = store_run(attention={"_target_": "torch.nn.Identity", "value": "${oc.env:PATH}"})
    with pytest.raises(UserError, match="stored attention contains an interpolation"):
        open_run(path)


def test_importable_module_is_trusted_only_in_a_config_or_working_directory(
    store_run, config_directory, monkeypatch
):
    path = store_run(attention={"_target_": "stored_gate.Gate"})
    sys.path.append(str(config_directory))
    with pytest.raises(UserError, match=r"stored_gate\.Gate.*--config-dir"):
        open_run(path, [path / "other"])
    assert "stored_gate" not in sys.modules
    monkeypatch.chdir(config_directory)
    assert type(open_run(path, [path / "other"]).detector.get_slot_modules("attention")[0]).__name__ == "Gate"


def test_installed_package_is_not_trusted_by_default(store_run):
    with pytest.raises(UserError, match="not a built-in"):
        open_run(store_run(attention={"_target_": "torchmetrics.MeanMetric"}))
    with pytest.raises(UserError, match="not a built-in"):
        open_run(store_run(attention={"_target_": "argparse.Namespace"}))
