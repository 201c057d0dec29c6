"""The code that runs in a launcher plugin's workers. Importing it does not import torch."""

import faulthandler
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import cycle
from pathlib import Path

import psutil
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from omegaconf import DictConfig

from rsablate.progress import RunProgress, log_to_console
from rsablate.runs.job import Job, Placement
from rsablate.runs.store import try_lock

# Trains a job, and returns the cause if it fails. It must be picklable.
TrainFunction = Callable[[Job], str | None]

LEASE_POLL_SECONDS = 0.05
PARENT_POLL_SECONDS = 1.0


def run_indexed_job(
    train_job: TrainFunction, jobs: Sequence[Job], log_directory: Path, config: DictConfig
) -> str | None:
    """The task function of a plugin: train `jobs[config.index]`. The plugin has created `log_directory`."""
    if not log_directory.is_dir():
        return f"Its node cannot access {log_directory.parent}. Put runs_dir on storage that all nodes share."
    return train_job(jobs[config.index])


def train_in_this_process(placement: Placement, job: Job) -> str | None:
    """Train `job` on `placement`, and return the cause if it fails."""
    from rsablate.runs.attempt import attempt_job

    log_to_console(logging.WARNING)
    return attempt_job(job, placement, RunProgress())


def train_in_child_process(
    sweep_pid: int, lease_directory: Path, placements: list[Placement], job: Job
) -> str | None:
    """Lease one of `placements` and train `job` on it, and return the cause if it fails.

    joblib terminates all its workers when one of them dies, so each worker trains in a child process.
    """
    if os.getpid() != sweep_pid:  # with n_jobs=1, joblib calls this in the sweep's process
        _exit_with_parent(sweep_pid)
    with _lease_placement(lease_directory, placements) as placement:
        cause = None
        with suppress(BrokenProcessPool):  # the scheduler detects the death from the run directory
            if not (cause := _get_executor().submit(train_in_this_process, placement, job).result()):
                return None
        stop_child_process()  # a CUDA error is permanent in its process, so the next run gets a new one
        return cause


def stop_child_process() -> None:
    """Terminate the child that `train_in_child_process` started in this process, if there is one."""
    if _get_executor.cache_info().currsize:
        _get_executor().shutdown(kill_workers=True)
        _get_executor.cache_clear()


@cache
def _get_executor() -> ProcessPoolExecutor:
    """The child is reused between runs, because its imports take seconds."""
    return ProcessPoolExecutor(max_workers=1, initializer=_exit_with_parent, initargs=(os.getpid(),))


@contextmanager
def _lease_placement(directory: Path, placements: list[Placement]) -> Iterator[Placement]:
    for index, placement in cycle(enumerate(placements)):
        with try_lock(directory / str(index)) as is_locked:
            if is_locked:
                yield placement
                return
        time.sleep(LEASE_POLL_SECONDS)


@cache
def _exit_with_parent(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent handles, and exit when the parent does, even on SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()  # prints the traceback of a crash in native code

    def wait_for_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
