"""Launches jobs until each has finished or failed, despite dead workers and concurrent sweeps."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from rsablate.runs.attempt import describe_error
from rsablate.runs.job import Job, Launch

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0
MAX_FAILED_LAUNCHES = 2
PROCESS_DIED_MESSAGE = (
    "Its process died twice without finishing another epoch. "
    "Usual causes: insufficient memory, a crash in native code."
)


def clear_stale_state(jobs: Sequence[Job]) -> None:
    """Delete the failure records of unclaimed runs, and the checkpoints of finished ones."""
    for job in jobs:
        run_directory = job.directory
        with suppress(OSError):  # a run that has to write reports the same error
            if run_directory.is_finished():
                run_directory.discard_progress()
            elif run_directory.path.exists():
                with job.store.claim_run(job.id) as is_claimed:
                    if is_claimed and not run_directory.is_finished():
                        run_directory.result_file.unlink(missing_ok=True)
                        run_directory.failure_file.unlink(missing_ok=True)
                        run_directory.running_file.unlink(missing_ok=True)


def run_jobs(jobs: Sequence[Job], launch: Launch, failures: dict[str, str]) -> None:
    """Call `launch` until each of `jobs` is finished or has its failure cause in `failures`, by run id.

    The loop terminates: a launch ends a run, loses its process or starts nothing, and the last two are
    limited.
    """
    epochs_at_death: dict[str, int] = {}
    failed_launch_count = 0
    while pending_jobs := _wait_for_unclaimed_jobs(jobs, failures):
        launcher_error = _try_launch(launch, pending_jobs, failures)
        started_jobs = [job for job in pending_jobs if _check_started(job, epochs_at_death, failures)]
        failed_launch_count = 0 if started_jobs else failed_launch_count + 1
        if failed_launch_count == MAX_FAILED_LAUNCHES:
            failed_launch_count = 0
            cause = f"It could not be launched: {launcher_error or 'no worker started it.'}"
            for job in pending_jobs:
                _record_failure(job, cause, failures)


def _wait_for_unclaimed_jobs(jobs: Sequence[Job], failures: dict[str, str]) -> list[Job]:
    """Return the non-terminal jobs that no process has claimed. It is empty only when all are terminal."""
    is_waiting = False
    while remaining_jobs := [job for job in jobs if not _check_terminal(job, failures)]:
        if unclaimed_jobs := [job for job in remaining_jobs if not job.store.is_claimed(job.id)]:
            return unclaimed_jobs
        if not is_waiting:
            names = ", ".join(job.name for job in remaining_jobs)
            log.info("Waiting for another process, which is training %s.", names)
        is_waiting = True
        time.sleep(POLL_INTERVAL_SECONDS)
    return []


def _check_terminal(job: Job, failures: dict[str, str]) -> bool:
    """Update `failures` from the run directory, and return whether `job` has finished or failed."""
    if job.directory.is_finished():
        failures.pop(job.id, None)
        return True
    if cause := job.directory.read_failure_cause():
        failures.setdefault(job.id, cause)
    return job.id in failures


def _try_launch(launch: Launch, jobs: Sequence[Job], failures: dict[str, str]) -> str | None:
    """Return the launcher's error message, or None if it raised nothing."""
    try:
        launch(jobs, failures)
    except Exception as error:  # each plugin has its own exception types for a lost worker
        log.warning("The launcher reports: %s", describe_error(error))
        return describe_error(error)
    return None


def _check_started(job: Job, epochs_at_death: dict[str, int], failures: dict[str, str]) -> bool:
    """Return whether a process started `job`. If it died, record its epoch count in `epochs_at_death`."""
    # The order matters: a process makes its run terminal before it releases the claim.
    if job.store.is_claimed(job.id) or _check_terminal(job, failures):
        return True
    if (epoch_count := job.directory.read_running_epochs()) is None:
        return False
    with suppress(OSError):
        job.directory.running_file.unlink()
    if epoch_count <= epochs_at_death.get(job.id, -1):
        _record_failure(job, PROCESS_DIED_MESSAGE, failures)
    else:
        epochs_at_death[job.id] = epoch_count
        log.warning("%s: its process died after %d epochs. It is launched again.", job.name, epoch_count)
    return True


def _record_failure(job: Job, cause: str, failures: dict[str, str]) -> None:
    failures[job.id] = cause
    with suppress(OSError):
        job.directory.record_failure(cause)
