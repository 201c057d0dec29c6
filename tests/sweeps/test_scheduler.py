"""The scheduler, with launchers that fail."""

import logging
import threading
from types import SimpleNamespace

import pytest

from rsablate.config.command_line import parse_command_line
from rsablate.progress import RunProgress, create_progress_bars
from rsablate.studies.plan import make_plan
from rsablate.studies.progress import SweepProgress
from rsablate.studies.request import build_request
from rsablate.studies.scheduler import PROCESS_DIED_MESSAGE, clear_stale_state, run_jobs


@pytest.fixture
def jobs(tiny_run):
    request = build_request(parse_command_line("train", [*tiny_run, "-m", "box_loss=ciou,iou", "seed=0,1"]))
    return make_plan(request).jobs


def run_scheduler(jobs, launch):
    """Return the failures, and the run ids of each launch."""
    failures, launches = {}, []

    def record_launch(batch, causes):
        launches.append([job.id for job in batch])
        assert len(launches) < 20
        launch(batch, causes)

    clear_stale_state(jobs)
    run_jobs(jobs, record_launch, failures)
    return failures, launches


def simulate_death(job, epochs):
    job.directory.path.mkdir(parents=True, exist_ok=True)
    job.directory.mark_running(epochs)


def reject_jobs(jobs, failures):
    raise RuntimeError("sbatch: invalid partition")


def test_a_study_runs_seed_by_seed(jobs):
    assert [job.settings.seed for job in jobs] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("launch", "cause"), [(reject_jobs, "invalid partition"), (lambda *_: None, "no worker")]
)
def test_a_launcher_that_starts_nothing_fails_all_jobs(jobs, launch, cause):
    simulate_death(jobs[0], 1)  # in an earlier command, which must not count as a start
    failures, launches = run_scheduler(jobs, launch)
    assert len(launches) == 2
    assert all(cause in failures[job.id] and cause in job.directory.read_failure_cause() for job in jobs)


def test_a_run_that_dies_is_relaunched_only_while_it_progresses(jobs):
    epoch_counts = iter([1, 2, 5, 5])
    failures, launches = run_scheduler(
        jobs[:1], lambda batch, _: simulate_death(batch[0], next(epoch_counts))
    )
    assert (failures, len(launches)) == ({jobs[0].id: PROCESS_DIED_MESSAGE}, 4)


def test_a_launcher_that_stops_halfway_neither_repeats_nor_fails_the_other_runs(jobs):
    def fail_first_job(batch, failures):
        batch[0].directory.record_failure("its own cause")
        raise RuntimeError("a worker was lost")

    failures, launches = run_scheduler(jobs, fail_first_job)
    assert [len(batch) for batch in launches] == [4, 3, 2, 1]
    assert list(failures.values()) == ["its own cause"] * 4


def test_a_run_that_fails_in_another_process_is_waited_for_and_not_repeated(jobs):
    job, claimed = jobs[0], threading.Event()

    def fail_in_other_process():
        with job.store.claim_run(job.id):
            claimed.set()
            threading.Event().wait(0.3)
            job.directory.record_failure("found by the other")

    threading.Thread(target=fail_in_other_process).start()
    claimed.wait()
    assert run_scheduler([job], reject_jobs) == ({job.id: "found by the other"}, [])


@pytest.fixture
def bars():
    """Progress bars outside a terminal, with a clock that the test sets."""
    bars = create_progress_bars(is_visible=False)
    bars.get_time = lambda: bars.seconds
    bars.seconds = 0
    return bars


def test_sweep_progress_logs_a_time_estimate_that_excludes_failed_runs(jobs, bars, caplog):
    progress = SweepProgress(jobs, {jobs[0].id: "a cause"}, bars)
    with caplog.at_level(logging.INFO):
        progress.refresh_bar()
        assert caplog.messages[-2:] == [f"{jobs[0].name} failed: a cause", "0/4 finished, 1 failed"]
        for bars.seconds, job in ((100, jobs[1]), (200, jobs[2])):
            simulate_death(job, 1)
            progress.refresh_bar()
        assert bars.tasks[0].time_remaining == 400  # 4 epochs remain, at 100 s each
        bars.seconds = 300
        jobs[2].directory.mark_running(2)
        progress.refresh_bar()
        progress.failures[jobs[2].id] = "a failure in scoring"
        progress.refresh_bar()
    assert caplog.messages[-1] == "0/4 finished, 2 failed, 0:05:00 left"


def test_run_progress_logs_a_time_estimate_at_most_once_an_interval(jobs, bars, caplog, monkeypatch):
    monkeypatch.setattr("rsablate.progress.time", SimpleNamespace(monotonic=lambda: bars.seconds))
    progress = RunProgress(bars)
    with caplog.at_level(logging.INFO), progress.track_run(jobs[0], batches_per_epoch=10, completed_epochs=1):
        for bars.seconds in (20, 40, 60):
            progress.on_batch_end()
            progress.on_epoch_end({"epoch": 2, "loss": 0.5, "val_map50": 0.25})
    assert caplog.messages == [f"{jobs[0].name}: epoch 2/2, loss 0.500, val mAP50 0.250, 0:02:40 left"]
