"""One planned run, in a form that can be sent to another process."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rsablate.config.settings import Settings
from rsablate.runs.store import RunDirectory, RunStore


@dataclass(frozen=True)
class Job:
    """One evaluation of one run, which includes training unless the weights are stored."""

    id: str  # the result id
    name: str  # for messages
    study: str
    settings: Settings
    import_paths: list[Path]  # the --config-dir directories and the working directory

    @property
    def store(self) -> RunStore:
        return RunStore(self.settings.runs_dir)

    @property
    def directory(self) -> RunDirectory:
        return self.store.get_run_directory(self.id)


@dataclass(frozen=True)
class Placement:
    """The resources that one job may use."""

    device: str
    threads: int | None = None
    runs_on_device: int = 1
    max_gpu_bytes: float = math.inf


class ProgressReporter(Protocol):
    """Receives the progress of the job that this process trains."""

    def track_run(self, job: Job, batches_per_epoch: int, finished_epochs: int, /) -> AbstractContextManager:
        """Return the context in which `job` is trained."""

    def on_batch_end(self) -> None:
        """Called after each batch."""

    def on_epoch_end(self, row: dict[str, float], /) -> None:
        """Called after each epoch with its `row` of curve.csv."""


# Runs the jobs, and adds the cause of each failure to the dict, by job id. It may raise if a worker is lost.
Launch = Callable[[Sequence[Job], dict[str, str]], None]
