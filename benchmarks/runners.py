"""How rsablate and Ultralytics are each started on a task, and how their results are read."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.processes import build_module_command
from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings
from rsablate.evaluation.metrics import summarize_precision
from rsablate.files import read_json

BATCH_SIZE = 16


@dataclass(frozen=True)
class Task:
    image_size: int
    epochs: int
    seeds: int = 1


@dataclass(frozen=True)
class RunResult:
    epoch_seconds: list[float]
    map50: float
    map: float
    cuda_graphs: bool = False


@dataclass(frozen=True)
class RsablateTrial:
    label: str
    task: Task
    overrides: list[str] = field(default_factory=list)
    concurrency: int = 1

    def build_commands(self, data: Path, directory: Path) -> list[list[str]]:
        task = self.task
        arguments = [
            *("data=yolo", f"data.root={data}", f"image_size={task.image_size}", f"epochs={task.epochs}"),
            *(
                f"batch_size={BATCH_SIZE}",
                f"runs_dir={directory / 'runs'}",
                f"reports_dir={directory / 'reports'}",
            ),
            *self.overrides,
        ]
        if task.seeds > 1:
            arguments += ["-m", f"seed=range({task.seeds})"]
        if self.concurrency > 1:
            arguments += ["launcher=local", f"launcher.runs_per_device={self.concurrency}"]
        return [build_module_command("rsablate.train", *arguments)]

    def read_results(self, data: Path, directory: Path) -> list[RunResult]:
        results = []
        for file in sorted(directory.glob("runs/*/result.json")):
            result, seconds = read_json(file), pd.read_csv(file.with_name("curve.csv"))["seconds"].tolist()
            scores = result["metrics"]["map50"], result["metrics"]["map"]
            results.append(RunResult(seconds, *scores, result["provenance"]["cuda_graphs"]))
        return results


@dataclass(frozen=True)
class ReferenceTrial:
    label: str
    task: Task
    settings: dict[str, Any] = field(default_factory=dict)
    concurrency: int = 1

    def build_commands(self, data: Path, directory: Path) -> list[list[str]]:
        task, commands = self.task, []
        settings = {"data": str(data / "data.yaml"), "imgsz": task.image_size, "epochs": task.epochs}
        for seed in range(task.seeds):
            (run := directory / f"seed{seed}").mkdir(parents=True, exist_ok=True)
            run_settings = settings | {"batch": BATCH_SIZE, "seed": seed, "pretrained": False} | self.settings
            if not (run / "finished").exists():
                commands.append(build_module_command("benchmarks.reference", run, json.dumps(run_settings)))
        return commands

    def read_results(self, data: Path, directory: Path) -> list[RunResult]:
        """Ultralytics' detections, scored by our evaluator."""
        dataset = load_dataset(DataSettings(kind="yolo", root=data))
        ground_truth, names = dataset.get_ground_truth("val"), dataset.class_names
        results = []
        for run in sorted(directory.glob("seed*")):
            detections = _read_detections(run / "predictions.json", names)
            metrics = summarize_precision(detections, ground_truth, names).compute_map()
            scores = (metrics[name] or 0.0 for name in ("map50", "map"))
            results.append(RunResult(np.loadtxt(run / "seconds.txt", ndmin=1).tolist(), *scores))
        return results


def _read_detections(file: Path, class_names: tuple[str, ...]) -> pd.DataFrame:
    rows = []
    for detection in read_json(file) if file.exists() else []:  # no file is written for no detections
        x, y, width, height = detection["bbox"]
        image, name = f"images/val/{detection['file_name']}", class_names[detection["category_id"] - 1]
        rows.append((image, name, detection["score"], x, y, x + width, y + height))
    return pd.DataFrame(rows, columns=["image", "class_name", "score", "x1", "y1", "x2", "y2"])
