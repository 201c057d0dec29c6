"""Run commands as a user would, and watch their time and memory from outside."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path

import psutil

POLL_SECONDS = 0.02
MEMORY_SECONDS = 0.5


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_bytes: int  # resident, summed over all the processes
    finished: bool


def build_module_command(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def measure_commands(
    commands: Sequence[Sequence[str]],
    log: Path,
    *,
    concurrency: int = 1,
    timeout: float = inf,
    environment: Mapping[str, str] | None = None,
) -> Usage:
    """Whatever still runs after `timeout` seconds is killed."""
    pending, running = list(commands), list[subprocess.Popen[bytes]]()
    start, peak, sampled = time.perf_counter(), 0, 0.0
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        try:
            while (pending or running) and (now := time.perf_counter()) - start < timeout:
                while pending and len(running) < concurrency:
                    env = {**os.environ, **(environment or {})}
                    running.append(subprocess.Popen(pending.pop(0), stdout=output, stderr=output, env=env))
                if now - sampled > MEMORY_SECONDS:
                    peak, sampled = max(peak, _get_resident_bytes()), now
                time.sleep(POLL_SECONDS)
                if any(process.poll() for process in running):
                    raise RuntimeError(f"A command failed; see {log}")
                running = [process for process in running if process.returncode != 0]
        finally:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
    return Usage(time.perf_counter() - start, peak, finished=not pending and not running)


def _get_resident_bytes() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total
