import gc
import json
import shlex
import subprocess
import sys

import pytest

from rsablate.models.detector import Detector


def count_live_detectors():
    return sum(type(instance) is Detector for instance in gc.get_objects())


def test_failing_rows_are_marked_and_only_they_are_retried(sweep_harness, capsys):
    sweep = ["-m", "attention.name=a,b,c,d"]
    faults = {"a": "raise", "b": "exhaust memory", "c": "diverge"}
    fault_files = [sweep_harness.inject_fault(name, fault, epoch=2) for name, fault in faults.items()]
    gc.collect()
    before = count_live_detectors()
    assert sweep_harness.run_train(*sweep) == 1
    output = capsys.readouterr().err
    for cause in ("IndexError: list index out of range", "Out of memory", "Non-finite"):
        assert cause in sweep_harness.read_table()
        assert f"failed: {cause}" in output
    assert "3 of 4 runs failed" in output and "Traceback" not in output
    assert len(sweep_harness.store.list_runs()) == 1
    assert sum("Traceback" in log.read_text() for log in sweep_harness.store.root.glob("*/train.log")) == 3
    gc.collect()
    assert count_live_detectors() == before

    fault_files[0].unlink()
    assert sweep_harness.run_train("attention.name=a") == sweep_harness.run_train("attention.name=d") == 0
    assert "resumes after epoch 1" in capsys.readouterr().err
    assert len(list(sweep_harness.store.root.glob("*/failure.json"))) == 2
    assert sweep_harness.count_completed_epochs("d") == {2: 1, 3: 1}


def test_killed_worker_fails_only_its_own_run(sweep_harness, capsys):
    sweep_harness.inject_fault("a", "die", epoch=2)
    assert (
        sweep_harness.run_train("-m", "attention.name=a,b", "launcher=local", "launcher.runs_per_device=2")
        == 1
    )
    assert "Its process died twice" in sweep_harness.read_table()
    assert "died after 1 epochs. It is launched again" in capsys.readouterr().err
    assert len(sweep_harness.read_steps("a")) == 2
    [survivor] = {pid for *_, pid in sweep_harness.read_steps("b")}
    assert (sweep_harness.count_completed_epochs("b"), len(sweep_harness.store.list_runs())) == (
        {2: 1, 3: 1},
        1,
    )
    sweep_harness.wait_until(lambda: sweep_harness.has_exited(survivor))


def test_failed_write_keeps_the_previous_checkpoint(sweep_harness, capsys):
    resource = pytest.importorskip("resource")
    fault_file = sweep_harness.inject_fault("a", "ctrl-c", epoch=2)
    sweep_harness.run_train()
    fault_file.unlink()
    [checkpoint] = sweep_harness.store.root.glob("*/checkpoint.pt")
    saved = checkpoint.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        assert sweep_harness.run_train() == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in capsys.readouterr().err
    assert checkpoint.read_bytes() == saved and not list(checkpoint.parent.glob("*.partial"))


SMALL_DISK_SCRIPT = """
import contextlib, json, pathlib, sys
from rsablate.train import main

def run_train(*arguments):
    try:
        main([*sys.argv[1:], *arguments])
    except SystemExit as exit_error:
        return exit_error.code
    return 0

filler = pathlib.Path("runs/filler")
with contextlib.suppress(OSError):
    filler.write_bytes(bytes(20_000_000))
codes = [run_train("-m", "seed=0,1"), run_train("-m", "seed=0,1", "reports_dir=runs/reports")]
filler.unlink()
print(json.dumps([*codes, run_train()]))
"""


def test_full_disk_fails_runs_and_retry_succeeds_after_cleanup(sweep_harness):
    """The disk is a small tmpfs that only the command sees."""
    sweep_harness.store.root.mkdir()
    mount = f"mount -t tmpfs -o size=16m tmpfs {shlex.quote(str(sweep_harness.store.root))}"
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("mount namespaces are unavailable")
    command = [*unshare, sys.executable, "-c", SMALL_DISK_SCRIPT, *sweep_harness.arguments]
    completed = subprocess.run(command, cwd=sweep_harness.directory, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    full, full_with_reports, after_cleanup = json.loads(completed.stdout.splitlines()[-1])
    assert (full, full_with_reports, after_cleanup) == (1, 1, 0)
    assert "The disk is full" in sweep_harness.read_table()
