"""One Slurm job for each run, through Hydra's submitit plugin."""

import getpass
import logging
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from submitit import SlurmJob
from submitit.slurm.slurm import SlurmInfoWatcher

from rsablate.errors import UserError
from rsablate.files import compute_digest
from rsablate.progress import RunProgress
from rsablate.runs.job import Job, Launch
from rsablate.studies.launchers.plugin import LauncherPlugin, make_node_train_function
from rsablate.studies.launchers.worker import TrainFunction
from rsablate.studies.plan import Plan
from rsablate.studies.request import Request

log = logging.getLogger(__name__)

MAX_POLL_INTERVAL_SECONDS = 60
# `squeue` fails while the controller restarts, and the jobs keep running.
MAX_CONSECUTIVE_ERRORS = 30


@contextmanager
def open_launcher(request: Request, plan: Plan, progress: RunProgress) -> Iterator[Launch]:
    if not shutil.which("sbatch"):
        raise UserError("launcher=slurm needs `sbatch`, which is not on the PATH. Start it on a login node.")
    common, plugin = request.common, LauncherPlugin(request)
    train_job, settings = partial(train_in_slurm_job, make_node_train_function(common)), plugin.settings
    settings.cpus_per_task = settings.cpus_per_task or common.launcher.cpus
    if common.launcher.gpus and not any(settings[key] for key in ("gpus_per_node", "gpus_per_task", "gres")):
        settings.gpus_per_node = 1
    # The same command gives the same name, and so finds the jobs that it left in the queue.
    settings.name = f"{settings.name}-{compute_digest([str(common.runs_dir), plan.study.name])[:8]}"
    queue = _QueueWatcher(settings.name)

    def launch(jobs: Sequence[Job], failures: dict[str, str]) -> None:
        if queue.has_jobs():
            log.info("Waiting for the Slurm jobs named %s, which are in the queue already.", queue.name)
            queue.wait_until_empty()
        else:
            log.info("Submitting Slurm jobs named %s. Their logs are in %s", queue.name, plugin.log_directory)
            plugin.launch(train_job, jobs, failures)

    default_watcher, SlurmJob.watcher = SlurmJob.watcher, queue
    try:
        yield launch
    except KeyboardInterrupt:
        queue.cancel_jobs()
        raise
    finally:
        SlurmJob.watcher = default_watcher


def train_in_slurm_job(train_job: TrainFunction, job: Job) -> str | None:
    """Call `train_job` under submitit's requeue handler, which raises inside the run if `scontrol` fails."""

    def requeue_job(handler: Callable[..., Any], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except (subprocess.SubprocessError, OSError) as error:
            log.warning("The job was not requeued (%s). It trains on, and its sweep resubmits it.", error)

    for signal_number in (signal.SIGUSR1, signal.SIGUSR2):  # SUBMITIT_PREEMPT_SIGNAL selects one
        if callable(handler := signal.getsignal(signal_number)):
            signal.signal(signal_number, partial(requeue_job, handler))
    return train_job(job)


class _QueueWatcher(SlurmInfoWatcher):
    """Tracks a sweep's jobs with `squeue`.

    submitit's watcher uses `sacct`, and without an accounting database never detects a dead job.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        """Block until all jobs have ended; the plugin would abandon the others when one dies."""
        self.wait_until_empty()
        return "ENDED"

    def has_jobs(self) -> bool:
        listing = self._run_slurm_command("squeue", "--noheader", "--all", "--format=%i")
        if listing.returncode:
            raise OSError(listing.stderr)
        return bool(listing.stdout.strip())

    def wait_until_empty(self) -> None:
        start, error_count = time.monotonic(), 0
        while True:
            try:
                if not self.has_jobs():
                    return
                error_count = 0
            except OSError:
                error_count += 1
                if error_count > MAX_CONSECUTIVE_ERRORS:
                    raise
            time.sleep(min(1 + (time.monotonic() - start) / 20, MAX_POLL_INTERVAL_SECONDS))

    def cancel_jobs(self) -> None:
        if error := self._run_slurm_command("scancel").stderr.strip():
            log.warning("The Slurm jobs named %s may still be queued: %s", self.name, error)

    def _run_slurm_command(self, *command: str) -> subprocess.CompletedProcess[str]:
        selection = ["--user", getpass.getuser(), "--name", self.name]
        return subprocess.run([*command, *selection], capture_output=True, text=True, check=False)
