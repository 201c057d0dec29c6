"""Device and precision selection, and the process-wide settings for them."""

import ctypes
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rsablate.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LINUX_CPU_INFO = Path("/proc/cpuinfo")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
RETAINED_HEAP_BYTES = 2**31 - 1
NVIDIA_SMI_TIMEOUT_SECONDS = 10

type Capability = tuple[int, int]
TURING, AMPERE, BLACKWELL = (7, 5), (8, 0), (10, 0)
CUDA_13_MIN_DRIVER = 580


class NvidiaGpu(NamedTuple):
    """A GPU as the driver reports it, whether or not torch can use it."""

    name: str
    capability: Capability
    driver_version: str


def find_device(requested: str) -> torch.device:
    """Resolve the `device` key. Raises UserError for a GPU that is absent or that this torch cannot run."""
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(requested.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        choices = ", ".join(["auto", "cpu", *(f"cuda:{number}" for number in range(count))])
        message = f"device={requested}: PyTorch sees {count} CUDA devices. Valid choices: {choices}."
        raise UserError(" ".join(filter(None, [message, explain_unused_gpu()])))
    device = torch.device("cuda", index)
    if problem := explain_missing_kernels(device):
        raise UserError(f"{problem}\nOr set device=cpu.")
    return device


def has_kernels(capability: Capability, architectures: Sequence[str]) -> bool:
    """Whether a torch build for `architectures` (`sm_86`, `compute_120`) runs on a GPU of `capability`.

    Machine code runs on later GPUs of the same major version, and PTX (`compute_`) on all later GPUs.
    """
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def explain_missing_kernels(device: torch.device) -> str | None:
    """Return a message with the install command if this torch has no kernels for the GPU `device`."""
    capability, architectures = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if torch.version.hip or has_kernels(capability, architectures):
        return None
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
        f"(sm_{capability[0]}{capability[1]}); it is built for {', '.join(architectures)}. "
        f"Install a build that has them:\n  {format_install_command(capability)}"
    )


def explain_unused_gpu() -> str | None:
    """Return a message with the cause and the fix if this machine has an NVIDIA GPU that torch cannot see."""
    if torch.cuda.is_available() or not (gpus := query_nvidia_gpus()):
        return None
    gpu = gpus[0]
    command = format_install_command(gpu.capability, gpu.driver_version)
    if torch.version.cuda is None:
        return (
            f"This machine has an {gpu.name}, but torch {torch.__version__} is a CPU-only build. "
            f"To use the GPU, run:\n  {command}"
        )
    return (
        f"This machine has an {gpu.name}, but torch {torch.__version__} (CUDA {torch.version.cuda}) sees no "
        f"GPU. Check CUDA_VISIBLE_DEVICES, then update the driver ({gpu.driver_version}) or run:\n  {command}"
    )


def format_install_command(capability: Capability, driver_version: str | None = None) -> str:
    """Return the pip command for a torch build that supports a GPU of `capability` and its driver."""
    is_old_driver = driver_version is not None and int(driver_version.partition(".")[0]) < CUDA_13_MIN_DRIVER
    build = "cu126" if capability < TURING or (is_old_driver and capability < BLACKWELL) else "cu130"
    index_url = f"https://download.pytorch.org/whl/{build}"
    return f"pip install --force-reinstall torch torchvision --index-url {index_url}"


def query_nvidia_gpus() -> list[NvidiaGpu]:
    """List the GPUs that `nvidia-smi` reports; empty if there is no working driver."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, errors="replace", timeout=NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [
        NvidiaGpu(f"NVIDIA {name}", (int(major), int(minor)), driver_version)
        for name, major, minor, driver_version in re.findall(
            r"^(?:NVIDIA )?(.+), (\d+)\.(\d), ([\d.]+)$", output, re.MULTILINE
        )
    ]


def select_precision(requested: str, device: torch.device) -> str:
    """Resolve the `precision` key for `device`. Raises UserError for bf16 on a GPU before Ampere."""
    if device.type == "cpu":
        automatic = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    elif torch.cuda.get_device_capability(device) >= AMPERE:
        automatic = "bf16"
    elif requested == "bf16":
        raise UserError(
            f"precision=bf16 needs an Ampere (RTX 30, A100) or newer GPU; {describe_device(device)} would "
            "emulate it, slower than fp32. Use precision=fp16."
        )
    else:
        automatic = "fp16"
    return automatic if requested == "auto" else requested


def select_scoring_precision(training_precision: str, device: torch.device) -> str:
    """Return `training_precision` if `device` computes in it natively, else fp32."""
    native = {select_precision("auto", device), *(["fp16"] if device.type == "cuda" else [])}
    return training_precision if training_precision in native else "fp32"


def describe_device(device: torch.device) -> str:
    """Return the model name of the GPU or processor."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = LINUX_CPU_INFO.read_text(encoding="utf-8") if LINUX_CPU_INFO.exists() else ""
    model = re.search(r"^model name\s*: (.+)", cpu_info, re.MULTILINE)
    return model[1] if model else platform.processor() or platform.machine()


def configure_process(device: torch.device, threads: int | None) -> None:
    """Configure this process for `device`, with `threads` CPU threads (None keeps torch's default)."""
    if threads:
        torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif platform.libc_ver()[0] == "glibc":
        # By default every large tensor gets fresh pages, and each step faults them all in again.
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, RETAINED_HEAP_BYTES)


@contextmanager
def _set_backend_flag(backend: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, previous)


@contextmanager
def enable_cudnn_search() -> Iterator[None]:
    """Let cuDNN time its kernels for each new shape. That takes seconds, so it suits repeated shapes only."""
    with _set_backend_flag(torch.backends.cudnn, "benchmark", True):
        yield


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 convolutions in float32; by default, Ampere and newer GPUs round them to TF32."""
    with _set_backend_flag(torch.backends.cudnn.conv, "fp32_precision", "ieee"):  # type: ignore[attr-defined]
        yield
