import os
import signal
import sys

import pytest

from rsablate.runs.job import Placement
from rsablate.studies.launchers.local import distribute_runs


def test_every_gpu_gets_a_run_before_any_gets_a_second():
    counts = {"cuda:0": 3, "cuda:1": 1}
    first, second = Placement("cuda:0", 4, 3), Placement("cuda:1", 4, 1)
    assert distribute_runs(counts, max_count=10, core_count=16, threads=None) == [first, second, first, first]
    assert distribute_runs(counts, max_count=2, core_count=16, threads=3) == [
        Placement("cuda:0", 3),
        Placement("cuda:1", 3),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["device=[0,1]"], "launcher=local"),
        (["+trainer.devices=2"], "launcher=local"),
        (["hydra.launcher.n_jobs=2"], "needs launcher=local"),
        (["-m", "hydra.launcher.n_jobs=2"], "needs launcher=local"),
        (["launcher=local", "hydra.launcher.n_job=2"], "Did you mean 'hydra.launcher.n_jobs'"),
        (["launcher=slurm"], "needs `sbatch`"),
    ],
)
def test_invalid_launch_is_rejected_with_a_hint(sweep_harness, capsys, monkeypatch, arguments, message):
    monkeypatch.setenv("PATH", "")
    assert sweep_harness.run_train(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("stop", "concurrency"), [("ctrl-c", 1), ("ctrl-c", 2), ("terminate", 2), ("kill", 2)]
)
def test_local_workers_end_with_their_sweep(sweep_harness, stop, concurrency):
    for name in "ab":
        sweep_harness.inject_fault(name, "pause", epoch=2)
    sweep = sweep_harness.start_process(
        "-m", "attention.name=a,b", "launcher=local", f"launcher.runs_per_device={concurrency}"
    )
    for name in "ab"[:concurrency]:
        sweep_harness.wait_for_epoch(name, 2, sweep)
    process_tree = [child.pid for child in sweep.children(recursive=True)]
    if stop == "ctrl-c":
        os.killpg(sweep.pid, signal.SIGINT)
    else:
        getattr(sweep, stop)()
    output = sweep_harness.wait_for_exit(sweep, -signal.SIGKILL if stop == "kill" else 130)
    sweep_harness.wait_until(lambda: all(map(sweep_harness.has_exited, process_tree)))
    assert stop == "kill" or (
        "run the same command" in output and "Traceback" not in output and "leaked" not in output
    ), output
    assert len(list(sweep_harness.store.root.glob("*/checkpoint.pt"))) == concurrency
