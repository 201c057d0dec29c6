"""The plan of a request: its jobs with their run ids, and the study record that they form."""

import hashlib
import math
import re
from dataclasses import dataclass, field

from rsablate.assembly.backbone_weights import locate_backbone_weights
from rsablate.config.settings import Settings
from rsablate.data.dataset import Dataset
from rsablate.data.settings import DataSettings
from rsablate.data.views import compute_tile_windows
from rsablate.errors import UserError
from rsablate.files import compute_digest
from rsablate.runs.identity import RunIdentity, identify_dataset_run, locate_weights_file
from rsablate.runs.job import Job
from rsablate.runs.study import Row, Study, find_baseline, format_config_value
from rsablate.studies.request import Request, RowRequest, resolve_data_root
from rsablate.training.hardware import find_device, select_precision
from rsablate.training.memory import MemoryEstimate
from rsablate.training.schedule import build_schedule

MAX_NAME_LENGTH = 60
# `epochs=auto` is AUTO_EPOCHS_SCALE / sqrt(view count), which gives the papers' 300 for NWPU's 520 images.
AUTO_EPOCHS_SCALE = 7000
MIN_AUTO_EPOCHS, MAX_AUTO_EPOCHS = 20, 300
# The keys whose effect depends on the number of batches or epochs.
SCHEDULE_KEY = re.compile(r"recipe\.(warmup_\w+|max_phase_share|mosaic_off_epochs|nominal_batch)")


@dataclass(frozen=True)
class Plan:
    study: Study
    rows: list[list[Job]]  # indexed by row, then by seed
    row_names: list[str]
    datasets: dict[DataSettings, Dataset]
    identities: dict[str, RunIdentity]  # by job id
    memory_estimates: dict[str, MemoryEstimate] = field(default_factory=dict)  # a cache, by row name

    @property
    def jobs(self) -> list[Job]:
        """All jobs, seed by seed, so that every row of the table has a result early."""
        return [job for seed in zip(*self.rows, strict=True) for job in seed]

    @property
    def unfinished_rows(self) -> list[tuple[str, Settings]]:
        """The name and settings of each row that has a run to train."""
        return [
            (name, jobs[0].settings)
            for name, jobs in zip(self.row_names, self.rows, strict=True)
            if not all(job.directory.is_finished() for job in jobs)
        ]


def make_plan(request: Request, command: str = "") -> Plan:
    """Load the datasets of `request` and identify its runs. `command` is recorded in the study."""
    runs = [[_resolve_machine_settings(settings) for settings in row.runs] for row in request.rows]
    datasets = request.load_datasets()
    runs = _resolve_epochs(runs, datasets)
    identities = [{run.seed: identify_dataset_run(run, datasets[run.data]) for run in row} for row in runs]
    rows = [
        Row(label=row.label, values=row.values, runs={seed: item.id for seed, item in by_seed.items()})
        for row, by_seed in zip(request.rows, identities, strict=True)
    ]
    names = [_format_row_name(row) for row in request.rows]
    if len(rows) > 1:
        _reject_duplicate_rows([next(iter(row.runs.values())) for row in rows], names)
        _reject_duplicate_rows(
            [
                _hash_effective_inputs(run, by_seed[run.seed], datasets[run.data])
                for (run, *_), by_seed in zip(runs, identities, strict=True)
            ],
            names,
        )
    study = _build_study(request, rows, command)
    jobs = [
        [
            Job(
                row.runs[run.seed],
                f"{name} seed={run.seed}",
                study.name,
                run,
                request.command_line.composer.import_paths,
            )
            for run in seeds
        ]
        for row, name, seeds in zip(rows, names, runs, strict=True)
    ]
    return Plan(study, jobs, names, datasets, {item.id: item for row in identities for item in row.values()})


def _resolve_machine_settings(settings: Settings) -> Settings:
    """Resolve the precision and the relative paths, so that every worker trains the same run."""
    if settings.launcher.gpus is None:
        precision = select_precision(settings.precision, find_device(settings.device))
    elif settings.precision == "auto":  # the workers' hardware is unknown here, and every GPU has fp16
        precision = "fp16" if settings.launcher.gpus else "fp32"
    else:
        precision = settings.precision
    backbone = settings.model_dump()["backbone"]
    if isinstance(backbone.get("pretrained"), str) and (backbone_file := locate_backbone_weights(backbone)):
        backbone["pretrained"] = str(backbone_file.absolute())
    return settings.model_copy(
        update={
            "precision": precision,
            "data": resolve_data_root(settings.data),
            "backbone": backbone,
            "weights": settings.weights and locate_weights_file(settings.weights),
        }
    )


