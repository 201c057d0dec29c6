import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

FIXTURE_DIRECTORY = Path(__file__).with_name("fixture")
USER_MODULE_NAMES = ["mine", *(path.stem for path in FIXTURE_DIRECTORY.glob("examples/*.py"))]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory: a copy of the fixture, whose runs point to the copy of the data."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "workspace")
    for path in directory.glob("runs/*/result.json"):
        result = json.loads(path.read_bytes())
        result["provenance"]["data_root"] = str(directory / "data")
        path.write_text(json.dumps(result), encoding="utf-8")
    monkeypatch.chdir(directory)
    # Other tests import modules of the same names, so isolate what --config-dir imports.
    shadowing = [
        entry for entry in sys.path for name in USER_MODULE_NAMES if Path(entry, f"{name}.py").exists()
    ]
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in shadowing])
    for name in USER_MODULE_NAMES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield directory
    for name in USER_MODULE_NAMES:
        sys.modules.pop(name, None)


@pytest.fixture
def run_command(capsys):
    """Call a command's `main` and return its stdout. A non-zero exit status raises SystemExit."""

    def run_command(name, *arguments):
        capsys.readouterr()
        try:
            import_module(f"rsablate.{name}").main(list(arguments))
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        return capsys.readouterr().out

    return run_command
