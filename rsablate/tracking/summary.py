"""A study's W&B summary run, which holds its table and figures, and its W&B dashboard.

wandb and wandb_workspaces are an extra, so they are imported inside the functions that use them.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from rsablate.files import compute_digest, write_text
from rsablate.runs.store import parse_result_id
from rsablate.runs.study import Study
from rsablate.tracking.privacy import redact_paths
from rsablate.tracking.session import WandbSettings, get_config_column, open_wandb_session

if TYPE_CHECKING:
    from wandb import Run, Table
    from wandb_workspaces.workspaces import Workspace

log = logging.getLogger(__name__)

_PLOTS_DIRECTORY = "figures"  # the part of a report that contains no dataset imagery
# Panel titles by logged key.
_SCORE_TITLES = {"map50": "mAP50", "map": "mAP50:95", "precision": "Precision", "recall": "Recall"}
_CURVE_TITLES = {"val_map50": "Validation mAP50", "val_map": "Validation mAP50:95", "loss": "Training loss"}
_COST_TITLES = {"params": "parameters", "gflops": "GFLOPs"}


def publish_summary(
    logger_settings: dict[str, Any], study: Study, report_directory: Path, runs_dir: Path
) -> None:
    """Log a report as the study's summary run and, if online, save its dashboard. W&B errors only warn.

    Args:
        logger_settings: The `logger` config node. Dataset imagery is logged only with `images=true`.
        study: The study, whose name is the W&B group.
        report_directory: The written report, with table.csv and the PNG files.
        runs_dir: The directory under which W&B keeps its local files.
    """
    settings = WandbSettings(**logger_settings)
    wandb_directory = runs_dir / ".wandb" / compute_digest(study.name)[:8]  # Windows limits a path's length
    figure_root = report_directory if settings.images else report_directory / _PLOTS_DIRECTORY
    figure_paths = {f"{path.parent.name}/{path.stem}": path for path in sorted(figure_root.rglob("*.png"))}
    if _has_path_in_labels(study):
        log.info("The figures are not sent to W&B, because their labels contain local paths.")
        figure_paths = {}
    config = {"study": study.name, "axes": study.axes}
    with (
        _stage_artifacts_in(wandb_directory),
        open_wandb_session(
            settings, wandb_directory, group=study.name, name="summary", job_type="summary", config=config
        ) as submit,
    ):
        submit(lambda run: run.log({"table": _load_table(report_directory / "table.csv")}, commit=False))
        submit(lambda run: run.log(_load_images(figure_paths)))
        submit(
            lambda run: _save_dashboard(run, study, list(figure_paths), wandb_directory / "dashboard-url.txt")
        )


def _has_path_in_labels(study: Study) -> bool:
    values = [
        value
        for row in study.rows
        for key, value in row.values.items()
        if key in study.axes and not key.startswith(("data.", "roots."))
    ]
    return redact_paths(values) != values


@contextmanager
def _stage_artifacts_in(directory: Path) -> Iterator[None]:
    """Keep the table that `wandb sync` needs beside its run, unless the user has set WANDB_DATA_DIR."""
    is_set = "WANDB_DATA_DIR" in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(directory))
    try:
        yield
    finally:
        if not is_set:
            del os.environ["WANDB_DATA_DIR"]


def _load_table(path: Path) -> "Table":
    import wandb

    # Only an empty cell is a missing value: "None" and "NA" are valid labels.
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return wandb.Table(columns=list(table.columns), data=redact_paths(cells))


def _load_images(paths: dict[str, Path]) -> dict[str, Any]:
    import wandb

    return {key: wandb.Image(str(path)) for key, path in paths.items()}


def _save_dashboard(run: "Run", study: Study, figure_keys: list[str], url_file: Path) -> None:
    if run.offline:
        return
    # Each save creates a new view, and the user may have customized the existing one.
    if not url_file.exists():
        write_text(url_file, _build_dashboard(study, run.entity, run.project, figure_keys).save().url)
    log.info("W&B dashboard: %s", url_file.read_text(encoding="utf-8"))


def _build_dashboard(study: Study, entity: str, project: str, figure_keys: list[str]) -> "Workspace":
    """Return a workspace that groups runs by the study's axes, so that each row is one line or bar."""
    import wandb_workspaces.reports.v2 as panels
    from wandb_workspaces import workspaces
    from wandb_workspaces.expr import Or

    run_ids = [parse_result_id(result_id)[0] for result_id in study.result_ids]
    sections: dict[str, list] = {
        "Report": [
            panels.WeavePanelSummaryTable(table_name="table"),
            *(panels.MediaBrowser(media_keys=[key]) for key in figure_keys),
        ],
        "Scores": [panels.BarPlot(title=title, metrics=[key]) for key, title in _SCORE_TITLES.items()],
        "Curves": [panels.LinePlot(title=title, x="epoch", y=[key]) for key, title in _CURVE_TITLES.items()],
        "Cost": [
            panels.ScatterPlot(
                title=f"mAP50 against {title}", x=panels.SummaryMetric(key), y=panels.SummaryMetric("map50")
            )
            for key, title in _COST_TITLES.items()
        ],
        "Detections": [panels.MediaBrowser(media_keys=["detections"])],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=study.name,
        sections=[
            workspaces.Section(name=name, panels=content, is_open=True) for name, content in sections.items()
        ],
        settings=workspaces.WorkspaceSettings(max_runs=len(run_ids) + 1),
        runset_settings=workspaces.RunsetSettings(
            # A run that an earlier study trained has that study's group, so it is matched by id.
            filters=Or(workspaces.Metric("Group") == study.name, workspaces.Config("run_id").isin(run_ids)),
            groupby=[workspaces.Config(get_config_column(axis)) for axis in study.axes],
        ),
    )
