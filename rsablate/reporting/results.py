"""Stored runs as a DataFrame, for notebooks."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from rsablate.reporting.runs import Run, read_runs
from rsablate.runs.store import RunStore
from rsablate.runs.study import format_config_value


def load_results(runs_dir: str | Path = "runs") -> pd.DataFrame:
    """Return one row per finished run in `runs_dir`: options, seed, metrics (fractions), cost and settings.

    A run with several evaluations has one row for each. A damaged run is skipped with a warning.
    """
    runs, errors = read_runs(RunStore(Path(runs_dir).expanduser()))
    for error in errors:
        warnings.warn(f"Left out: {error}", stacklevel=2)
    return pd.DataFrame([_build_record(run) for run in runs])


def _build_record(run: Run) -> dict[str, Any]:
    # Lists become strings, because `groupby` needs hashable values.
    settings = {
        key: format_config_value(value) if isinstance(value, list) else value
        for key, value in (run.conditions | run.flat_settings).items()
        if key not in run.choices
    }
    # The column `precision` is the metric, as in result.json.
    settings["float_precision"] = settings.pop("precision")
    scores = run.metrics | {f"ap50_{name}": metrics.get("ap50") for name, metrics in run.per_class.items()}
    return {
        "id": run.id,
        "evaluation_id": run.evaluation_id,
        **run.choices,
        "seed": run.seed,
        **{name: float("nan") if score is None else float(score) for name, score in scores.items()},
        "params": run.params,
        "gflops": run.gflops,
        "train_seconds": run.train_seconds,
        "pretrained_share": run.pretrained_share,
        **settings,
        "split": run.provenance.split,
        "device": run.provenance.device,
        "folder": str(run.directory),
    }
