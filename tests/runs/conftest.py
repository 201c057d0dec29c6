import sys
from pathlib import Path

import pytest

from rsablate import train
from rsablate.config.command_line import parse_command_line
from rsablate.runs.identity import identify_run
from rsablate.runs.result import RunResult
from rsablate.runs.store import RunStore
from rsablate.runs.user_code import clear_source_cache
from rsablate.studies.request import build_request

FORMAT_1_FIXTURE = Path(__file__).parents[1] / "format_1" / "fixture"


@pytest.fixture
def format_1_fixture():
    return FORMAT_1_FIXTURE


@pytest.fixture
def store(tmp_path):
    return RunStore(tmp_path / "runs")


@pytest.fixture
def make_settings(tiny_run):
    def make_settings(*arguments):
        return build_request(parse_command_line("train", [*tiny_run, *arguments])).common

    return make_settings


@pytest.fixture
def make_identity(make_settings):
    def make_identity(*arguments, data_fingerprint="data"):
        return identify_run(make_settings(*arguments), data_fingerprint)

    return make_identity


@pytest.fixture
def make_result():
    """Return a function that builds the result of an identity, with synthetic scores."""

    def make_result(identity, **fields):
        return RunResult.model_validate(
            {
                "id": identity.run_id,
                "evaluation_id": identity.evaluation_id,
                "seed": identity.inputs["seed"],
                "choices": {},
                "metrics": dict.fromkeys(["precision", "recall", "map50", "map"], 0.5),
                "params": 1,
                "gflops": 1,
                "num_classes": 2,
                "settings": identity.settings,
                "id_inputs": identity.inputs,
                "provenance": {},
            }
            | fields
        )

    return make_result


@pytest.fixture
def run_train(tiny_run):
    def run_train(*arguments):
        try:
            train.main([*tiny_run, *arguments])
        except SystemExit as system_exit:
            assert not system_exit.code

    return run_train


@pytest.fixture
def write_gate(tmp_path, monkeypatch):
    """Return a function that writes the user's module `run_gate` and returns arguments that select it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    directory = tmp_path / "modules"
    (directory / "attention").mkdir(parents=True)
    (directory / "attention" / "gate.yaml").write_text("_target_: run_gate.Gate")

    def write_gate(source):
        (directory / "run_gate.py").write_text(source)
        sys.modules.pop("run_gate", None)
        clear_source_cache()
        return ["--config-dir", str(directory), "attention=gate"]

    yield write_gate
    sys.modules.pop("run_gate", None)
