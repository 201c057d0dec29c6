import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from rsablate import train
from rsablate.runs.store import RunStore

TIMEOUT_SECONDS = 300
STEPS_PER_EPOCH = 3


class SweepHarness:
    """Runs train commands on tiny data with `modules/fault_injector.py`, and reads their results."""

    def __init__(self, arguments, modules, directory):
        self.modules_directory, self.directory, self.processes = modules, directory, []
        self.arguments = ["--config-dir", str(modules), *arguments, "attention=fault_injector", "epochs=3"]
        # Epochs this short would otherwise be checkpointed only occasionally.
        self.arguments.append("callbacks.checkpoint.max_time_fraction=inf")
        self.store = RunStore(directory / "runs")
        for path in [*modules.glob("*.fault"), *modules.glob("steps.log")]:
            path.unlink()

    def run_train(self, *arguments):
        """Run the command in this process, and return its exit status."""
        torch.manual_seed(0)  # otherwise the memory estimate's forward pass is logged as a training step
        try:
            train.main([*self.arguments, *arguments])
        except SystemExit as exit_error:
            return exit_error.code
        return 0

    def start_process(self, *arguments, prefix=(), env=None):
        """Start the command in a new session. Its output is written to `process.log`."""
        log = self.directory / f"command-{len(self.processes)}.log"
        command = [*prefix, sys.executable, "-m", "rsablate.train", *self.arguments, *arguments]
        with log.open("wb") as output:
            process = psutil.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, cwd=self.directory, start_new_session=True,
                env={**os.environ, **(env or {})},
            )  # fmt: skip
        process.log = log
        self.processes.append(process)
        return process

    def wait_for_exit(self, process, expected_status=0):
        """Return the output of `process`."""
        assert process.wait(TIMEOUT_SECONDS) == expected_status, process.log.read_text(encoding="utf-8")
        return process.log.read_text(encoding="utf-8")

    def inject_fault(self, name, fault, epoch):
        """Trigger `fault` in module `name` at `epoch` (2 or later) until the returned file is deleted."""
        path = self.modules_directory / f"{name}.{epoch}.fault"
        path.write_text(fault)
        return path

    def read_steps(self, name):
        """Return (seed, epoch, pid) of each step that started after the first epoch."""
        path = self.modules_directory / "steps.log"
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(step[1:]) for step in map(json.loads, lines) if step[0] == name]

    def count_completed_epochs(self, name):
        epochs = [epoch for _, epoch, _ in self.read_steps(name)]
        return {epoch: epochs.count(epoch) // STEPS_PER_EPOCH for epoch in sorted(set(epochs))}

    def wait_for_epoch(self, name, epoch, process):
        """Wait until module `name` starts `epoch`, and return the pid of the process that trains it."""

        def list_pids():
            assert process.poll() is None, process.log.read_text(encoding="utf-8")
            return [pid for _, step_epoch, pid in self.read_steps(name) if step_epoch == epoch]

        return self.wait_until(list_pids)[0]

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (outcome := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return outcome

    @staticmethod
    def has_exited(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    def read_outcomes(self, runs_dir="runs"):
        """Return metrics, losses and weights by run id. Tiny runs score about 0, so weights matter most."""
        return {
            run.path.name: (
                run.read_result().metrics,
                [line.split(",")[:2] for line in run.curve_file.read_text().splitlines()],
                {name: value.numpy().tobytes() for name, value in torch.load(run.weights_file).items()},
            )
            for run in RunStore(self.directory / runs_dir).list_runs()
        }

    def read_table(self, name="table.md", reports_dir="reports"):
        [path] = (self.directory / reports_dir).glob(f"*/{name}")
        return path.read_text(encoding="utf-8-sig")

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                for descendant in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
                process.wait()


@pytest.fixture(scope="session")
def modules_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("user") / "my modules"
    return shutil.copytree(Path(__file__).with_name("modules"), directory)


@pytest.fixture
def sweep_harness(tiny_run, modules_directory, tmp_path):
    sweep_harness = SweepHarness(tiny_run, modules_directory, tmp_path)
    yield sweep_harness
    sweep_harness.close()
