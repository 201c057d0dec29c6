"""Peak memory of a training run: its estimate, and the limit that keeps a run within GPU memory."""

import copy
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor

from rsablate.errors import UserError
from rsablate.losses import Targets
from rsablate.losses.criterion import Criterion
from rsablate.models.detector import Detector
from rsablate.training.hardware import DTYPES, describe_device

GB = 1e9
PROBE_BATCH_SIZE = 2
# Allocator fragmentation, as a factor on the tensors that autograd saves.
FRAGMENTATION_FACTOR = 1.15
# Copies of the largest activation that are live at once in the backward pass, and in validation.
BACKWARD_COPIES, VALIDATION_COPIES = 2, 4
AUGMENTATION_BYTES_PER_PIXEL = 130
# Mixup renders a second image for some samples. Their peak fraction of a batch, as a multiple of the mean.
MIXUP_PEAK_FACTOR = 3.5
# The weights, their average, two gradients, the optimiser's moments and the update's temporaries.
WEIGHT_COPIES = 10
# Library workspaces and one chunk of the assigner.
WORKSPACE_BYTES = 0.5 * GB
# Outside torch's allocator: a process's CUDA context, and what it loads later (kernels, graphs).
CONTEXT_BYTES, LATE_LOADED_BYTES = 0.6 * GB, 0.3 * GB
# Of the memory that the estimate leaves, the fraction that the pixel cache may take.
CACHE_FRACTION = 0.75


@dataclass(frozen=True)
class MemoryEstimate:
    """Peak bytes in torch's allocator, as a linear function of the batch size, without the pixel cache."""

    fixed_bytes: float
    bytes_per_image: float

    def compute_peak_bytes(self, batch_size: int) -> float:
        return self.fixed_bytes + batch_size * self.bytes_per_image

    def find_max_batch_size(self, available_bytes: float) -> int:
        """Return the largest batch size that fits in `available_bytes`; 0 if none does."""
        return max(0, int((available_bytes - self.fixed_bytes) // self.bytes_per_image))


def estimate_memory(
    detector: Detector,
    criterion: Criterion,
    image_size: int,
    precision: str,
    device: torch.device,
    mixup_probability: float = 0,
) -> MemoryEstimate:
    """Estimate a run's peak memory from one forward pass of a copy of `detector` on `device`.

    A CUDA graph's pool is private, so augmentation and validation are added to the step's memory.
    """
    weight_bytes = sum(parameter.nbytes for parameter in detector.parameters())
    try:
        sizes = _measure_saved_tensors(detector, criterion, image_size, DTYPES[precision], device)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"Not even {PROBE_BATCH_SIZE} images of image_size={image_size} fit on "
            f"{describe_device(device)}. Lower image_size, or choose a smaller model."
        ) from error
    step_bytes = FRAGMENTATION_FACTOR * sum(sizes) + BACKWARD_COPIES * max(sizes)
    rendered_images = 1 + min(1, MIXUP_PEAK_FACTOR * mixup_probability)
    side_bytes = max(
        rendered_images * AUGMENTATION_BYTES_PER_PIXEL * image_size**2, VALIDATION_COPIES * max(sizes)
    )
    return MemoryEstimate(WORKSPACE_BYTES + WEIGHT_COPIES * weight_bytes, step_bytes + side_bytes)


def _measure_saved_tensors(
    detector: Detector, criterion: Criterion, image_size: int, dtype: torch.dtype, device: torch.device
) -> list[float]:
    """Return the bytes per image of each activation that autograd saves. None of them is retained."""
    detector = copy.deepcopy(detector).to(device, memory_format=torch.channels_last).train()
    criterion = copy.deepcopy(criterion).to(device)
    weight_shapes = {parameter.shape for parameter in detector.parameters()}
    storages: WeakSet[torch.UntypedStorage] = WeakSet()  # views share one
    sizes: list[float] = []

    def record_size(tensor: Tensor) -> None:
        if tensor.shape not in weight_shapes and (storage := tensor.untyped_storage()) not in storages:
            storages.add(storage)
            sizes.append(storage.nbytes() / PROBE_BATCH_SIZE)

    images = torch.zeros(PROBE_BATCH_SIZE, image_size, image_size, 3, device=device).permute(0, 3, 1, 2)
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    padding = Targets(torch.zeros(1, 4, device=device), zero, zero, zero.bool())
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(record_size, lambda packed: packed),
    ):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            maps = detector(images)
        criterion(maps, padding)
    return sizes


def get_available_bytes(device: torch.device, run_count: int = 1) -> float:
    """Return what torch's allocator may take on the GPU `device` if `run_count` runs share it equally."""
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    usable_bytes = min(
        free_bytes + torch.cuda.memory_reserved(device), total_bytes / run_count - CONTEXT_BYTES
    )
    return max(0, usable_bytes - LATE_LOADED_BYTES)


def limit_allocator(device: torch.device, limit_bytes: float) -> None:
    """Make allocations past `limit_bytes` on the GPU `device` fail.

    Without a limit, the Windows driver moves the excess to host memory, and cuDNN's search for kernels takes
    the memory of the other runs on the GPU.
    """
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info(device)[1], device)


def explain_insufficient_memory(
    estimate: MemoryEstimate, batch_size: int, available_bytes: float
) -> str | None:
    """Return a message with the largest batch size that fits, or None if `batch_size` fits."""
    if (max_batch_size := estimate.find_max_batch_size(available_bytes)) >= batch_size:
        return None
    hint = f"batch_size={max_batch_size} fits" if max_batch_size else "no batch size fits at this image_size"
    return (
        f"batch_size={batch_size} needs about {estimate.compute_peak_bytes(batch_size) / GB:.1f} GB of GPU "
        f"memory and {available_bytes / GB:.1f} GB is available; {hint}."
    )
