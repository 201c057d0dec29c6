"""One attempt at a job: claim its run, train or score it, and record the cause of any failure."""

import errno
import gc
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from rsablate.config_directories import register_config_directories
from rsablate.errors import UserError
from rsablate.runs.job import Job, Placement, ProgressReporter

log = logging.getLogger(__name__)

# The messages of torch's CPU allocator on Linux and on Windows, and of the CUDA libraries.
OUT_OF_MEMORY_MESSAGES = ("can't allocate memory", "not enough memory", "out of memory")


def attempt_job(job: Job, placement: Placement, progress: ProgressReporter) -> str | None:
    """Return why `job` failed, or None if it finished or another process holds its run's claim."""
    register_config_directories(job.import_paths)
    try:
        with job.store.claim_run(job.id) as is_acquired:
            if not is_acquired or job.directory.is_finished():
                return None
            # A command deletes earlier failures when it starts, so this one is from a concurrent launch.
            return job.directory.read_failure_cause() or _run_claimed_job(job, placement, progress)
    except OSError as error:  # the run directory or its log cannot be written
        return _describe_failure(error, placement)


def describe_error(error: BaseException) -> str:
    """Return the first line of `error`, after its type unless it is a UserError."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, UserError) else f"{type(error).__name__}: {first_line}"


def _run_claimed_job(job: Job, placement: Placement, progress: ProgressReporter) -> str | None:
    directory, cause = job.directory, None
    directory.prepare_attempt()
    with _log_to_file(directory.log_file):
        try:
            directory.mark_running(0)
            from rsablate.runs.train import run_job  # Lightning takes seconds to import

            run_job(job, placement, progress)
            directory.discard_progress()
        except Exception as error:
            cause = _describe_failure(error, placement)
            log.debug("The run failed.", exc_info=True)
    _release_memory()
    if cause:
        with suppress(OSError):  # on a full disk the cause still reaches the table as the return value
            directory.record_failure(cause)
        directory.running_file.unlink(missing_ok=True)
    return cause


def _release_memory() -> None:
    gc.collect()  # Lightning's trainer and module form a reference cycle
    with suppress(RuntimeError):  # after a CUDA error every CUDA call raises it again
        torch.cuda.empty_cache()


def _describe_failure(error: Exception, placement: Placement) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        message in str(error) for message in OUT_OF_MEMORY_MESSAGES
    ):
        hint = ", or train fewer runs at once" if placement.runs_on_device > 1 else ""
        return f"Out of memory. Lower batch_size or image_size{hint}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error.strerror}). Free space in runs_dir and the cache directory."
    return describe_error(error)


class _RunLogHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error: the run's other writes report a full disk, once."""


@contextmanager
def _log_to_file(path: Path) -> Iterator[None]:
    handler = _RunLogHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    # The thread that monitors the sweep logs messages about other runs.
    thread_id = threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread_id or record.levelno == logging.WARNING)
    logging.getLogger("rsablate").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("rsablate").removeHandler(handler)
        with suppress(OSError):
            handler.close()