def _resolve_epochs(
    runs: list[list[Settings]], datasets: dict[DataSettings, Dataset]
) -> list[list[Settings]]:
    """Rows with one `data.root` take the first row's epoch count, even if their splits or tiles differ."""
    roots = {datasets[row[0].data].root for row in runs if row[0].epochs == "auto"}
    epoch_counts = {
        dataset.root: compute_auto_epochs(_count_training_views(dataset))
        for dataset in reversed(datasets.values())
        if dataset.root in roots
    }
    return [
        [
            run.model_copy(update={"epochs": epoch_counts[datasets[run.data].root]})
            if run.epochs == "auto"
            else run
            for run in seeds
        ]
        for seeds in runs
    ]


def compute_auto_epochs(view_count: int) -> int:
    """Return the value of `epochs=auto`, a multiple of 10, for `view_count` training images or tiles."""
    epochs = 10 * round(AUTO_EPOCHS_SCALE / view_count**0.5 / 10)
    return min(max(epochs, MIN_AUTO_EPOCHS), MAX_AUTO_EPOCHS)


def _count_training_views(dataset: Dataset) -> int:
    images, settings = dataset.images[dataset.images["split"] == "train"], dataset.settings
    return sum(
        len(compute_tile_windows(width, height, settings.tile_size, settings.tile_overlap))
        for width, height in zip(images["width"], images["height"], strict=True)
    )


def _format_row_name(row: RowRequest) -> str:
    values = " ".join(f"{key}={format_config_value(value)}" for key, value in row.values.items())
    choices = row.runs[0].choices
    detector = choices["model" if choices["preset"] == "none" else "preset"]
    return f"{row.label} ({values})" if row.label else values or detector


def _hash_effective_inputs(settings: Settings, identity: RunIdentity, dataset: Dataset) -> str:
    """Hash a run's id inputs, with the values that SCHEDULE_KEY's keys produce on `dataset` for those keys.

    Different values can produce one schedule, as when `recipe.max_phase_share` caps both warm-ups.
    """
    recipe, epoch_count, batch_size = settings.recipe, settings.epoch_count, settings.batch_size
    batch_count = math.ceil(_count_training_views(dataset) / batch_size)
    schedule = build_schedule(recipe, epoch_count, batch_count, batch_size)
    return compute_digest(
        [
            {key: value for key, value in identity.inputs.items() if not SCHEDULE_KEY.fullmatch(key)},
            hashlib.sha256(schedule.rates.tobytes() + schedule.updates.tobytes()).hexdigest(),
            [float(recipe.get_augmentation(epoch, epoch_count).mosaic) for epoch in range(epoch_count)],
            recipe.scale_weight_decay(batch_size),
            identity.evaluation_id,
        ]
    )


def _reject_duplicate_rows(row_ids: list[str], names: list[str]) -> None:
    names_by_id: dict[str, str] = {}
    for run_id, name in zip(row_ids, names, strict=True):
        if run_id in names_by_id:
            raise UserError(
                f"The rows '{names_by_id[run_id]}' and '{name}' are the same experiment: "
                "their differences change neither the model, the loss, the data nor the recipe."
            )
        names_by_id[run_id] = name


def _build_study(request: Request, rows: list[Row], command: str) -> Study:
    study_file = request.study
    baseline = find_baseline(rows, request.common.baseline)
    subject = study_file.name or "-".join(request.axes) or request.common.choices["model"]
    data_names = "-".join(dict.fromkeys(row.runs[0].choices["data"] for row in request.rows))
    prefix = re.sub(r"[^\w-]+", "_", subject if "data" in request.axes else f"{subject}-{data_names}")
    content_digest = compute_digest(
        [[[row.label, list(row.runs.values())] for row in rows], request.axes, baseline, study_file.table]
    )
    return Study(
        name=f"{prefix[:MAX_NAME_LENGTH]}-{content_digest[:8]}",
        sweep=study_file.name,
        title=study_file.title,
        command=command,
        axes=request.axes,
        rows=rows,
        baseline=baseline,
        table=study_file.table,
        published=study_file.published,
    )
