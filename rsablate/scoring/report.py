"""The report of the score command: reading the rows to score, and writing their new scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rsablate.errors import UserError
from rsablate.files import compute_digest, write_json
from rsablate.reporting.build import Report, write_html_page, write_tables
from rsablate.reporting.directory import MANIFEST_NAME, ReportDirectory, build_manifest, read_manifest
from rsablate.reporting.document import Document
from rsablate.reporting.runs import locate_finished_run
from rsablate.reporting.variants import DatasetGroup, group_by_dataset, read_variants
from rsablate.runs.store import RunStore
from rsablate.runs.study import Row, Study
from rsablate.scoring.corruptions import Condition
from rsablate.scoring.settings import ScoreSettings
from rsablate.scoring.tables import RescoredStudy, build_score_document

# matplotlib and the dataset code are imported on use, so that invalid arguments are reported quickly.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rsablate.data.dataset import Dataset

_CONDITIONS_FIGURE = "pictures/conditions.png"


@dataclass(frozen=True)
class ScoreSource:
    """The runs to score, as the rows of a study."""

    study: Study
    groups: list[DatasetGroup]  # by training data; each has a finished run


def read_score_source(settings: ScoreSettings, command: str) -> ScoreSource:
    """Return the rows of `settings.report`, or one row for `settings.run`. `command` labels the new report.

    Raises:
        UserError: No run is finished, or `data.root` is ambiguous between several training datasets.
    """
    if settings.report:
        store, study = RunStore(settings.runs_dir), _read_report_study(settings.report, command)
    else:
        store, result_id, seed = locate_finished_run(settings.run or Path())
        rows = [Row(values={}, runs={seed: result_id})]
        study = Study(name=store.get_run_directory(result_id).path.name, command=command, axes=[], rows=rows)
    variants = read_variants(store, study, {})
    groups = [group for group in group_by_dataset(study, variants) if group.runs]
    if not groups:
        causes = (run.cause for variant in variants for run in variant.missing if run.status == "damaged")
        hint = next(causes, "Set runs_dir to the directory of its runs.")
        raise UserError(f"{store.root} contains no finished run of {study.name}. {hint}")
    data_roots = {run.data_root for group in groups for run in group.runs}
    if len(groups) > 1 and len(data_roots) > 1 and settings.data["root"] and not settings.other_data:
        raise UserError(
            f"data.root={settings.data['root']} is ambiguous: the runs of {study.name} were trained on "
            "several datasets. Add data=KIND to score all of them on it, or score each with run=DIR."
        )
    return ScoreSource(study, groups)


def write_score_report(rescored: RescoredStudy, reports_dir: Path) -> Report:
    """Write the tables, scores.json and a figure of any simulated conditions to a directory in `reports_dir`.

    The directory name contains a digest of the content, so a report never replaces a different one.
    """
    analysis, document, record = (
        rescored.analysis,
        build_score_document(rescored),
        build_score_record(rescored),
    )
    content_digest = compute_digest([record, [asdict(table) for table in document.tables]])
    name = (
        f"{'robustness' if rescored.conditions else 'score'}-{analysis.study.name[:60]}-{content_digest[:8]}"
    )
    directory = ReportDirectory(reports_dir / name, retry_hint="repeat the command")
    with directory.acquire_lock():
        write_tables(directory, analysis, document)
        directory.write_file("scores.json", partial(write_json, content=record))
        if rescored.conditions:
            _write_conditions_figure(directory, rescored, document)
        directory.write_manifest(build_manifest(analysis))
    return Report(directory.path, document, [], directory.errors)


def build_score_record(rescored: RescoredStudy) -> dict[str, Any]:
    """Return the content of scores.json: the datasets, the conditions and each run's unrounded scores."""
    groups = rescored.analysis.groups
    return {
        "datasets": [
            {
                "name": group.name,
                "root": str(target.dataset.root),
                "fingerprint": target.fingerprint,
                "is_training_dataset": target.is_training_dataset,
                "split": target.split,
                "classes": target.classes.sources,
                "held_out": target.held_out,
                "trained_on": target.trained_on_images,
                "notes": target.notes,
            }
            for group, target in zip(groups, rescored.targets, strict=True)
        ],
        "simulated": [asdict(condition) for condition in rescored.conditions],
        "runs": [
            {"label": variant.label, "dataset": group.name}
            | run.model_dump(include={"id", "seed", "metrics", "per_class", "protocol"})
            for group in groups
            for variant in group.variants
            for run in variant.runs
        ],
    }


