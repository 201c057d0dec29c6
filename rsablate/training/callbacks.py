"""Lightning callbacks of a run: epoch metrics, validation, checkpoints and progress.

conf/callbacks/default.yaml configures `PeriodicValidation` and `ResumeCheckpoint`; the others are always on.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import NonNegativeFloat, PositiveInt, validate_call

from rsablate.training.module import DetectorModule

CHECKPOINT_FILE_NAME = "checkpoint.pt"


class TimeBudget:
    """Allows a side job while it has cost at most `max_fraction` of the time that this process trained."""

    def __init__(self, max_fraction: float) -> None:
        self.max_fraction = max_fraction
        self.trained_seconds = self.spent_seconds = 0.0

    def has_time_left(self) -> bool:
        return self.spent_seconds <= self.max_fraction * self.trained_seconds

    @contextmanager
    def charge_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.spent_seconds += time.perf_counter() - start_time


class EpochMetrics(Callback):
    """Logs the epoch's losses and duration. It is the first callback, so that all others can read them."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        row = cast(DetectorModule, pl_module).close_epoch()
        row["seconds"] = time.perf_counter() - self.start_time
        # Lightning takes the metric `step` as the x-axis of its loggers.
        pl_module.log_dict({name: float(value) for name, value in {**row, "step": row["epoch"]}.items()})


class PeriodicValidation(Callback):
    """Adds `val_map50` and `val_map` of the averaged weights to the learning curve.

    Args:
        point_count: the most epochs that are validated, evenly spaced. The last is left to the final scoring.
        max_time_fraction: a point is skipped once validation has cost this fraction of the training time.
    """

    @validate_call
    def __init__(self, *, point_count: PositiveInt, max_time_fraction: NonNegativeFloat) -> None:
        self.point_count, self.budget = point_count, TimeBudget(max_time_fraction)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DetectorModule, pl_module)
        row, epoch_count = module.curve[-1], module.batches.epochs
        self.budget.trained_seconds += row["seconds"]
        is_due = row["epoch"] % -(-epoch_count // self.point_count) == 0 and row["epoch"] < epoch_count
        if module.validate_detector and is_due and self.budget.has_time_left():
            with self.budget.charge_time():
                scores = module.validate_detector(module.step.averaged_detector)
            metrics = {f"val_{name}": score for name, score in scores.items() if score is not None}
            row.update(metrics)
            module.log_dict(metrics)


class ResumeCheckpoint(Callback):
    """Saves the checkpoint that an interrupted run resumes from, after the first and last epoch at least.

    Args:
        max_time_fraction: an epoch is not saved once saving has cost this fraction of the training time.
    """

    @validate_call
    def __init__(self, *, max_time_fraction: NonNegativeFloat) -> None:
        self.budget = TimeBudget(max_time_fraction)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DetectorModule, pl_module)
        self.budget.trained_seconds += module.curve[-1]["seconds"]
        if len(module.curve) == module.batches.epochs or self.budget.has_time_left():
            with self.budget.charge_time():
                trainer.save_checkpoint(
                    Path(trainer.default_root_dir, CHECKPOINT_FILE_NAME), weights_only=False
                )


class ProgressHooks(Callback):
    """Calls `on_batch_end()` and `on_epoch_end(row)`. It is last, so the epoch is saved by then."""

    def __init__(
        self, on_batch_end: Callable[[], None], on_epoch_end: Callable[[dict[str, float]], None]
    ) -> None:
        self.report_batch, self.report_epoch = on_batch_end, on_epoch_end

    def on_train_batch_end(self, *_: object) -> None:
        self.report_batch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.report_epoch(cast(DetectorModule, pl_module).curve[-1])
