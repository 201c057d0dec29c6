import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pandas as pd
import pytest
from PIL import Image

from rsablate.errors import UserError
from rsablate.reporting.build import write_report
from rsablate.reporting.figures import rendering

TWO_ROWS = {"attention": ["none", "se"]}
TABLE_FILES = {"table.md", "table.csv", "table.tex", "table.docx", "report.html", "manifest.json"}
PLOT_NAMES = [
    "differences",
    "accuracy_against_cost",
    "learning_curves",
    "pr_curves",
    "confusion_baseline",
    "confusion_variant",
]
IMAGERY_NAMES = ["variant_better", "variant_worse", "heat_maps"]


def get_modification_times(directory):
    """Return the modification time of each file, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(directory).as_posix(): path.stat().st_mtime_ns for path in files}


def list_figure_files(directory, names):
    return {f"{directory}/{name}.{extension}" for name in names for extension in ("png", "pdf")}


def test_complete_report_is_written_once(study_factory):
    study = study_factory.create_study(TWO_ROWS, with_figure_files=True)
    report = write_report(study_factory.store, study, study_factory.reports_dir)
    modification_times = get_modification_times(report.directory)
    assert set(modification_times) == TABLE_FILES | list_figure_files(
        "figures", PLOT_NAMES
    ) | list_figure_files("pictures", IMAGERY_NAMES)
    assert not report.notes
    assert Image.open(report.directory / "figures/pr_curves.png").width == 1020
    assert (report.directory / "report.html").read_text("utf-8").count("data:image/png") == 9
    manifest = json.loads((report.directory / "manifest.json").read_bytes())
    assert manifest["command"] == study.command
    assert manifest["runs"] == [run_id for row in study.rows for run_id in row.runs.values()]
    assert [(row["label"], row["baseline"]) for row in manifest["rows"]] == [
        ("No attention", True),
        ("SE", False),
    ]
    assert set(manifest["files"]) == set(modification_times) - {"manifest.json"}

    for figures in (False, True):
        assert write_report(study_factory.store, study, study_factory.reports_dir, figures=figures) == report
        assert get_modification_times(report.directory) == modification_times


def test_failing_figures_do_not_affect_tables_or_other_figures(study_factory):
    study = study_factory.create_study(TWO_ROWS, seed_count=1, with_figure_files=True)
    shutil.rmtree(study_factory.data_root)
    run_files = study_factory.get_run_files(study, 0)
    run_files.diagnostics_file.write_text("{")
    run_files.curve_file.unlink()
    report = write_report(study_factory.store, study, study_factory.reports_dir)
    assert set(get_modification_times(report.directory)) == TABLE_FILES | list_figure_files(
        "figures", PLOT_NAMES[:2]
    )
    curve_note, diagnostics_note, imagery_note = report.notes
    assert curve_note == f"Left out learning curves: {run_files.curve_file} is missing"
    assert f"PR curves, confusion matrices: {run_files.diagnostics_file} is damaged" in diagnostics_note
    assert (
        imagery_note
        == f"Left out detections, heat maps: the dataset's images are no longer in {study_factory.data_root}"
    )
    assert "no longer in" in (report.directory / "report.html").read_text("utf-8")


def test_study_without_finished_runs_has_a_table(study_factory):
    study = study_factory.create_study({"attention": ["none", "se"], "box_loss": ["ciou", "siou"]})
    shutil.rmtree(study_factory.store.root)
    report = write_report(study_factory.store, study, study_factory.reports_dir)
    assert set(get_modification_times(report.directory)) == TABLE_FILES
    assert list(pd.read_csv(report.directory / "table.csv")["status"]) == ["unfinished"] * 4


@pytest.mark.parametrize(
    ("name", "delete"), [("table.md", True), ("table.md", False), ("manifest.json", False)]
)
def test_deleted_or_truncated_file_is_rewritten(study_factory, name, delete):
    study = study_factory.create_study(TWO_ROWS)
    path = write_report(study_factory.store, study, study_factory.reports_dir, figures=False).directory / name
    expected = path.read_bytes()
    if delete:
        path.unlink()
    else:
        path.write_bytes(expected[:20])
    write_report(study_factory.store, study, study_factory.reports_dir, figures=False)
    assert path.read_bytes() == expected


def test_score_change_below_display_precision_updates_csv(study_factory):
    study = study_factory.create_study([{}], [[0.7]])
    write_report(study_factory.store, study, study_factory.reports_dir, figures=False)
    study_factory.edit_result(study, 0, 0, "metrics", map50=0.70001)
    report = write_report(study_factory.store, study, study_factory.reports_dir, figures=False)
    assert pd.read_csv(report.directory / "table.csv")["map50_mean"][0] == 0.70001


def test_figures_are_redrawn_only_when_a_run_file_changes(study_factory, monkeypatch):
    render_figures = Mock(return_value=({}, []))
    monkeypatch.setattr(rendering, "render_figures", render_figures)
    study = study_factory.create_study([{}], [[0.7]])
    for _ in range(2):
        write_report(study_factory.store, study, study_factory.reports_dir)
    assert render_figures.call_count == 1
    study_factory.get_run_files(study, 0).curve_file.write_text("epoch,loss")
    write_report(study_factory.store, study, study_factory.reports_dir)
    assert render_figures.call_count == 2


def test_write_error_skips_one_file_and_is_retried(study_factory):
    study = study_factory.create_study(TWO_ROWS)
    blocked_path = study_factory.reports_dir / study.name / "table.csv"
    blocked_path.mkdir(parents=True)
    report = write_report(study_factory.store, study, study_factory.reports_dir, figures=False)
    assert str(blocked_path) in report.write_errors[0]
    assert set(get_modification_times(report.directory)) == TABLE_FILES - {"table.csv"}
    blocked_path.rmdir()
    assert not write_report(study_factory.store, study, study_factory.reports_dir, figures=False).write_errors
    assert blocked_path.is_file()


def test_unwritable_reports_dir_is_rejected(study_factory):
    study = study_factory.create_study(TWO_ROWS)
    study_factory.reports_dir.write_text("")
    with pytest.raises(UserError, match="reports_dir"):
        write_report(study_factory.store, study, study_factory.reports_dir)


def test_concurrent_processes_write_one_report_without_importing_torch(study_factory):
    study = study_factory.create_study(TWO_ROWS)
    script = (
        "import sys, rsablate; assert 'pandas' not in sys.modules\n"
        "from rsablate.report import main\n"
        "try: main(['figures=false'])\n"
        "finally: assert 'torch' not in sys.modules and 'matplotlib' not in sys.modules"
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", script], cwd=study_factory.reports_dir.parent)
        for _ in range(2)
    ]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert set(get_modification_times(study_factory.reports_dir / study.name)) == TABLE_FILES
