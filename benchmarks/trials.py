"""What is compared on each kind of device. Trials of one part are run in turn and make one table."""

import joblib

from benchmarks.runners import ReferenceTrial, RsablateTrial, Task
from rsablate.training.hardware import find_device, select_precision

CORES = joblib.cpu_count()
# Nothing that a user could turn off is left on.
REFERENCE_TUNED = {
    "cache": "ram",
    "channels_last": True,
    "deterministic": False,
    "plots": False,
    "val": False,
}
REFERENCE_TUNED_CPU = REFERENCE_TUNED | {"keep_memory": True, "threads": CORES}
REFERENCE_BEST_RECIPE = {"optimizer": "MuSGD", "nbs": 16, "flipud": 0.5}
REFERENCE_SGD_RECIPE = {"optimizer": "SGD"}
# Short trials keep mosaic on, as it is for most of a real run.
STEADY = {"close_mosaic": 0}
RSABLATE_STEADY = ["recipe.mosaic_off_epochs=0"]
RUNS_PER_GPU = 4
# This part trains on a larger dataset, with most of the GPU's memory taken.
MEMORY_PART = "memory"

Parts = dict[str, list[RsablateTrial | ReferenceTrial]]


def list_cpu_trials() -> Parts:
    small, large, sweep, full = Task(320, 2), Task(640, 3), Task(320, 2, seeds=CORES), Task(320, 30)
    tuned = REFERENCE_TUNED_CPU | STEADY
    return {
        "throughput-320": [
            ReferenceTrial("Ultralytics, defaults", small),
            ReferenceTrial("Ultralytics, tuned", small, tuned),
            RsablateTrial("rsablate", small, RSABLATE_STEADY),
            ReferenceTrial("Ultralytics, tuned and compiled", small, tuned | {"compile": True}),
        ],
        "throughput-640": [
            ReferenceTrial("Ultralytics, tuned", large, tuned),
            RsablateTrial("rsablate", large, RSABLATE_STEADY),
        ],
        "sweep": [
            ReferenceTrial(
                "Ultralytics, tuned, a run on each core", sweep, tuned | {"threads": 1}, concurrency=CORES
            ),
            RsablateTrial("rsablate, launcher=local", sweep, RSABLATE_STEADY, concurrency=CORES),
        ],
        "accuracy": [
            ReferenceTrial(
                "Ultralytics, tuned, its best recipe", full, REFERENCE_TUNED_CPU | REFERENCE_BEST_RECIPE
            ),
            RsablateTrial("rsablate, 15 epochs", Task(320, 15)),
        ],
    }


def list_gpu_trials() -> Parts:
    short, sweep, full = Task(640, 20), Task(640, 20, seeds=12), Task(640, 300, seeds=3)
    tuned = REFERENCE_TUNED | {"workers": CORES}
    precisions = dict.fromkeys([select_precision("auto", find_device("auto")), "fp16"])
    shared = REFERENCE_TUNED | {"workers": max(1, CORES // RUNS_PER_GPU)}
    return {
        "quick": [
            ReferenceTrial("Ultralytics, tuned", Task(640, 6), tuned | STEADY),
            *(
                RsablateTrial(f"rsablate, {name}", Task(640, 6), [*RSABLATE_STEADY, f"precision={name}"])
                for name in precisions
            ),
        ],
        "throughput-640": [
            ReferenceTrial("Ultralytics, defaults", short),
            ReferenceTrial("Ultralytics, tuned", short, tuned | STEADY),
            RsablateTrial("rsablate", short, RSABLATE_STEADY),
            ReferenceTrial("Ultralytics, tuned and compiled", short, tuned | STEADY | {"compile": True}),
            RsablateTrial("rsablate, no CUDA graphs", short, [*RSABLATE_STEADY, "cuda_graphs=false"]),
        ],
        "sweep": [
            ReferenceTrial(
                "Ultralytics, tuned, four at once", sweep, shared | STEADY, concurrency=RUNS_PER_GPU
            ),
            RsablateTrial("rsablate, one at a time", sweep, RSABLATE_STEADY),
            RsablateTrial("rsablate, launcher=local", sweep, RSABLATE_STEADY, concurrency=RUNS_PER_GPU),
        ],
        "reference": [
            ReferenceTrial("Ultralytics, tuned, SGD", full, tuned | REFERENCE_SGD_RECIPE),
            RsablateTrial("rsablate, recipe=reference", full, ["recipe=reference"]),
        ],
        "accuracy": [
            ReferenceTrial(
                "Ultralytics, tuned, its best recipe", Task(640, 300), tuned | REFERENCE_BEST_RECIPE
            ),
            *(
                RsablateTrial(f"rsablate, {epochs} epochs", Task(640, epochs))
                for epochs in (50, 100, 200, 300)
            ),
        ],
        MEMORY_PART: [
            RsablateTrial(name, Task(640, 1), [f"preset={name}"]) for name in ("scs_yolo", "ema_slim_yolo")
        ],
    }
