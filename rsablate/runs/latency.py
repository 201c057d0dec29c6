"""Time the architectures of a study together, when training is over and the device is idle."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from rsablate.config_directories import get_config_directories
from rsablate.runs.attempt import describe_error
from rsablate.runs.latency_records import Timing, find_timing, hash_architecture, write_timing
from rsablate.runs.store import RunDirectory, RunStore
from rsablate.runs.study import Study
from rsablate.training.hardware import configure_process, describe_device, disable_tf32, enable_cudnn_search

if TYPE_CHECKING:
    from rsablate.evaluation.speed import FrameTimer

log = logging.getLogger(__name__)


def measure_missing_latencies(store: RunStore, study: Study, device: str) -> None:
    """Time all architectures of `study` together on `device`, unless one stored timing covers them all."""
    torch_device, results = torch.device(device), []
    directories: dict[str, list[RunDirectory]] = {}
    for directory in map(store.get_run_directory, study.result_ids):
        if directory.is_finished() and (result := directory.read_result()):
            results.append(result)
            directories.setdefault(hash_architecture(result), []).append(directory)
    timing = find_timing(store, results, format_device_name(torch_device))
    timed_keys = timing.speeds.keys() if timing else set()
    if directories.keys() <= timed_keys:
        return
    configure_process(torch_device, None)  # the same set-up whether or not this process has trained
    try:
        with enable_cudnn_search(), disable_tf32():
            # At batch 1 an eager pass on a GPU mostly measures the host, so a CUDA graph is timed too.
            is_timed = _time_architectures(store, directories, timed_keys, torch_device, is_graph=False)
            if is_timed and torch_device.type == "cuda":
                _time_architectures(store, directories, (), torch_device, is_graph=True)
    # A user's module can raise anything, and a missing FPS must not prevent the report.
    except Exception as error:
        log.warning("No FPS for %s: %s", study.name, describe_error(error))


def format_device_name(device: torch.device, *, is_graph: bool = False) -> str:
    """Return the name of `device` with a processor's thread count or a GPU's execution mode."""
    if device.type == "cuda":
        return f"{describe_device(device)}, float32 without TF32, {'CUDA graph' if is_graph else 'eager'}"
    threads = torch.get_num_threads()
    return f"{describe_device(device)}, {threads} thread{'s' * (threads > 1)}"


def _time_architectures(
    store: RunStore,
    directories: Mapping[str, list[RunDirectory]],
    timed_keys: Collection[str],
    device: torch.device,
    *,
    is_graph: bool,
) -> bool:
    """Time `directories`, by architecture key, and return whether any outside `timed_keys` could be timed."""
    from rsablate.evaluation.speed import measure_interleaved_fps

    def create_timers(keys: list[str]) -> dict[str, "FrameTimer"]:
        return {key: timer for key in keys if (timer := _create_timer(directories[key], device, is_graph))}

    # The new ones first, so that a row that can never be timed does not repeat the timing of the others.
    if not (timers := create_timers([key for key in directories if key not in timed_keys])):
        return False
    timers |= create_timers([key for key in directories if key in timed_keys])
    name = format_device_name(device, is_graph=is_graph)
    log.debug("Timing %d architectures on %s.", len(timers), name)
    speeds = dict(zip(timers, measure_interleaved_fps(list(timers.values())), strict=True))
    write_timing(store, Timing.model_validate({"device": name, "speeds": speeds}))
    return True


def _create_timer(
    directories: list[RunDirectory], device: torch.device, is_graph: bool
) -> "FrameTimer | None":
    """Return the timer of the first of `directories`, which share an architecture, that can be timed."""
    from rsablate.evaluation.speed import FrameTimer
    from rsablate.runs.load import open_run
    from rsablate.training.cuda_graphs import CudaGraphs

    for directory in directories:
        try:
            run = open_run(directory.path, get_config_directories())
            record = partial(CudaGraphs().record, warm_up=True) if is_graph else None
            return FrameTimer(run.detector.to(device), run.image_size, record)
        except Exception as error:  # as above
            mode = " as a CUDA graph" if is_graph else ""
            log.warning("No FPS from %s%s: %s", directory.path, mode, describe_error(error))
    return None
