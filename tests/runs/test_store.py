"""Results, further evaluations of a run, and the copy of its code."""

import json
import math
import shutil
import sys

import pandas as pd
import pytest

import rsablate
from rsablate import report, score
from rsablate.errors import UserError
from rsablate.reporting.directory import read_manifest
from rsablate.runs import load, train
from rsablate.runs.load import open_run
from rsablate.runs.result import RUN_FORMAT, DamagedRunError
from rsablate.runs.store import RunDirectory, parse_result_id

GATE = """
from torch import nn
try:
    import missing_accelerator
except ImportError:
    pass

class Gate(nn.Identity):
    def forward(self, x):
        return x * 2
"""


def test_non_finite_settings_are_stored_as_valid_json(store, make_identity, make_result):
    identity = make_identity("box_loss=wiou", "box_loss.delta=inf", "box_loss.alpha=-inf")
    directory = store.get_run_directory(identity.id)
    directory.write_result(make_result(identity))
    json.loads(directory.result_file.read_bytes(), parse_constant=pytest.fail)
    box_loss = directory.read_result().settings["box_loss"]
    assert (box_loss["delta"], box_loss["alpha"]) == (math.inf, -math.inf)


def test_invalid_result_is_damaged_and_a_later_format_is_rejected(store):
    directory = store.get_run_directory("run")
    directory.path.mkdir(parents=True)
    for content, message in (("[]", "it lacks format"), ('{"format": 2}', "id: Field required")):
        directory.result_file.write_text(content)
        with pytest.raises(DamagedRunError, match=message):
            directory.read_result()
        assert not directory.is_finished()
    directory.result_file.write_text(json.dumps({"format": RUN_FORMAT + 1}))
    with pytest.raises(UserError, match="newer rsablate"):
        directory.is_finished()


def test_evaluations_share_the_claim_and_a_training_failure(store, make_identity, make_result):
    identities = make_identity(), make_identity("evaluation.nms_iou=0.5")
    first, second = (store.get_run_directory(identity.id) for identity in identities)
    with store.claim_run(identities[0].id):
        assert store.is_claimed(identities[1].id)
    first.record_failure("training failed")
    assert second.read_failure_cause() == "training failed"
    first.failure_file.unlink()

    first.write_result(make_result(identities[0]))
    assert (second.is_trained(), second.is_finished()) == (True, False)
    second.record_failure("scoring failed")
    assert first.read_failure_cause() is None
    second.write_result(make_result(identities[1]))
    assert RunDirectory.from_path(second.result_file) == second

    # Repairing a damaged run replaces its weights, which invalidates its further evaluations.
    first.prepare_attempt()
    assert second.is_finished()
    first.result_file.write_text("{")
    first.prepare_attempt()
    assert first.list_evaluations() == [RunDirectory(first.path)]


def test_evaluation_sweep_trains_once_and_commands_use_each_evaluation(
    store, run_train, tmp_path, monkeypatch, capsys
):
    fit_calls, fit_module = [], train.fit_module
    monkeypatch.setattr(train, "fit_module", lambda *arguments: fit_calls.append(fit_module(*arguments)))
    monkeypatch.setattr("rsablate.reporting.figures.rendering.render_figures", lambda *_: ({}, []))
    run_train("-m", "evaluation.max_detections=40,3", "evaluation.min_score=0")
    [run] = store.list_runs()
    first, second = run.list_evaluations()
    assert len(fit_calls) == 1
    assert second.evaluation_path.parent == run.path / "evaluations"
    assert [item.read_result().protocol["max_detections"] for item in (first, second)] == [40, 3]
    # The stored weights give the same best detections as the detector that had just been trained.
    expected, actual = (
        pd.read_parquet(item.predictions_file).groupby("image")["score"].agg(["max", "size"])
        for item in (first, second)
    )
    assert list(actual["max"]) == list(expected["max"])
    assert set(actual["size"]) == {3}

    results = rsablate.load_results(store.root)
    assert list(results["id"]) == [run.path.name] * 2
    assert list(results["folder"]) == [str(run.path), str(second.evaluation_path)]
    assert rsablate.Predictor(second.evaluation_path).run.evaluation.max_detections == 3

    directories = [f"runs_dir={store.root}", f"reports_dir={tmp_path / 'reports'}"]
    report.main([*directories, "figures=false"])
    [report_directory] = (tmp_path / "reports").iterdir()  # neither evaluation is an orphan
    manifest = read_manifest(report_directory)
    assert manifest.runs == [run.path.name]
    assert [row["runs"] for row in manifest.rows] == [{"0": run.path.name}] * 2
    assert parse_result_id(manifest.get_study_rows()[1].runs[0]) == (run.path.name, second.evaluation_id)
    with pytest.raises(UserError, match=second.evaluation_id):
        open_run(report_directory)
    for source, limits in ((f"report={report_directory}", [40, 3]), (f"run={second.evaluation_path}", [3])):
        capsys.readouterr()
        score.main([source, *directories, "json=true", "device=cpu"])
        assert [
            item["protocol"]["max_detections"] for item in json.loads(capsys.readouterr().out)["runs"]
        ] == limits

    shutil.rmtree(store.root / ".studies")
    report.main([*directories, "figures=false"])
    [orphan_report] = (tmp_path / "reports").glob("runs-*")
    assert list(pd.read_csv(orphan_report / "table.csv")["evaluation.max_detections"]) == [3, 40]


def test_copy_of_user_code_executes_only_when_named(store, run_train, write_gate, tmp_path, monkeypatch):
    import_path, warnings = list(sys.path), []
    monkeypatch.setattr(load.log, "warning", lambda text, *_: warnings.append(text))
    run_train(*write_gate(GATE), "epochs=1")
    [run] = store.list_runs()
    assert (run.code_path / "run_gate.py").read_text() == GATE
    report.main([f"runs_dir={store.root}", f"reports_dir={tmp_path / 'reports'}", "figures=false"])
    [table] = tmp_path.glob("reports/*/table.md")
    assert "line 4: the module missing" in table.read_text("utf-8")

    write_gate(GATE.replace("2", "3"))
    with pytest.raises(UserError, match="executes only if you name it") as error:
        open_run(run.path)  # an entry of sys.path is not trusted
    assert str(error.value).endswith(f"--config-dir {run.code_path}")
    assert "run_gate" not in sys.modules
    open_run(run.path, [tmp_path / "modules"])
    assert "have changed since" in warnings.pop()

    sys.path[:] = import_path
    write_gate("")
    [gate] = open_run(run.path, [run.code_path]).detector.get_slot_modules("attention")
    assert (gate(1), warnings) == (2, [])


def test_unchanged_format_1_module_is_not_reported_as_edited(format_1_fixture, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = [path.stem for path in format_1_fixture.glob("examples/*.py")]
    run_id = json.loads((format_1_fixture / "index.json").read_bytes())["run_ids"]["user_modules"]
    sys.path.insert(0, str(format_1_fixture / "examples"))
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    try:
        run = open_run(format_1_fixture / "runs" / run_id, [format_1_fixture / "examples"])
    finally:
        for name in names:
            sys.modules.pop(name, None)
    assert run.result.settings["model"]["_target_"] == "rsablate.models.bases.yolov5"
    assert not caplog.text
