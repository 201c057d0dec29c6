"""Train with the Ultralytics package, through its public interface only.

python -m benchmarks.reference DIRECTORY SETTINGS_JSON
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from rsablate.training.hardware import configure_process


def train_reference(directory: Path, settings: dict[str, Any]) -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(directory))
    from ultralytics import YOLO

    threads = settings.pop("threads", None)
    if settings.pop("keep_memory", False):  # the allocator setting that rsablate gives itself
        configure_process(torch.device("cpu"), None)
    started = 0.0

    def on_epoch_start(_: object) -> None:
        nonlocal started
        if threads:  # the package lowers the count while it sets up
            torch.set_num_threads(threads)
        started = time.perf_counter()

    def on_epoch_end(_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        stalled.unlink(missing_ok=True)
        with (directory / "seconds.txt").open("a", encoding="utf-8") as file:
            print(time.perf_counter() - started, file=file)

    checkpoint, stalled = directory / "weights" / "last.pt", directory / "stalled"
    if stalled.exists():  # the last start trained nothing, so its checkpoint is cut short or finished
        checkpoint.unlink(missing_ok=True)
        (directory / "seconds.txt").unlink(missing_ok=True)
    stalled.touch()
    model = YOLO(checkpoint if checkpoint.exists() else "yolov8n.yaml")
    model.add_callback("on_train_epoch_start", on_epoch_start)
    model.add_callback("on_train_epoch_end", on_epoch_end)
    output_settings = {"project": str(directory.parent), "name": directory.name, "exist_ok": True}
    model.train(**output_settings, resume=checkpoint.exists(), save_json=True, **settings)
    (directory / "finished").touch()


if __name__ == "__main__":
    train_reference(Path(sys.argv[1]), json.loads(sys.argv[2]))
