"""Concurrent runs on this machine, through Hydra's joblib plugin."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import joblib
import psutil
import torch
from hydra.core.utils import env_override
from joblib.externals.loky import get_reusable_executor

from rsablate.progress import RunProgress
from rsablate.runs.job import Launch, Placement
from rsablate.studies.launchers.plugin import LauncherPlugin
from rsablate.studies.launchers.worker import stop_child_process, train_in_child_process
from rsablate.studies.plan import Plan
from rsablate.studies.preflight import check_rows_fit, estimate_unfinished_rows
from rsablate.studies.request import Request
from rsablate.training.hardware import describe_device, find_device, select_precision
from rsablate.training.memory import CONTEXT_BYTES, GB, LATE_LOADED_BYTES, get_available_bytes

log = logging.getLogger(__name__)

# Processes time-slice a GPU, so a second run only fills the time that the first spends on the host.
MAX_RUNS_PER_GPU = 2
CORES_PER_CPU_RUN = 4
GPU_PROCESS_BYTES, CPU_PROCESS_BYTES = CONTEXT_BYTES + LATE_LOADED_BYTES, 1 * GB


@contextmanager
def open_launcher(request: Request, plan: Plan, progress: RunProgress) -> Iterator[Launch]:
    plugin = LauncherPlugin(request)
    placements = plan_placements(plan, plugin.settings.n_jobs if plugin.settings.n_jobs > 0 else None)
    plugin.settings.n_jobs = len(placements)
    devices = ", ".join(dict.fromkeys(placement.device for placement in placements))
    log.info("Training %d at a time on %s, threads=%d each.", len(placements), devices, placements[0].threads)
    # loky's resource tracker deletes the semaphores of killed workers, and would warn of each as a leak.
    warning_filters = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"]))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as lease_directory,
        env_override({"PYTHONWARNINGS": warning_filters}),
    ):
        train_job = partial(train_in_child_process, os.getpid(), Path(lease_directory), placements)
        try:
            yield partial(plugin.launch, train_job)
        finally:
            # joblib keeps idle workers for minutes, and their children would hold GPU memory.
            get_reusable_executor(reuse=True).shutdown(kill_workers=True)
            stop_child_process()


def plan_placements(plan: Plan, max_workers: int | None) -> list[Placement]:
    """Return one placement for each concurrent run, in the order in which they are leased."""
    settings, cores = plan.jobs[0].settings, joblib.cpu_count()
    devices = _list_devices(settings.device)
    is_cpu = devices == ["cpu"]
    if is_cpu:
        available_bytes = {"cpu": float(psutil.virtual_memory().available)}
        process_bytes, max_count = CPU_PROCESS_BYTES, max(2, cores // CORES_PER_CPU_RUN)
    else:
        available_bytes = {device: get_available_bytes(torch.device(device)) for device in devices}
        process_bytes, max_count = GPU_PROCESS_BYTES, MAX_RUNS_PER_GPU

    if count := settings.launcher.runs_per_device or (max_workers and -(-max_workers // len(devices))):
        counts = dict.fromkeys(devices, count)
    else:
        rows = estimate_unfinished_rows(plan, torch.device(devices[0]))
        peak_bytes = max(
            (estimate.compute_peak_bytes(row.batch_size) for _, row, estimate in rows), default=0
        )
        max_count = min(max_count, cores // len(devices))
        counts = {
            device: max(1, min(int(available_bytes[device] // (peak_bytes + process_bytes)), max_count))
            for device in devices
        }
    placements = distribute_runs(
        counts, min(max_workers or len(plan.jobs), len(plan.jobs)), cores, settings.threads
    )
    if is_cpu:
        return placements
    placements = [
        replace(
            placement,
            max_gpu_bytes=max(
                0, available_bytes[placement.device] / placement.runs_on_device - process_bytes
            ),
        )
        for placement in placements
    ]
    _check_gpu_placements(plan, placements)
    return placements


def _check_gpu_placements(plan: Plan, placements: list[Placement]) -> None:
    """Any run can get any placement, so every row must be valid on each of them."""
    for placement, jobs in product(placements, plan.rows):
        select_precision(jobs[0].settings.precision, find_device(placement.device))
    smallest = min(placements, key=lambda placement: placement.max_gpu_bytes)
    device = torch.device(smallest.device)
    name = f"{describe_device(device)} with launcher.runs_per_device={smallest.runs_on_device}"
    check_rows_fit(estimate_unfinished_rows(plan, device), smallest.max_gpu_bytes, name)


def distribute_runs(
    counts: dict[str, int], max_count: int, core_count: int, threads: int | None
) -> list[Placement]:
    """Assign concurrent runs to devices in round-robin order.

    Args:
        counts: The maximum number of runs on each device.
        max_count: The maximum number of runs on all devices. Callers count stored runs too, so that a
            resumed study keeps its thread count.
        core_count: The CPU cores that the runs divide, if `threads` is None.
        threads: The CPU threads of each run.
    """
    slots = [device for index in range(max(counts.values())) for device in counts if index < counts[device]]
    slots = slots[:max_count]
    threads = threads or max(1, core_count // len(slots))
    return [Placement(device, threads, slots.count(device)) for device in slots]


def _list_devices(requested: str) -> list[str]:
    device = find_device(requested)
    if device.type == "cpu" or ":" in requested:
        return [str(device)]
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
