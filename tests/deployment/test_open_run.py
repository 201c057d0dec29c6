import json
import sys

import pytest
import torch

from rsablate import Predictor
from rsablate.errors import UserError
from rsablate.runs import load
from rsablate.runs.load import open_run
from rsablate.runs.store import RunDirectory


def get_open_error(path):
    with pytest.raises(UserError) as error:
        open_run(path)
    return str(error.value)


def test_run_opens_from_its_directory_or_weights_file(run):
    opened = open_run(run / "weights.pt")
    weights = torch.load(run / "weights.pt", weights_only=True)
    assert (opened.directory.path, opened.detector.training) == (run, False)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in opened.detector.state_dict().items())


def test_runs_directory_or_report_lists_the_runs(run, tmp_path, monkeypatch):
    assert f"run={run}  mAP50" in get_open_error(run.parent)
    report = tmp_path / "reports" / "study"
    report.mkdir(parents=True)
    manifest = {"runs": [run.name], "rows": [{"label": "+ SE", "runs": {"0": run.name, "1": "failed"}}]}
    (report / "manifest.json").write_text(json.dumps(manifest))
    assert get_open_error(report).splitlines()[1:] == [f"  run={run}  + SE, seed 0"]
    monkeypatch.chdir(tmp_path)
    assert run.name in get_open_error(tmp_path / "typo")


def test_each_kind_of_damage_is_named_in_the_error(run, edit_result):
    edit_result(lambda result: result.update(num_classes=17, class_names=list("abcdefghijklmnopq")))
    assert "weights.pt does not fit" in get_open_error(run)
    (run / "weights.pt").write_bytes(b"truncated")
    assert "weights.pt is damaged" in get_open_error(run)
    (run / "weights.pt").unlink()
    assert "weights.pt is missing" in get_open_error(run)
    (run / "result.json").write_text("{")
    assert "result.json is damaged" in get_open_error(run)
    (run / "result.json").unlink()
    assert "has not finished" in get_open_error(run)
    RunDirectory(run).record_failure("out of memory")
    assert "out of memory" in get_open_error(run)


def test_custom_module_requires_config_dir_and_an_edit_is_reported(run, edit_result, tmp_path, monkeypatch):
    (tmp_path / "custom_gate.py").write_text("from torch import nn\nclass Gate(nn.Identity): ...")
    edit_result(lambda result: result["settings"].update(attention={"_target_": "custom_gate.Gate"}))
    assert "custom_gate" in get_open_error(run) and "--config-dir" in get_open_error(run)
    warnings = []
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(load.log, "warning", lambda text, *_: warnings.append(text))
    assert (
        type(Predictor(run, config_dir=tmp_path).run.detector.get_slot_modules("attention")[0]).__name__
        == "Gate"
    )
    assert "have changed since" in warnings[0]
