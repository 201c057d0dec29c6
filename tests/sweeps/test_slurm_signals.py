"""In a Slurm job, submitit alone handles signals. No Slurm command runs: `scontrol requeue` is a mock."""

import signal
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest

pytest.importorskip("submitit")

from submitit import JobEnvironment
from submitit.core.job_environment import SignalHandler

from rsablate.config.command_line import parse_command_line
from rsablate.progress import RunProgress
from rsablate.runs.attempt import attempt_job
from rsablate.runs.job import Placement
from rsablate.studies.launchers.slurm import train_in_slurm_job
from rsablate.studies.plan import make_plan
from rsablate.studies.request import build_request


@pytest.fixture
def preempt_job(tiny_run):
    """Return a function that trains a job, which receives SIGTERM after epoch 1 and SIGUSR2 after epoch 2."""
    argv = [*tiny_run, "launcher=slurm", "epochs=3"]
    [job] = make_plan(build_request(parse_command_line("train", argv))).jobs
    signals = [signal.SIGTERM, signal.SIGUSR2]
    saved_handlers = {number: signal.getsignal(number) for number in signals}

    class SignallingProgress(RunProgress):
        def on_epoch_end(self, row):
            if signals:
                signal.raise_signal(signals.pop(0))

    def preempt_job(requeue):
        environment = SimpleNamespace(global_rank=0, _requeue=requeue, _usr_sig=JobEnvironment._usr_sig)
        handler = SignalHandler(
            environment, None, SimpleNamespace(_timeout_min=240, _timeout_countdown=3, function=None)
        )
        signal.signal(signal.SIGTERM, handler.bypass)
        signal.signal(signal.SIGUSR2, handler.checkpoint_and_try_requeue)
        train_in_slurm_job(
            partial(attempt_job, placement=Placement("cpu", 1), progress=SignallingProgress()), job
        )

    yield job, preempt_job
    for number, handler in saved_handlers.items():
        signal.signal(number, handler)


def test_preempted_job_survives_sigterm_and_is_requeued(preempt_job):
    (job, preempt), requeues = preempt_job, []
    with pytest.raises((SystemExit, KeyboardInterrupt)) as exit_info:
        preempt(requeues.append)
    assert exit_info.type is SystemExit and requeues == [3]
    assert job.directory.read_failure_cause() is None and job.directory.checkpoint_file.exists()


def test_failed_requeue_does_not_fail_the_run(preempt_job):
    def fail_requeue(countdown):
        raise subprocess.CalledProcessError(1, "scontrol requeue")

    job, preempt = preempt_job
    preempt(fail_requeue)
    assert job.directory.read_failure_cause() is None and job.directory.is_finished()
