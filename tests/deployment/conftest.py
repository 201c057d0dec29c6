import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from rsablate import Predictor, train


@pytest.fixture(scope="session")
def stored_run(tiny_data, tmp_path_factory):
    """A very narrow YOLOv8 after one epoch. Tests that modify it use the copy `run`."""
    root = tmp_path_factory.mktemp("study")
    train.main(
        [
            *("data=yolo", f"data.root={tiny_data}", "image_size=64", "batch_size=4", "epochs=1"),
            *("model.widths=[8,16,16,32,32]", "model.neck_widths=[16,32,32]", "model.depths=[1,1,1,1]"),
            *("device=cpu", "precision=fp32", "threads=1"),
            *(f"runs_dir={root / 'runs'}", f"reports_dir={root / 'reports'}"),
        ]
    )
    return next(root.glob("runs/*/result.json")).parent


@pytest.fixture
def run(stored_run, tmp_path):
    return shutil.copytree(stored_run, tmp_path / "runs" / stored_run.name)


@pytest.fixture
def edit_result(run):
    def edit(modify):
        result = json.loads((run / "result.json").read_bytes())
        result.pop("checksum", None)
        modify(result)
        (run / "result.json").write_text(json.dumps(result))

    return edit


class RedPatchDetector:
    """A stub for `Inference` with known output: each red patch is a detection of class 0."""

    device = torch.device("cpu")
    needs_nms = True

    def __call__(self, images):
        boxes, scores = torch.zeros(len(images), 20, 4), torch.zeros(len(images), 20, 1)
        for image_index, image in enumerate(images):
            red = (image[0] - image[2] > 0.5).numpy().astype(np.uint8)
            for box_index, (x, y, w, h, _) in enumerate(
                cv2.connectedComponentsWithStats(red)[2][1:].tolist()
            ):
                boxes[image_index, box_index], scores[image_index, box_index] = (
                    torch.tensor([x, y, x + w, y + h]),
                    0.9,
                )
        return boxes, scores


@pytest.fixture
def make_stub_predictor(run):
    def build(**options):
        predictor = Predictor(run, device="cpu", **options)
        predictor.inference = RedPatchDetector()
        return predictor

    return build


@pytest.fixture
def draw_red_boxes():
    def draw(width, height, *boxes):
        pixels = np.zeros((height, width, 3), np.uint8)
        for x1, y1, x2, y2 in boxes:
            pixels[y1:y2, x1:x2, 0] = 255
        return pixels

    return draw


@pytest.fixture
def get_nwpu_run(shared_data, tmp_path, capsys):
    """The best run on nwpu-640 in RSABLATE_TEST_RUNS that has these choices, or else a new one."""
    root, runs = shared_data / "nwpu-640", Path(os.environ.get("RSABLATE_TEST_RUNS", tmp_path / "runs"))

    def find_best_run(choices):
        results = {path.parent: json.loads(path.read_bytes()) for path in runs.glob("*/result.json")}
        matching = [
            path
            for path, result in results.items()
            if Path(result["provenance"]["data_root"]).name == root.name
            and choices.items() <= result["choices"].items()
        ]
        return max(matching, key=lambda path: results[path]["metrics"]["map50"], default=None)

    def find_or_train(epochs, **choices):
        if not find_best_run(choices):
            keys = {"data": "yolo", "data.root": root, "image_size": 320, "epochs": epochs, **choices}
            keys |= {"runs_dir": runs, "reports_dir": tmp_path / "reports"}
            train.main([f"{key}={value}" for key, value in keys.items()])
        return find_best_run(choices)

    return find_or_train
