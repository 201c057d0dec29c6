import json

import pytest
from PIL import Image

from rsablate.runs.study import Row, Study
from rsablate.tracking.summary import publish_summary

STUDY = Study(
    name="attention-1a2b",
    command="",
    axes=["attention", "recipe.lr"],
    rows=[Row(values={"attention": name}, runs={0: f"run-{name}"}) for name in ("none", "se")],
)


@pytest.fixture
def report(tmp_path):
    run_directory = tmp_path / "report"
    run_directory.mkdir()
    (run_directory / "table.csv").write_text(
        "attention,map50,verdict\nNone,0.5,\n注意,,better\n", encoding="utf-8-sig"
    )
    for shade, name in enumerate(["figures/pr_curves.png", "pictures/heat_maps.png"]):
        (run_directory / name).parent.mkdir()
        Image.new("L", (8, 8), shade).save(run_directory / name)
    return run_directory


@pytest.mark.parametrize(("images", "shown"), [(True, ["heat_maps", "pr_curves"]), (False, ["pr_curves"])])
def test_summary_run_holds_table_and_figures_allowed(
    tmp_path, report, logger_settings, offline_runs, server, images, shown
):
    publish_summary(logger_settings(offline=True, images=images), STUDY, report, tmp_path / "runs")
    (run,) = offline_runs(tmp_path / "runs")
    assert (run.job_type, run.group, run.exit_code) == ("summary", STUDY.name, 0)
    (logged,) = run.history
    assert json.loads((run.files / logged["table.path"]).read_bytes()) == {
        "columns": ["attention", "map50", "verdict"],
        "data": [["None", 0.5, None], ["注意", None, "better"]],
    }
    assert sorted(path.name.rsplit("_", 2)[0] for path in run.files.rglob("*.png")) == shown
    assert server.requests == []


def test_summary_run_has_no_absolute_path_and_keeps_short_ones_in_runs_dir(
    tmp_path, report, logger_settings, offline_runs, monkeypatch
):
    monkeypatch.delenv("WANDB_DATA_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user_data"))
    (report / "table.csv").write_text("weights,cause\n/home/private/a.pt,cannot read /home/private/b.pt\n")
    rows = [Row(values={"weights": "/home/private/a.pt"}, runs={})]
    study = Study(name="s" * 69, command="", axes=["weights"], rows=rows)
    publish_summary(logger_settings(offline=True), study, report, tmp_path / "runs")
    (run,) = offline_runs(tmp_path / "runs")
    table = (run.files / run.history[0]["table.path"]).read_text()
    assert "b.pt" in table and "private" not in table
    assert not list(run.files.rglob("*.png"))  # their legends show the path
    assert not (tmp_path / "user_data").exists()
    assert len(run.files.relative_to(tmp_path / "runs").as_posix()) < 80


def test_online_one_dashboard_is_saved_however_often_study_is_published(
    tmp_path, report, logger_settings, server, logged_in
):
    for _ in range(2):
        publish_summary(logger_settings(timeout=5), STUDY, report, tmp_path / "runs")
    (view,) = [body["variables"] for name, body in server.requests if name == "UpsertView2"]
    assert (view["entityName"], view["projectName"], view["displayName"]) == ("lab", "rsablate", STUDY.name)
    layout = json.loads(view["spec"])["section"]
    assert [section["name"] for section in layout["panelBankConfig"]["sections"]][:2] == ["Report", "Scores"]
    (runs,) = layout["runSets"]
    assert [key["name"] for key in runs["grouping"]] == ["attention.value", "settings.value.recipe.lr"]
    assert '["run-none", "run-se"]' in json.dumps(runs["filters"])
    assert "figures/pr_curves" in view["spec"]
    # This server lacks the artifacts that a table needs, which must not cost the figures.
    assert any("figures/pr_curves" in str(body) for name, body in server.requests if "file_stream" in name)
