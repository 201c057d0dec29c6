"""Resolve the value of `run=` to a finished run, or to an error that lists the candidates."""

from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from rsablate.config.settings import BatchSize, ImageSize
from rsablate.data.settings import DataSettings, Fraction
from rsablate.errors import UserError
from rsablate.evaluation.settings import EvaluationSettings
from rsablate.files import read_json
from rsablate.models.slots import get_slot_names
from rsablate.runs.records import make_damage_error
from rsablate.runs.result import RunResult
from rsablate.runs.store import RunDirectory, RunStore, format_result_id
from rsablate.yaml_files import load_yaml

DEFAULT_STORE = RunStore(Path("runs"))
MAX_LISTED_RUNS = 10


class _InferenceSettings(BaseModel):
    data: DataSettings
    evaluation: EvaluationSettings
    image_size: ImageSize
    batch_size: BatchSize
    precision: Literal["fp32", "bf16", "fp16"]


class _InferenceInputs(BaseModel):
    """The values of a result that score, predict and export use, under the limits of a command line."""

    settings: _InferenceSettings
    confidence: Fraction | None
    confidence_rule: str
    max_detections: PositiveInt


def find_finished_run(path: Path) -> tuple[RunDirectory, RunResult]:
    """Return the directory and the result at `path`; see `RunDirectory.from_path`."""
    path = path.expanduser()
    directory = RunDirectory.from_path(path)
    if result := directory.read_result():
        _validate_inference_inputs(directory, result)
        return directory, result
    if cause := directory.read_failure_cause():
        consequence = "scores" if directory.is_trained() else "weights"
        raise UserError(f"run={path} failed, so it has no {consequence}: {cause}")
    if directory.config_file.is_file() and directory.log_file.is_file():
        raise UserError(f"run={path} has not finished. Wait for it, or repeat its train command to resume.")
    raise UserError(f"run={path} {_describe_candidates(path, directory.path)}")


def restore_data_settings(
    directory: RunDirectory, result: RunResult, root: Any = None, annotations: Any = None
) -> DataSettings:
    """Return the data settings of a finished run. `root` and `annotations` override the stored paths."""
    settings, stored_root = result.settings.get("data", {}), Path(result.provenance.data_root)
    if annotations is None:
        config_file = directory.verify_file(directory.config_file)  # no other file stores this path
        with suppress(UserError, KeyError, TypeError):
            annotations = Path(load_yaml(config_file)["data"]["annotations"])
            if annotations.is_relative_to(stored_root):
                annotations = annotations.relative_to(stored_root)
    root = None if settings.get("kind") == "demo" else root or stored_root
    return DataSettings.model_validate(settings | {"root": root, "annotations": annotations})


def _validate_inference_inputs(directory: RunDirectory, result: RunResult) -> None:
    try:
        _InferenceInputs.model_validate(result.protocol | result.metrics | {"settings": result.settings})
        if (
            len(set(result.class_names)) != result.num_classes
            or len(result.class_names) != result.num_classes
        ):
            raise ValueError(f"class_names must have num_classes={result.num_classes} distinct names")
        if result.long_sides and result.long_sides.keys() != {"median", "max"}:
            raise ValueError("long_sides must have median and max")
    except ValueError as error:
        raise make_damage_error(directory.result_file, error) from error


def _describe_candidates(path: Path, directory: Path) -> str:
    if runs := RunStore(directory).list_runs():
        return f"holds runs. Give one of them:{_format_best_runs(runs)}"
    if rows := _format_report_runs(directory / "manifest.json"):
        return f"is a report. Give one of its runs, which are directories under runs_dir:{rows}"
    problem = "is not a run directory: it has no result.json" if path.exists() else "does not exist"
    if runs := DEFAULT_STORE.list_runs():
        return f"{problem}. These are in {DEFAULT_STORE.root}:{_format_best_runs(runs)}"
    return f"{problem}. A run is a directory such as runs/0123456789abcdef, which the train command creates."


def _format_best_runs(directories: list[RunDirectory]) -> str:
    runs = []
    for directory in chain.from_iterable(run.list_evaluations() for run in directories):
        with suppress(UserError, OSError):
            if result := directory.read_result():
                runs.append((result.metrics["map50"] or 0, directory, result))
    runs.sort(key=lambda run: -run[0])
    groups = ["data", *get_slot_names()]
    lines = [
        f"\n  run={directory.evaluation_path}  mAP50 {map50:.3f}  "
        + "".join(
            f"{group}={result.choices[group]} "
            for group in groups
            if result.choices.get(group) not in (None, "model_default")
        )
        + f"seed={result.seed}"
        for map50, directory, result in runs[:MAX_LISTED_RUNS]
    ]
    if len(runs) > MAX_LISTED_RUNS:
        lines.append(
            f"\n  and {len(runs) - MAX_LISTED_RUNS} more. A report directory as run= lists its runs."
        )
    return "".join(lines)


def _format_report_runs(manifest_file: Path) -> str:
    # The manifest has no path to the runs. By default they are beside reports_dir or in the current one.
    roots = (manifest_file.parent.parent.parent / DEFAULT_STORE.root, DEFAULT_STORE.root)

    def locate_run(run_id: str, evaluation_id: str | None) -> Path:
        root = next((root for root in roots if (root / run_id).is_dir()), Path("RUNS_DIR"))
        return RunStore(root).get_run_directory(format_result_id(run_id, evaluation_id)).evaluation_path

    try:
        manifest = read_json(manifest_file)
        return "".join(
            f"\n  run={locate_run(run_id, row.get('evaluation_id'))}  {row['label']}, seed {seed}"
            for row in manifest["rows"]
            for seed, run_id in row["runs"].items()
            if run_id in manifest["runs"]
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return ""
