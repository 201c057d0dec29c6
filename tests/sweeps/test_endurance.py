"""Run with -s to see the measurements."""

import random
import signal
import time

import psutil
import pytest

pytestmark = pytest.mark.slow


def test_sweep_killed_ten_times_matches_an_uninterrupted_sweep(sweep_harness):
    sweep = ["-m", "attention.name=a,b", "box_loss=wiou", "seed=0,1", "epochs=8"]

    def count_started_epochs():
        return len(
            {(name, seed, epoch) for name in "ab" for seed, epoch, _ in sweep_harness.read_steps(name)}
        )

    # Each kill follows a random epoch by a random delay. Uniform times would mostly fall in the imports.
    generator = random.Random(0)
    for epoch in sorted(generator.sample(range(1, 4 * 7 + 1), 10)):
        process = sweep_harness.start_process(*sweep)
        sweep_harness.wait_until(
            lambda at=epoch, log=process.log: "Plan:" in log.read_text() and count_started_epochs() >= at
        )
        kill_cpu_seconds = sum(process.cpu_times()[:2]) + generator.uniform(0, 0.4)
        while process.poll() is None and sum(process.cpu_times()[:2]) < kill_cpu_seconds:
            time.sleep(0.005)
        process.kill()
        sweep_harness.wait_for_exit(process, -signal.SIGKILL)
        print(f"Killed after {len(sweep_harness.store.list_runs())} runs, in epoch {count_started_epochs()}.")
    assert sweep_harness.run_train(*sweep) == 0
    logs = "".join(log.read_text() for log in sweep_harness.store.root.glob("*/train.log"))
    assert logs.count("resumes after epoch") >= 3
    assert not list(sweep_harness.store.root.glob("*/.*.partial")) + list(
        sweep_harness.store.root.glob("*/checkpoint.pt")
    )

    assert sweep_harness.run_train(*sweep, f"runs_dir={sweep_harness.directory / 'uninterrupted'}") == 0
    assert len(
        sweep_harness.read_outcomes()
    ) == 4 and sweep_harness.read_outcomes() == sweep_harness.read_outcomes("uninterrupted")


def test_memory_stays_flat_over_24_runs_and_repeating_them_trains_nothing(sweep_harness, monkeypatch):
    from rsablate.studies.launchers import serial

    attempt, megabytes = serial.attempt, []

    def attempt_and_measure(*arguments):
        cause = attempt(*arguments)
        megabytes.append(psutil.Process().memory_info().rss / 2**20)
        return cause

    monkeypatch.setattr(serial, "attempt", attempt_and_measure)
    # At YOLOv8n's own width, each leaked run would retain tens of MB.
    sweep_harness.arguments = [text for text in sweep_harness.arguments if not text.startswith("model.")]
    sweep = ["-m", "attention.name=a,b,c,d", "seed=0,1,2,3,4,5", "epochs=2", "batch_size=12"]
    assert sweep_harness.run_train(*sweep) == 0
    print("Resident MB after each run:", [round(size) for size in megabytes])
    assert len(megabytes) == 24 and max(megabytes[-4:]) < max(megabytes[4:8]) + 80

    modified_times = {path: path.stat().st_mtime_ns for path in sweep_harness.store.root.glob("[!.]*/*")}
    start, before = time.monotonic(), sum(psutil.Process().cpu_times()[2:4])
    assert "24 already stored, 0 to train" in sweep_harness.wait_for_exit(sweep_harness.start_process(*sweep))
    seconds = time.monotonic() - start, sum(psutil.Process().cpu_times()[2:4]) - before
    print("Repeated in {:.1f} s, {:.1f} s of CPU time.".format(*seconds))
    assert modified_times == {
        path: path.stat().st_mtime_ns for path in sweep_harness.store.root.glob("[!.]*/*")
    }
