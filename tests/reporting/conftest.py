"""Stored runs with synthetic scores, in the layout that training writes."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rsablate.errors import UserError
from rsablate.files import compute_digest
from rsablate.models.slots import SLOTS
from rsablate.reporting.runs import Run
from rsablate.runs.store import RunStore
from rsablate.runs.study import Row, Study

DEFAULT_CHOICES = {
    "model": "yolov8n",
    "attention": "none",
    "neck": "pan",
    "upsampler": "nearest",
    "box_loss": "ciou",
    "preset": "none",
    "data": "nwpu",
    "recipe": "fast",
}
IMAGE_NAMES = [f"影像 [{index}].png" for index in range(4)]
GROUND_TRUTH_BOXES = [(10, 10, 30, 30), (50, 20, 80, 50), (20, 50, 40, 70)]  # of every image
# Row 0 detects this many boxes of each image. Each further row rotates the list by one image.
TRUE_POSITIVE_COUNTS = [3, 2, 2, 1]


class StudyFactory:
    """Creates runs and studies in a temporary store."""

    def __init__(self, root):
        self.store = RunStore(root / "runs")
        self.reports_dir = root / "reports"
        self.data_root = root / "数据 set"
        self.class_names = ["airplane", "ship"]

    def create_run(self, values, seed, map50=0.7, *, provenance=None):
        """Store the result.json of a run with the overrides `values`, and return the run's id."""
        choices = DEFAULT_CHOICES | {
            key: value
            for key, value in values.items()
            if key in DEFAULT_CHOICES or key in SLOTS or "@" in key
        }
        settings = {
            key: {"_target_" if key in SLOTS else "name": option}
            for key, option in choices.items()
            if key != "preset" and "@" not in key
        }
        settings |= {"epochs": 30, "batch_size": 16, "image_size": 320, "precision": "fp32", "weights": None}
        for key in [key for key in values if key not in choices]:
            group, _, name = key.rpartition(".")
            (settings.setdefault(group, {}) if group else settings)[name] = values[key]
        run_id = compute_digest([settings, seed, provenance])[:12]
        change_count = sum(
            choices[key] != DEFAULT_CHOICES[key] for key in ("model", "attention", "neck", "upsampler")
        )
        result = {
            "format": 2,
            "id": run_id,
            "seed": seed,
            "choices": choices,
            "settings": settings,
            "metrics": {
                "map50": map50,
                "map": map50 / 2,
                "precision": map50 + 0.02,
                "recall": map50 - 0.05,
                "confidence": 0.25,
                "misses": round(780 * (1.05 - map50)),
                "false_alarms": 90 + seed,
                "map_small": None,
                "map_medium": map50 / 3,
                "map_large": map50 / 1.5,
            },
            "per_class": {
                name: {"ap50": map50 - index / 100, "boxes": 6} for index, name in enumerate(self.class_names)
            },
            "protocol": {
                "split": "val",
                "images": 130,
                "boxes": 780,
                "confidence_rule": "confidence 0.25",
                "nms_iou": 0.7,
                "size_bins": [32, 96],
            },
            "params": 3_012_798 + 8192 * change_count,
            "gflops": 2.02 + 0.05 * change_count,
            "train_seconds": 60.0,
            "num_classes": len(self.class_names),
            "pretrained_share": None,
            "provenance": {
                "precision": settings["precision"],
                "data_fingerprint": compute_digest(settings["data"]),
                "data_root": str(self.data_root),
                "split": "val",
                "split_description": "the dataset's own split",
                "code": "abc",
                "numerics": 1,
            }
            | (provenance or {}),
        }
        run_files = self.store.get_run_directory(run_id)
        run_files.path.mkdir(parents=True, exist_ok=True)
        run_files.result_file.write_text(json.dumps(result), encoding="utf-8")
        return run_id

    def create_study(
        self, rows, scores=None, *, seed_count=3, labels=None, with_figure_files=False, **fields
    ):
        """Store and return a study with its runs.

        Args:
            rows: The overrides of each row, or a grid of options by key.
            scores: The mAP50 of each row and seed. By default it rises by 0.01 per row, with noise.
            fields: Further fields of the study.
        """
        if isinstance(rows, dict):
            rows = [dict(zip(rows, options, strict=True)) for options in itertools.product(*rows.values())]
        if scores is None:
            noise = np.random.default_rng(0).normal(0, 0.004, (len(rows), seed_count))
            scores = 0.7 + 0.01 * np.arange(len(rows))[:, None] % 0.2 + noise
        study_rows = []
        for index, values in enumerate(rows):
            row = Row(values=values, label=labels[index] if labels else None, runs={})
            for seed, score in enumerate(map(float, scores[index])):
                row.runs[seed] = self.create_run(values, seed, score)
                if with_figure_files:
                    counts = np.roll(TRUE_POSITIVE_COUNTS, index).tolist()
                    self._write_figure_files(
                        self.store.get_run_directory(row.runs[seed]), seed, score, counts
                    )
            study_rows.append(row)
        default_fields = {
            "name": f"study-{compute_digest(rows)[:6]}",
            "command": "python -m rsablate.train -m a=b",
            "axes": list(dict.fromkeys(key for values in rows for key in values)),
        }
        study = Study(rows=study_rows, **default_fields | fields)
        self.store.save_study(study)
        return study

    def get_run_files(self, study, row_index, seed=0):
        return self.store.get_run_directory(study.rows[row_index].runs[seed])

    def edit_result(self, study, row_index, seed, *path, **updates):
        """Apply `updates` to the object at the key sequence `path` in a run's result.json."""
        result_file = self.get_run_files(study, row_index, seed).result_file
        node = result = json.loads(result_file.read_bytes())
        for key in path:
            node = node[key]
        node.update(updates)
        result_file.write_text(json.dumps(result), encoding="utf-8")

    def _write_figure_files(self, run_files, seed, map50, true_positive_counts):
        rng = np.random.default_rng(seed)
        self.data_root.mkdir(exist_ok=True)
        for name in IMAGE_NAMES:
            Image.fromarray(rng.integers(60, 120, (80, 96, 3), dtype=np.uint8)).save(self.data_root / name)
        columns = ["image", "class_name", "x1", "y1", "x2", "y2"]
        ground_truth = [
            (name, self.class_names[0], *box) for name in IMAGE_NAMES for box in GROUND_TRUTH_BOXES
        ]
        pd.DataFrame(ground_truth, columns=columns).assign(difficult=False, crowd=False).to_parquet(
            run_files.ground_truth_file
        )
        true_positives = [
            (name, self.class_names[0], *box)
            for name, count in zip(IMAGE_NAMES, true_positive_counts, strict=True)
            for box in GROUND_TRUTH_BOXES[:count]
        ]
        false_positive = (IMAGE_NAMES[np.argmin(true_positive_counts)], self.class_names[1], 60, 55, 90, 75)
        predictions = pd.DataFrame([*true_positives, false_positive], columns=columns)
        predictions.assign(score=0.9).to_parquet(run_files.predictions_file)

        epochs = np.arange(1, 31)
        map50_curve = map50 * (1 - np.exp(-epochs / 6))
        val_map50 = np.where((epochs % (3 + seed) == 0) | (epochs == 30), map50_curve, np.nan)
        curve = {
            "epoch": epochs,
            "loss": 4 - 3 * map50_curve,
            "val_map50": val_map50,
            "val_map": val_map50 / 2,
        }
        pd.DataFrame(curve).to_csv(run_files.curve_file, index=False)

        size = len(self.class_names) + 1
        diagnostics = {
            "class_names": self.class_names,
            "pr_curves": {
                name: (1 - np.linspace(0, 1, 101) ** (4 * map50)).tolist() for name in self.class_names
            },
            "confusion": (np.diag([40] * (size - 1) + [0]) + rng.integers(0, 6, (size, size))).tolist(),
        }
        run_files.diagnostics_file.write_text(json.dumps(diagnostics), encoding="utf-8")
        maps = {f"map_{index}": rng.random((10, 12)).astype(np.float16) for index in range(len(IMAGE_NAMES))}
        np.savez(run_files.activations_file, images=np.array(IMAGE_NAMES), **maps)


@pytest.fixture
def study_factory(tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "read_dataset", read_synthetic_dataset)
    return StudyFactory(tmp_path)


def read_synthetic_dataset(run):
    """A stub for `Run.read_dataset`, since synthetic runs have images but no annotation files."""
    if not run.data_root.is_dir():
        raise UserError(f"the dataset's images are no longer in {run.data_root}")
    return SimpleNamespace(
        images=pd.DataFrame({"image": IMAGE_NAMES}),
        read_image=lambda index: np.asarray(Image.open(run.data_root / IMAGE_NAMES[index])),
    )