def _read_report_study(path: Path, command: str) -> Study:
    """Reconstruct a study from the manifest of the report directory `path`, or of a file's directory."""
    directory = path.parent if path.is_file() else path
    manifest = read_manifest(directory)
    if manifest is None:
        parent = directory if _list_reports(directory) else directory.parent
        names = _list_reports(parent)
        hint = f" The reports in {parent} are {', '.join(names)}." if names else ""
        raise UserError(f"report={path} is not a report directory: it has no readable {MANIFEST_NAME}.{hint}")
    return Study(
        name=directory.name,
        sweep=manifest.sweep,
        command=command,
        axes=manifest.axes,
        rows=manifest.get_study_rows(),
        baseline=next((index for index, row in enumerate(manifest.rows) if row.get("baseline")), 0),
    )


def _list_reports(directory: Path) -> list[str]:
    return sorted(path.parent.name for path in directory.glob(f"*/{MANIFEST_NAME}"))


def _write_conditions_figure(directory: ReportDirectory, rescored: RescoredStudy, document: Document) -> None:
    from matplotlib import style

    from rsablate.reporting.figures.style import IMAGERY_DPI, get_rc_settings

    image_size = rescored.analysis.runs[0].protocol["image_size"]
    with style.context(["default", get_rc_settings()]):
        figure = _draw_conditions(rescored.targets[0].dataset, rescored.conditions, image_size)
        if directory.write_file(_CONDITIONS_FIGURE, partial(figure.savefig, format="png", dpi=IMAGERY_DPI)):
            caption = (
                f"A scored image under each simulated condition, as a detector sees it at {image_size} px."
            )
            write_html_page(directory, document, {_CONDITIONS_FIGURE: caption})


def _draw_conditions(dataset: "Dataset", conditions: Sequence[Condition], image_size: int) -> "Figure":
    """Draw one scored view with one row per corruption: the clean view, then each strength."""
    from matplotlib.figure import Figure

    from rsablate.data.views import load_views
    from rsablate.evaluation.samples import select_sample_images
    from rsablate.reporting.figures.style import PAGE_WIDTH
    from rsablate.scoring.corruptions import corrupt_view

    views = load_views(dataset, dataset.scored_split, image_size)
    # Of the first sample image's views, the one with the most boxes.
    candidates = np.flatnonzero(views.image_index == select_sample_images(dataset)[0])
    view_index = int(candidates[np.diff(views.box_starts)[candidates].argmax()])
    width, height = views.sizes[view_index]
    rows = [[None, *members] for _, members in groupby(conditions, lambda condition: condition.corruption)]
    column_count = max(map(len, rows))
    panel_height = min(PAGE_WIDTH / column_count * height / width, PAGE_WIDTH / 2)
    figure = Figure((PAGE_WIDTH, (panel_height + 0.2) * len(rows)), layout="constrained")
    for row_index, row in enumerate(rows):
        for column_index, condition in enumerate(row):
            pixels = (
                corrupt_view(dataset, views, condition, view_index) if condition else views.pixels[view_index]
            )
            axes = figure.add_subplot(len(rows), column_count, row_index * column_count + column_index + 1)
            axes.imshow(pixels[:height, :width])
            axes.set_title(condition.label if condition else "Clean", pad=3)
            axes.set_axis_off()
    return figure
