import csv
import os
import signal

import psutil
import pytest

pytestmark = pytest.mark.cluster

SWEEP = ["-m", "attention.name=a,b", "box_loss=wiou"]
ON_CPUS = ["launcher.gpus=0", "launcher.cpus=1"]
TIMING_COLUMNS = ("fps", "seconds", "minutes", "per_second", "device")


def read_table_without_timings(sweep_harness, reports_dir):
    rows = csv.DictReader(sweep_harness.read_table("table.csv", reports_dir).splitlines())
    return [
        {key: cell for key, cell in row.items() if not any(map(key.count, TIMING_COLUMNS))} for row in rows
    ]


def assert_same_as_serial(sweep_harness):
    directories = [
        f"runs_dir={sweep_harness.directory / 'serial'}",
        f"reports_dir={sweep_harness.directory / 'serial-reports'}",
    ]
    assert sweep_harness.run_train(*SWEEP, *directories) == 0
    assert len(
        sweep_harness.read_outcomes()
    ) == 2 and sweep_harness.read_outcomes() == sweep_harness.read_outcomes("serial")
    assert read_table_without_timings(sweep_harness, "reports") == read_table_without_timings(
        sweep_harness, "serial-reports"
    )


def test_local_gives_the_serial_table(sweep_harness):
    assert sweep_harness.run_train(*SWEEP, "launcher=local") == 0
    assert os.getpid() not in {pid for *_, pid in sweep_harness.read_steps("a")}
    assert_same_as_serial(sweep_harness)


def test_ray_gives_the_serial_table_though_a_worker_dies(sweep_harness, ray):
    pause_files = [sweep_harness.inject_fault(name, "pause", epoch=2) for name in "ab"]
    sweep = sweep_harness.start_process(*SWEEP, "launcher=ray", *ON_CPUS, env=ray)
    workers = [psutil.Process(sweep_harness.wait_for_epoch(name, 2, sweep)) for name in "ab"]
    assert len({worker.ppid() for worker in workers}) == 2  # one on each node
    workers[0].kill()
    for pause_file in pause_files:
        pause_file.unlink()
    assert "died after 1 epochs" in sweep_harness.wait_for_exit(sweep)
    assert {pid for *_, pid in sweep_harness.read_steps("b")} == {workers[1].pid}
    assert sweep_harness.count_completed_epochs("a") == {2: 1, 3: 1}
    assert_same_as_serial(sweep_harness)


def test_ray_rejects_a_run_that_fits_no_node_and_stops_its_tasks_with_the_sweep(sweep_harness, ray):
    rejected = sweep_harness.start_process("launcher=ray", "device=auto", env=ray)
    assert "No Ray node has the capacity for launcher.gpus=1" in sweep_harness.wait_for_exit(rejected, 2)

    sweep_harness.inject_fault("a", "pause", epoch=2)
    sweep = sweep_harness.start_process("launcher=ray", *ON_CPUS, env=ray)
    worker = sweep_harness.wait_for_epoch("a", 2, sweep)
    sweep.terminate()
    output = sweep_harness.wait_for_exit(sweep, 130)
    assert "run the same command" in output and "Traceback" not in output, output
    sweep_harness.wait_until(lambda: sweep_harness.has_exited(worker))


def test_slurm_gives_the_serial_table_though_one_job_is_preempted_and_one_dies(sweep_harness, slurm):
    pause_files = [sweep_harness.inject_fault(name, "pause", epoch=2) for name in "ab"]
    sweep = sweep_harness.start_process(*SWEEP, "launcher=slurm", *ON_CPUS, env=slurm.env)
    preempted, dying = (sweep_harness.wait_for_epoch(name, 2, sweep) for name in "ab")
    job = min(slurm.list_jobs())
    # Slurm's warning before a pre-emption or the time limit
    slurm.run_command("scancel", "--signal=USR2", job)
    psutil.Process(dying).kill()
    sweep_harness.wait_until(lambda: slurm.list_jobs("PENDING") == [job])
    assert sweep_harness.has_exited(preempted)
    for pause_file in pause_files:
        pause_file.unlink()
    # Slurm would otherwise delay it for two minutes
    slurm.run_command("scontrol", "update", f"JobId={job}", "StartTime=now")

    output = sweep_harness.wait_for_exit(sweep)
    assert "name=b seed=0: its process died" in output and "name=a seed=0: its process died" not in output
    assert all("resumes after epoch 1" in run.log_file.read_text() for run in sweep_harness.store.list_runs())
    assert_same_as_serial(sweep_harness)


def test_slurm_jobs_outlive_a_killed_command_and_are_cancelled_by_ctrl_c(sweep_harness, slurm):
    sweep_harness.inject_fault("a", "pause", epoch=2)
    command = [*SWEEP, "launcher=slurm", "launcher.gpus=0", "launcher.cpus=2"]  # so the second job is queued
    killed = sweep_harness.start_process(*command, env=slurm.env)
    sweep_harness.wait_for_epoch("a", 2, killed)
    killed.kill()
    jobs = slurm.list_jobs()

    sweep = sweep_harness.start_process(*command, env=slurm.env)
    sweep_harness.wait_until(
        lambda: "in the queue already" in sweep.log.read_text() or sweep.poll() is not None
    )
    assert len(jobs) == 2 and slurm.list_jobs() == jobs
    os.killpg(sweep.pid, signal.SIGINT)
    output = sweep_harness.wait_for_exit(sweep, 130)
    assert "run the same command" in output and "Traceback" not in output, output
    sweep_harness.wait_until(lambda: not slurm.list_jobs())
    assert not sweep_harness.read_steps("b")
