"""The doctor command's checks: the devices, and a few training steps as a run would take them."""

import sys
import time
from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

import psutil
import torch

from rsablate.assembly.validation import check_variant
from rsablate.config.settings import Settings
from rsablate.data.dataset import load_dataset
from rsablate.data.views import load_views
from rsablate.errors import UserError
from rsablate.runs.attempt import describe_error
from rsablate.runs.job import Placement
from rsablate.runs.train import build_module
from rsablate.runs.variant import build_variant, estimate_variant_memory
from rsablate.training import hardware, memory
from rsablate.training.memory import GB
from rsablate.training.module import DetectorModule

CPU_IMAGE_SIZE = 320
WARM_UP_SECONDS, TIMED_SECONDS = 1.0, 3.0
SCHEDULE_EPOCHS = 100


class Diagnostic(NamedTuple):
    label: str
    text: str
    is_problem: bool = False


def run_diagnostics(settings: Settings, *, is_default_size: bool) -> Iterator[Diagnostic]:
    """Yield each check's result. With `is_default_size`, a CPU is timed at CPU_IMAGE_SIZE."""
    try:
        yield from _check_devices()
        device = hardware.find_device(settings.device)
        precision = hardware.select_precision(settings.precision, device)
        yield Diagnostic("Device", f"{device} (device={settings.device})")
        yield Diagnostic("Precision", f"{precision} (precision={settings.precision})")
        image_size = CPU_IMAGE_SIZE if is_default_size and device.type == "cpu" else settings.image_size
        resolved = {"precision": precision, "image_size": image_size, "epochs": SCHEDULE_EPOCHS}
        yield from _check_training(settings.model_copy(update=resolved), device)
    except Exception as error:  # a broken driver or build can fail in any way, and that is the result
        text = str(error) if isinstance(error, UserError) else describe_error(error)
        yield Diagnostic("Training", text, is_problem=True)


def _check_devices() -> Iterator[Diagnostic]:
    cpu_name = hardware.describe_device(torch.device("cpu"))
    yield Diagnostic(
        "CPU",
        f"{cpu_name}, {torch.backends.cpu.get_cpu_capability()}, {psutil.cpu_count()} logical cores, "
        f"{psutil.virtual_memory().total / GB:.0f} GB of memory",
    )
    driver_version = next((gpu.driver_version for gpu in hardware.query_nvidia_gpus()), "not found")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield Diagnostic("torch build", f"{torch.__version__}, {build}; NVIDIA driver {driver_version}")
    if not torch.cuda.is_available():
        explanation = hardware.explain_unused_gpu()
        yield Diagnostic("GPU", explanation or "none", is_problem=explanation is not None)
        return
    yield Diagnostic("cuDNN", str(torch.backends.cudnn.version()))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        problem = hardware.explain_missing_kernels(torch.device("cuda", index))
        yield Diagnostic(
            f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / GB:.1f} GB"
        )
        # For the selected device, `find_device` raises this as an error.
        yield Diagnostic("Kernels", problem or "this torch has kernels for it")


def _check_training(settings: Settings, device: torch.device) -> Iterator[Diagnostic]:
    hardware.configure_process(device, settings.threads)
    preset = settings.choices["preset"]
    yield Diagnostic(
        "Workload",
        f"{settings.choices['model'] if preset == 'none' else preset}, batch_size={settings.batch_size}, "
        f"image_size={settings.image_size}, threads={torch.get_num_threads()}",
    )
    dataset = load_dataset(settings.data)
    views = load_views(dataset, dataset.scored_split, settings.image_size)  # smaller than the training split
    variant = build_variant(settings, dataset.class_names, views)
    capture_blockers = check_variant(variant.detector, variant.criterion, settings.image_size)
    if device.type == "cuda":
        memory.limit_allocator(device, available_bytes := memory.get_available_bytes(device))
        estimate = estimate_variant_memory(variant, settings, device)
        if problem := memory.explain_insufficient_memory(estimate, settings.batch_size, available_bytes):
            raise UserError(problem)

    module = build_module(settings, variant, views, Placement(str(device)))
    module.on_train_start()
    _measure_throughput(module, WARM_UP_SECONDS)
    images_per_second = _measure_throughput(module, TIMED_SECONDS)
    module.close_epoch()  # raises for a non-finite loss
    yield _describe_capture(module, capture_blockers)
    yield Diagnostic("Throughput", f"{images_per_second:,.1f} images a second")
    peak = f"{_get_peak_host_bytes() / GB:.1f} GB on the host"
    if device.type == "cuda":
        estimated_bytes = estimate.compute_peak_bytes(settings.batch_size)
        peak = (
            f"{torch.cuda.max_memory_reserved() / GB:.1f} GB on the GPU "
            f"(estimated {estimated_bytes / GB:.1f}, available {available_bytes / GB:.1f}), {peak}"
        )
    yield Diagnostic("Peak memory", peak)


def _measure_throughput(module: DetectorModule, seconds: float) -> float:
    """Train for about `seconds`, and return the images a second."""
    start_time, image_count = time.perf_counter(), 0
    for images, targets in chain.from_iterable(repeat(module.batches)):
        module.batches.next_epoch = 0  # stay in the mosaic phase
        module.captured.run(module.step.accumulate_gradient, images, *targets)
        module.captured.run(module.step.update_weights, module.rates[-1])
        image_count += len(images)
        if time.perf_counter() - start_time > seconds:
            break
    if module.rates.is_cuda:
        torch.cuda.synchronize()
    return image_count / (time.perf_counter() - start_time)


def _describe_capture(module: DetectorModule, capture_blockers: list[str]) -> Diagnostic:
    label, captured = "CUDA graph", module.captured
    if not module.rates.is_cuda:
        return Diagnostic(label, "not used on a CPU")
    if captured.failure or capture_blockers:
        reason = captured.failure or "; ".join(capture_blockers)
        return Diagnostic(label, f"training would be eager, and slower: {reason}", is_problem=True)
    if not (checks := captured.checks.values()):
        reason = "cuda_graphs=false" if captured.recorder is None else "every step overflowed"
        return Diagnostic(label, f"not used ({reason})", is_problem=captured.recorder is not None)
    return Diagnostic(
        label,
        f"a captured step matches an eager one "
        f"(difference {max(check.replay_error for check in checks):.1e}; "
        f"between two eager steps {max(check.eager_error for check in checks):.1e})",
    )


def _get_peak_host_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
