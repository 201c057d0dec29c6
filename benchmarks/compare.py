"""rsablate beside the Ultralytics package, in turn on this machine, on a dataset in YOLO layout.

Results are stored as they come. With --minutes it stops in time; repeat the command until it says "Done".
"""

import argparse
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import inf
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks.datasets import copy_dataset, make_large_dataset
from benchmarks.processes import measure_commands
from benchmarks.runners import ReferenceTrial, RsablateTrial
from benchmarks.trials import MEMORY_PART, list_cpu_trials, list_gpu_trials
from rsablate.data.demo import get_demo_root
from rsablate.files import compute_digest, read_json, write_json
from rsablate.training.hardware import describe_device, find_device

DIOR_TRAINING_IMAGES = 11_725
SMALL_GPU_BYTES = 8 * 10**9


def main() -> None:
    device = find_device("auto")
    parts = list_gpu_trials() if device.type == "cuda" else list_cpu_trials()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="by default, the generated demo scenes")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--minutes", type=float, default=inf)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    source = (arguments.data or get_demo_root()).resolve()
    # One directory for each dataset, since copies and finished trials are reused.
    out = arguments.out.resolve() / f"{source.name}-{compute_digest(str(source))[:8]}"
    start, budget = time.monotonic(), 60 * arguments.minutes
    copy = copy_dataset(source, out / "data")
    print(f"{describe_device(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    done = True
    for part in arguments.parts:
        capped = part == MEMORY_PART
        data = (
            make_large_dataset(copy, out / "large", DIOR_TRAINING_IMAGES, dense_every=100) if capped else copy
        )
        rows = []
        for trial in parts[part]:
            directory = out / device.type / part / re.sub(r"\W+", "-", trial.label)
            remaining_seconds = budget - (time.monotonic() - start)
            # Begun late, a short trial would be cut in two and pay for starting twice.
            if not (directory / "row.json").exists() and remaining_seconds >= budget / 2:
                with limit_gpu_memory() if capped else nullcontext():
                    advance_trial(trial, data, directory, remaining_seconds)
            if (directory / "row.json").exists():
                rows.append(read_json(directory / "row.json"))
        done &= len(rows) == len(parts[part])
        if rows:
            print(f"\n{part}\n{pd.DataFrame(rows).round(1).to_string(index=False)}", flush=True)
    print("\nDone." if done else "\nNot finished: run the same command again.")


def advance_trial(trial: RsablateTrial | ReferenceTrial, data: Path, directory: Path, seconds: float) -> None:
    """Run a trial, or resume it. Once it ends, store its row."""
    commands, record = trial.build_commands(data, directory), directory / "sittings.json"
    # Each trial builds its own pixel cache, as Ultralytics does.
    cache = {"RSABLATE_CACHE": str(directory / "cache")}
    usage = measure_commands(
        commands, directory / "log.txt", concurrency=trial.concurrency, timeout=seconds, environment=cache
    )
    attempts = [*(read_json(record) if record.exists() else []), [usage.seconds, usage.peak_bytes]]
    write_json(record, attempts)
    if usage.finished:
        write_json(directory / "row.json", summarize_trial(trial, data, directory, attempts))
        shutil.rmtree(directory / "cache", ignore_errors=True)


def summarize_trial(
    trial: RsablateTrial | ReferenceTrial, data: Path, directory: Path, attempts: list[list[float]]
) -> dict[str, Any]:
    runs, images = trial.read_results(data, directory), len(list(data.glob("images/train/*")))
    # The first epoch holds warm-up, compiling and capture.
    steady = statistics.median(
        seconds for run in runs for seconds in run.epoch_seconds[1:] or run.epoch_seconds
    )
    return {
        "trial": trial.label,
        "runs": len(runs),
        "epochs": trial.task.epochs,
        "whole seconds": sum(seconds for seconds, _ in attempts),
        "steady images/s": trial.concurrency * images / steady,
        "peak host GB": max(peak for _, peak in attempts) / 1e9,
        "mAP50": 100 * statistics.mean(run.map50 for run in runs),
        "mAP50:95": 100 * statistics.mean(run.map for run in runs),
        "CUDA graphs": all(run.cuda_graphs for run in runs),
        "sittings": len(attempts),
    }


@contextmanager
def limit_gpu_memory() -> Iterator[None]:
    """Take all of the GPU's memory but 8 GB. Unlike an allocator limit, this counts CUDA's share too."""
    placeholder = torch.empty(
        max(0, torch.cuda.mem_get_info()[0] - SMALL_GPU_BYTES), dtype=torch.uint8, device="cuda"
    )
    yield
    del placeholder
    torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
