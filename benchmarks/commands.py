"""Time every command as a user meets it, from a cold cache, on a dataset in YOLO layout and a large copy.

python -m benchmarks.commands DIR
"""

import subprocess
import sys
import tempfile
import time
from os import environ
from pathlib import Path

from benchmarks.datasets import copy_dataset, make_large_dataset
from benchmarks.processes import build_module_command, measure_commands
from rsablate.__main__ import COMMANDS

LARGE = 20_000
# Reports the moment of the first step and stops there.
UNTIL_FIRST_STEP = """
import os, sys
from rsablate import train
from rsablate.training.module import DetectorModule
DetectorModule.training_step = lambda *_: os._exit(0)
train.main(sys.argv[1:])
"""


def main(source: Path, work: Path) -> None:
    environ["RSABLATE_CACHE"] = str(work / "cache")
    small = copy_dataset(source, work / "small")
    large = make_large_dataset(small, work / "large", LARGE, dense_every=1000)
    directory_arguments = [f"runs_dir={work / 'runs'}", f"reports_dir={work / 'reports'}"]

    def time_section(label: str, command: list[str]) -> None:
        usage = measure_commands([command], work / "log.txt")
        print(f"{label:48}{usage.seconds:7.1f} s{usage.peak_bytes / 1e9:6.1f} GB", flush=True)

    for name in COMMANDS:
        start = time.perf_counter()
        subprocess.run(build_module_command(f"rsablate.{name}", "--help"), check=True, capture_output=True)
        print(f"{name + ' --help':48}{time.perf_counter() - start:7.2f} s")
    time_section("describe", build_module_command("rsablate.describe", "preset=scs_yolo"))
    for label, root, size in (("small", small, 640), ("large", large, 320)):
        data = ["data=yolo", f"data.root={root}"]
        start_up = [sys.executable, "-c", UNTIL_FIRST_STEP, *data, f"image_size={size}", *directory_arguments]
        time_section(f"{label}, {size} px: first step, building the cache", start_up)
        time_section(f"{label}, {size} px: first step of a second run", [*start_up, "seed=1"])
        audit = build_module_command("rsablate.audit", *data, directory_arguments[1])
        time_section(f"{label}: audit without the overlap search", [*audit, "quick=true"])
        if root == small:
            time_section(f"{label}: audit", audit)

    data = ["data=yolo", f"data.root={small}", "image_size=320", "epochs=1"]
    sweep = build_module_command("rsablate.train", "-m", *data, "attention=none,se", *directory_arguments)
    time_section("small, 320 px: two runs of one epoch", sweep)
    time_section("the same command again", sweep)
    time_section("report", build_module_command("rsablate.report", *directory_arguments))
    run = f"run={next(work.glob('runs/*/result.json')).parent}"
    time_section("score", build_module_command("rsablate.score", run, directory_arguments[1]))
    source_images = f"source={small / 'images' / 'val'}"
    time_section(
        "predict, the validation images",
        build_module_command("rsablate.predict", run, source_images, f"out={work / 'out'}"),
    )
    time_section("export", build_module_command("rsablate.export", run))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        try:
            main(Path(sys.argv[1]), Path(directory))
        except RuntimeError:
            sys.exit((Path(directory) / "log.txt").read_text(encoding="utf-8")[-2000:])
