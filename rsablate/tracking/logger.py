"""The Lightning logger of `logger=wandb`: one W&B run with a job's settings, curves, scores and samples.

Lightning's own WandbLogger blocks training while the server is unreachable, and merges the runs of a sweep.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.loggers import Logger
from PIL import Image

from rsablate.data.dataset import Dataset
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.evaluation.samples import select_sample_images
from rsablate.tracking.session import Submit, WandbSettings, open_wandb_session

COST_KEYS = ("params", "gflops", "train_seconds", "images_per_second")
MAX_SAMPLE_SIDE = 1024
# These keys change no result, and may name a user, an account or a host.
PRIVATE_KEYS = ("runs_dir", "reports_dir", "launcher", "logger")


class BackgroundWandbLogger(Logger):
    """Its methods return at once; `submit` queues their W&B calls for another thread."""

    def __init__(self, submit: Submit, settings: WandbSettings) -> None:
        self.submit, self.settings = submit, settings

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the run was started with its config."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log a row of curve.csv at its epoch. Values that a callback logs between rows join the next row."""
        values = {name: value for name, value in metrics.items() if not math.isnan(value)}
        if "loss" in values:
            self.submit(lambda run: run.log(values, step=int(values["epoch"]), commit=True))
        else:
            self.submit(lambda run: run.log(values, commit=False))

    def log_result(self, result: Mapping[str, Any], dataset: Dataset, predictions_file: Path) -> None:
        """Log the content of result.json, and samples of the predictions in `predictions_file`."""
        epochs, metrics = result["settings"]["epochs"], result["metrics"]
        self.submit(lambda run: run.summary.update(_build_summary(result)))
        if result["protocol"]["split"] == "val":
            # The final evaluation is the last point of the validation curve.
            last_point = {"epoch": epochs, "val_map50": metrics["map50"], "val_map": metrics["map"]}
            self.submit(lambda run: run.log(last_point, step=epochs + 1))
        if self.settings.images:
            arguments = predictions_file, dataset, metrics["confidence"]
            self.submit(
                lambda run: run.log({"detections": _build_sample_images(*arguments)}, step=epochs + 1)
            )


@contextmanager
def open_wandb_logger(
    logger_config: dict[str, Any], run_directory: Path, *, group: str, name: str, config: dict[str, Any]
) -> Iterator[BackgroundWandbLogger]:
    """Start or continue the W&B run of `run_directory`. It always finishes, as failed if the block raises."""
    settings = WandbSettings(**logger_config)
    config = {**_arrange_config_columns(config), "run_id": run_directory.name}
    with open_wandb_session(
        settings, run_directory, group=group, name=name, job_type="train", config=config
    ) as submit:
        yield BackgroundWandbLogger(submit, settings)


def _arrange_config_columns(config: dict[str, Any]) -> dict[str, Any]:
    """Put scalar keys and each group's option at the top, and the groups' own keys under `settings`."""
    config = {key: value for key, value in config.items() if key not in PRIVATE_KEYS}
    groups = {key: value for key, value in config.items() if isinstance(value, dict)}
    scalars = {key: value for key, value in config.items() if key not in groups}
    choices = groups.pop("choices", {})
    return {**scalars, **choices, "settings": groups}


def _build_summary(result: Mapping[str, Any]) -> dict[str, float]:
    values = {_normalize_metric_name(name): value for name, value in result["metrics"].items()}
    values |= {key: result[key] for key in COST_KEYS}
    for class_name, scores in result["per_class"].items():
        key = f"ap50/{_normalize_metric_name(class_name)}"
        while key in values:
            key += "_"
        values[key] = scores["ap50"]
    return {key: value for key, value in values.items() if value is not None}


def _normalize_metric_name(name: str) -> str:
    """W&B cannot sort or filter by a metric whose name has spaces or punctuation."""
    return re.sub(r"\W+", "_", name)


def _build_sample_images(predictions_file: Path, dataset: Dataset, confidence: float) -> list[Any]:
    """Return images with true and detected boxes, as layers that W&B can switch on and off."""
    import wandb

    names = dataset.images["image"].iloc[select_sample_images(dataset)]
    filters = [("image", "in", names.tolist()), ("score", ">=", confidence)]
    layers = {
        "predictions": pd.read_parquet(predictions_file, filters=filters),
        "ground_truth": dataset.get_ground_truth(dataset.scored_split),
    }
    samples = []
    for index, name in names.items():
        image = Image.fromarray(dataset.read_image(index))
        boxes = {
            layer: _build_layer(rows[rows["image"] == name], image.size, dataset.class_names)
            for layer, rows in layers.items()
        }
        image.thumbnail((MAX_SAMPLE_SIDE, MAX_SAMPLE_SIDE))
        samples.append(wandb.Image(image, caption=name, boxes=boxes))
    return samples


def _build_layer(rows: pd.DataFrame, size: tuple[int, int], class_names: list[str]) -> dict[str, Any]:
    """Positions are fractions of the image's sides, so they hold at any scale."""
    positions = (rows[BOX_COLUMNS].to_numpy(float) / (*size, *size)).tolist()
    return {
        "class_labels": dict(enumerate(class_names)),
        "box_data": [
            {
                "position": dict(zip(("minX", "minY", "maxX", "maxY"), position, strict=True)),
                "class_id": class_names.index(row["class_name"]),
                "scores": {"score": row["score"]} if "score" in row else {},
            }
            for row, position in zip(rows.to_dict("records"), positions, strict=True)
        ],
    }
