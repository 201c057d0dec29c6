"""A report never overwrites what a user made, nor a result that cannot be rebuilt."""

import json
import os
import shutil

import pytest

from rsablate.reporting.build import write_report
from rsablate.reporting.figures import rendering
from rsablate.reporting.writers import documents

FIGURE = "figures/plot.png"


@pytest.fixture
def study(study_factory):
    return study_factory.create_study({"attention": ["none", "se"]}, seed_count=2)


@pytest.fixture
def build_report(study_factory, study, monkeypatch):
    """A function that writes the report, with stubs for the figures and the Word file, which are slow."""

    def render_figures(directory, analysis):
        directory.write_file(FIGURE, lambda path: path.write_text(f"{len(analysis.runs)} runs"))
        return {FIGURE: "The stub's caption."}, []

    monkeypatch.setattr(rendering, "render_figures", render_figures)
    monkeypatch.setattr(documents, "write_word", lambda path, document: path.write_text(document.title))
    return lambda **options: write_report(study_factory.store, study, study_factory.reports_dir, **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_seed(study_factory, study):
    study.rows[1].runs[7] = study_factory.create_run(study.rows[1].values, 7)


@pytest.mark.parametrize("name", ["table.tex", "report.html", FIGURE])
def test_edited_file_is_kept_and_named(build_report, study_factory, study, name, capsys):
    path = build_report().directory / name
    generated = path.read_bytes()
    first_edit = generated[::-1]  # of the same size
    path.write_bytes(first_edit)
    build_report()
    assert path.read_bytes() == generated

    path.write_bytes(b"second edit")
    add_seed(study_factory, study)
    build_report().print_status()
    output = capsys.readouterr().out
    for infix, expected in ((".edited", first_edit), (".edited-2", b"second edit")):
        kept_path = path.with_stem(path.stem + infix)
        assert kept_path.read_bytes() == expected
        assert str(kept_path) in output


@pytest.mark.parametrize("is_edited", [False, True])
def test_manifest_without_digests_tells_edits_by_size_and_time(build_report, study_factory, study, is_edited):
    directory = build_report().directory
    manifest_file, path = directory / "manifest.json", directory / "table.tex"
    manifest = json.loads(manifest_file.read_bytes())
    format_1_keys = ("format", "command", "sweep", "axes", "metric", "runs", "rows", "files")
    manifest_file.write_text(json.dumps({key: manifest[key] for key in format_1_keys}))
    if is_edited:
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, (0, manifest_file.stat().st_mtime + 60))
    add_seed(study_factory, study)
    build_report()
    assert [path.name for path in directory.rglob("*.edited.*")] == ["table.edited.tex"] * is_edited


def test_figures_false_keeps_figures_and_says_when_they_are_outdated(build_report, study_factory, study):
    directory = build_report().directory
    add_seed(study_factory, study)
    [note] = build_report(figures=False).notes
    assert "4 runs" in note and "5" in note
    assert (directory / FIGURE).read_text() == "4 runs"
    page = (directory / "report.html").read_text("utf-8")
    assert "data:image/png" in page and "s caption." in page and "4 runs" in page
    assert build_report().notes == []
    assert (directory / FIGURE).read_text() == "5 runs"


def test_figure_that_cannot_be_redrawn_is_kept_until_it_is_outdated(
    build_report, study_factory, study, monkeypatch
):
    path = build_report().directory / FIGURE
    monkeypatch.setattr(rendering, "render_figures", lambda *_: ({}, ["Left out the stub"]))
    study_factory.get_run_files(study, 0).curve_file.write_text("damaged")
    assert "Left out the stub" in build_report().notes
    assert path.is_file()
    add_seed(study_factory, study)
    build_report()
    assert not path.exists()


@pytest.mark.parametrize("is_retrained", [False, True])
def test_report_of_deleted_runs_is_left_unchanged(build_report, study_factory, study, is_retrained):
    directory = build_report().directory
    expected_files = read_files(directory)
    shutil.rmtree(study_factory.get_run_files(study, 1).path)
    if is_retrained:
        study_factory.create_run(study.rows[1].values, 0, map50=0.1)
    for _ in range(2):
        report = build_report(figures=False)
        assert report.directory.name == f"{study.name}-2"
        assert str(directory) in report.notes[0]
    assert read_files(directory) == expected_files


def test_manifest_selects_no_path_outside_the_report(build_report, study_factory, study, tmp_path):
    manifest_file = build_report().directory / "manifest.json"
    (outside := tmp_path / "private.png").write_text("4 runs")
    manifest = json.loads(manifest_file.read_text("utf-8").replace(FIGURE, "../../private.png"))
    manifest_file.write_text(json.dumps(manifest | {"checksum": None}))
    add_seed(study_factory, study)
    assert "private" not in (build_report(figures=False).directory / "report.html").read_text("utf-8")
    build_report()
    assert outside.is_file()
