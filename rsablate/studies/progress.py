"""The progress of a sweep, read from the run directories so that it covers every launcher."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from rich.progress import Progress

from rsablate.errors import UserError
from rsablate.progress import append_time_remaining
from rsablate.runs.job import Job

log = logging.getLogger(__name__)

REFRESH_INTERVAL_SECONDS = 1.0


class SweepProgress:
    """A bar in `bars` that counts the epochs of `jobs`. `failures` is the scheduler's, by run id."""

    def __init__(self, jobs: Sequence[Job], failures: Mapping[str, str], bars: Progress) -> None:
        self.run_count, self.failures, self.bars = len(jobs), failures, bars
        self.pending_jobs = [job for job in jobs if not job.directory.is_finished()]
        self.completed_epochs = {job.id: _count_curve_rows(job) for job in self.pending_jobs}
        self.finished_count, self.failed_count = self.run_count - len(self.pending_jobs), 0
        self.total_epochs = sum(job.settings.epoch_count for job in jobs)
        self.task_id = bars.add_task(
            "All runs",
            total=self.total_epochs,
            completed=self._count_completed_epochs(),
            status="",
            # A single run in this process has its own bar.
            visible=self.run_count > 1 or jobs[0].settings.launcher.name != "serial",
        )

    @property
    def pending_seed_count(self) -> int:
        return len({job.settings.seed for job in self.pending_jobs})

    def refresh_bar(self) -> None:
        """Read the run directories, log each run that has ended, and update the bar."""
        previous_count = len(self.pending_jobs)
        for job in list(self.pending_jobs):
            if self._record_outcome(job):
                self.pending_jobs.remove(job)
            elif epoch_count := job.directory.read_running_epochs():
                self.completed_epochs[job.id] = epoch_count
        status = f"{self.finished_count}/{self.run_count} finished"
        if self.failed_count:
            status += f", {self.failed_count} failed"
        self.bars.update(
            self.task_id, total=self.total_epochs, completed=self._count_completed_epochs(), status=status
        )
        if self.bars.disable and 0 < len(self.pending_jobs) < previous_count:
            log.info("%s", append_time_remaining(status, self.bars, self.task_id))

    def _record_outcome(self, job: Job) -> bool:
        """Count and log `job` if it has finished or failed, and return whether it has."""
        if result := job.directory.read_result():
            self.finished_count += 1
            is_first_evaluation = job.directory.evaluation_path == job.directory.path
            origin = (
                f"trained in {result.train_seconds:.0f} s" if is_first_evaluation else "from stored weights"
            )
            scores = result.metrics["map50"], result.metrics["map"]
            log.info("%s: mAP50 %.3f, mAP50:95 %.3f, %s", job.name, *scores, origin)
            return True
        if cause := self.failures.get(job.id) or job.directory.read_failure_cause():
            self.failed_count += 1
            self.total_epochs -= self._count_remaining_epochs(job)
            hint = f" (see {job.directory.log_file})" if job.directory.log_file.exists() else ""
            log.error("%s failed: %s%s", job.name, cause, hint)
            return True
        return False

    def _count_remaining_epochs(self, job: Job) -> int:
        return job.settings.epoch_count - self.completed_epochs[job.id]

    def _count_completed_epochs(self) -> int:
        return self.total_epochs - sum(map(self._count_remaining_epochs, self.pending_jobs))


def _count_curve_rows(job: Job) -> int:
    try:
        return job.directory.curve_file.read_bytes().count(b"\n") - 1
    except OSError:
        return 0


@contextmanager
def monitor_sweep(progress: SweepProgress, on_seed_end: Callable[[], None]) -> Iterator[None]:
    """Refresh `progress` in a thread, and call `on_seed_end` when every row has one more seed."""
    stop_event = threading.Event()

    def poll_runs(seed_count: int) -> None:
        while not stop_event.wait(REFRESH_INTERVAL_SECONDS):
            with suppress(OSError, UserError):  # the runs and the final report raise the same error
                progress.refresh_bar()
                if 0 < progress.pending_seed_count < seed_count:
                    seed_count = progress.pending_seed_count
                    on_seed_end()

    thread = threading.Thread(target=poll_runs, args=[progress.pending_seed_count], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        with suppress(OSError, UserError):
            progress.refresh_bar()
