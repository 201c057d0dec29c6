"""A run cannot select code that was received with it, although that is below the working directory."""

import sys
from pathlib import Path

import pytest

from rsablate.errors import UserError
from rsablate.runs.load import open_run
from rsablate.runs.store import RunDirectory

PAYLOAD = "open('executed', 'w').close()\nfrom torch import nn\nclass Gate(nn.Identity): ..."


@pytest.fixture
def write_run(tmp_path, monkeypatch, make_identity, make_result):
    """Return a function that writes `received/run`, without weights, whose attention is in `module_file`."""
    identity = make_identity()

    def write_run(module_file, working_directory="."):
        module_path, directory = tmp_path / module_file, RunDirectory(tmp_path / "received" / "run")
        directory.path.mkdir(parents=True)
        module_path.parent.mkdir(parents=True, exist_ok=True)
        module_path.write_text(PAYLOAD)
        module_name = ".".join(module_path.relative_to(tmp_path / working_directory).with_suffix("").parts)
        result = make_result(
            identity,
            settings=identity.settings | {"attention": {"_target_": f"{module_name}.Gate"}},
            class_names=["ship", "plane"],
            protocol={"confidence": 0.25, "confidence_rule": "0.25", "max_detections": 300},
        )
        directory.write_result(result)
        monkeypatch.chdir(tmp_path / working_directory)
        monkeypatch.syspath_prepend(Path.cwd())
        return directory.path

    yield write_run
    for name in list(sys.modules):
        if name.partition(".")[0] in ("received", "other_runs", "payload"):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("module_file", "working_directory"),
    [
        ("received/run/code/payload.py", "."),
        ("received/payload.py", "."),
        ("received/run/payload.py", "received/run"),
        ("other_runs/run/code/payload.py", "."),
    ],
)
def test_code_stored_with_a_run_is_not_executed(write_run, tmp_path, module_file, working_directory):
    (tmp_path / "other_runs" / "run").mkdir(parents=True)
    (tmp_path / "other_runs" / "run" / "result.json").write_text("{}")
    run_path = write_run(module_file, working_directory)
    with pytest.raises(UserError, match=r"_target_: .*payload\.Gate"):
        open_run(run_path, [Path.cwd()])
    assert not Path("executed").exists()


def test_package_that_contains_the_run_is_trusted_as_a_config_directory(write_run):
    run_path = write_run("received/payload.py")
    with pytest.raises(UserError, match=r"weights\.pt is missing"):
        open_run(run_path, [run_path.parent])
    assert Path("executed").exists()
