"""Rebuilding reports from a runs directory, and `load_results`."""

import shutil

import pandas as pd
import pytest

import rsablate
from rsablate.report import main
from rsablate.reporting.rebuild import infer_studies
from rsablate.reporting.runs import read_runs

THREE_ROWS = {"attention": ["none", "se", "ca"]}


@pytest.fixture
def run_report(study_factory, capsys, monkeypatch):
    """A function that runs the report command and returns `(failed, stderr if failed else stdout)`."""
    monkeypatch.chdir(study_factory.reports_dir.parent)

    def run_command(*arguments):
        try:
            main([*arguments, "figures=false"])
        except SystemExit:
            return True, capsys.readouterr().err
        return False, capsys.readouterr().out

    return run_command


def list_report_names(study_factory):
    return sorted(path.name for path in study_factory.reports_dir.iterdir())


def infer_stored_studies(study_factory):
    return infer_studies(read_runs(study_factory.store)[0], "")


def test_sweep_selects_one_study_and_default_selects_all(study_factory, run_report):
    study_factory.create_study(THREE_ROWS, name="one-123", sweep="one")
    study_factory.create_study({"box_loss": ["ciou", "siou"]}, name="two-456")
    assert not run_report("sweep=one")[0]
    assert list_report_names(study_factory) == ["one-123"]
    assert not run_report()[0]
    assert list_report_names(study_factory) == ["one-123", "two-456"]
    failed, output = run_report("sweep=on")
    assert failed and "two-456" in output


def test_other_baseline_or_metric_gets_its_own_directory(study_factory, run_report):
    study_factory.create_study(THREE_ROWS, name="one")
    study_factory.create_study({"box_loss": ["ciou", "siou"]}, name="two")
    failed, output = run_report("baseline=se", "metric=map")
    assert not failed and "Skipped two" in output
    assert list_report_names(study_factory) == ["one-vs-row2-map"]
    table = pd.read_csv(study_factory.reports_dir / "one-vs-row2-map/table.csv")
    assert table["verdict"][1] == "baseline"
    assert table["map_difference"][2] == pytest.approx(table["map_mean"][2] - table["map_mean"][1])
    failed, output = run_report("baseline=cbam")
    assert failed and "attention=se" in output


@pytest.mark.parametrize(
    ("argument", "expected_text"),
    [("runs_dir=nowhere", "nowhere"), ("runs_dir=.", "no finished run"), ("metric=speed", "map50")],
)
def test_invalid_argument_is_named_in_error(run_report, argument, expected_text):
    failed, output = run_report(argument)
    assert failed and expected_text in output


def test_orphan_runs_are_reported_and_damaged_files_are_named(study_factory, run_report):
    study = study_factory.create_study(THREE_ROWS)
    study_factory.store.list_study_files()[0].write_text("{")
    damaged = study_factory.get_run_files(study, 1)
    damaged.result_file.write_text("")
    shutil.copytree(study_factory.get_run_files(study, 0).path, study_factory.store.root / "a copy")
    failed, output = run_report()
    assert not failed and damaged.path.name in output and study.name in output
    table = pd.read_csv(study_factory.reports_dir / list_report_names(study_factory)[0] / "table.csv")
    assert dict(zip(table["attention"], table["n"], strict=True)) == {"none": 3, "ca": 3, "se": 2}
    assert table["verdict"][0] == "baseline"


def test_every_differing_setting_becomes_an_axis(study_factory):
    study_factory.create_run({"attention": "se", "attention.reduction": 16, "epochs": 100}, 0)
    study_factory.create_run({"attention": "se", "attention.reduction": 16, "epochs": 100}, 1)
    study_factory.create_run({"attention": "none", "epochs": 20}, 0, provenance={"code": "unmodified"})
    (study,) = infer_stored_studies(study_factory)
    assert study.axes == ["attention", "epochs"]
    assert [len(row.runs) for row in study.rows] == [1, 2]
    study_factory.create_run({"attention": "se", "attention.reduction": 8, "epochs": 100}, 2)
    assert set(infer_stored_studies(study_factory)[0].axes) == {"attention", "epochs", "attention.reduction"}


def test_runs_with_different_code_or_data_are_not_pooled(study_factory):
    study_factory.create_run({}, 0)
    study_factory.create_run({}, 1, provenance={"code": "edited"})
    study_factory.create_run({}, 2, provenance={"data_fingerprint": "relabelled"})
    assert sorted((study.axes, len(study.rows)) for study in infer_stored_studies(study_factory)) == [
        ([], 1),
        (["code"], 2),
    ]


def test_load_results_has_one_row_per_run_and_warns_of_damaged_runs(study_factory):
    study = study_factory.create_study(THREE_ROWS, [[0.5, 0.7], [0.1, 0.2], [0.3, 0.4]])
    study_factory.get_run_files(study, 2).result_file.write_text("[]")
    with pytest.warns(UserWarning, match=study.rows[2].runs[0]):
        results = rsablate.load_results(str(study_factory.store.root))
    assert results.groupby("attention")["map50"].mean().to_dict() == pytest.approx(
        {"none": 0.6, "se": 0.15, "ca": 0.4}
    )
    assert {"seed", "epochs", "params", "precision", "ap50_ship", "map_small"} <= set(
        results.select_dtypes("number")
    )
    assert set(results["float_precision"]) == {"fp32"}
    first = results.set_index("id").loc[study.rows[0].runs[0]]
    assert (first["precision"], first["ap50_ship"]) == pytest.approx((0.52, 0.49))
    assert first["folder"] == str(study_factory.get_run_files(study, 0).path)


def test_inferred_rows_are_sorted_numerically(study_factory):
    for epochs in (100, 20, 3):
        study_factory.create_run({"epochs": epochs}, 0)
    (study,) = infer_stored_studies(study_factory)
    assert [row.values["epochs"] for row in study.rows] == [3, 20, 100]


def test_write_error_fails_the_command(study_factory, run_report):
    study = study_factory.create_study([{}], seed_count=1)
    (study_factory.reports_dir / study.name / "table.csv").mkdir(parents=True)
    failed, _ = run_report()
    assert failed and (study_factory.reports_dir / study.name / "table.md").is_file()
