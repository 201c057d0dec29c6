"""Augmented batches on the training device. They depend on the seed and the epoch, never on the model."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsablate.data.augment.plan import BatchPlan, draw_epoch_order, plan_batch
from rsablate.data.augment.render import copy_to_device, paste_mosaics, render_on_device, render_on_host
from rsablate.data.views import Views
from rsablate.losses import Targets
from rsablate.training.recipe import Recipe

MIN_BOX_CAPACITY = 128
UPLOAD_CHUNK_SIZE = 64
MAX_QUEUED_BATCHES = 2


class Batch(NamedTuple):
    images: Tensor  # (B, 3, S, S) in 0..1, channels last
    targets: Targets


class Batches:
    """Each iteration yields the next epoch. Renders on the host, for training on a CPU."""

    resident_pixels: Tensor | None = None

    def __init__(self, views: Views, recipe: Recipe, *, batch_size: int, epochs: int, seed: int) -> None:
        self.views, self.recipe = views, recipe
        self.batch_size, self.epochs, self.seed = batch_size, epochs, seed
        self.pixels = np.asarray(views.pixels)  # slicing an ndarray is faster than slicing a memmap
        self.next_epoch = 0

    def __len__(self) -> int:
        return -(-len(self.views) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        epoch = self.next_epoch
        self.next_epoch += 1
        yield from self._render_batches(self.plan_epoch(epoch))

    def release_pixels(self) -> None:
        """Free the GPU's copy of the pixel cache, if there is one. Later batches are streamed."""
        self.resident_pixels = None

    def plan_epoch(self, epoch: int) -> Iterator[BatchPlan]:
        """Yield the random draws of each batch of `epoch`, counted from 0."""
        settings = self.recipe.get_augmentation(epoch, self.epochs)
        for number, primary_view_indices in enumerate(
            draw_epoch_order(len(self.views), self.batch_size, self.seed, epoch), 1
        ):
            yield plan_batch(
                self.views, primary_view_indices, settings, np.random.default_rng([self.seed, epoch, number])
            )

    def _render_batches(self, plans: Iterator[BatchPlan]) -> Iterator[Batch]:
        for plan in plans:
            canvases = np.empty(self._get_canvas_shape(plan), np.uint8)
            paste_mosaics(canvases, self.pixels, self.views.sizes, plan.mosaics)
            targets = pad_targets(plan, max(1, len(plan.boxes)), torch.device("cpu"))
            yield Batch(render_on_host(canvases, plan), targets)

    def _get_canvas_shape(self, plan: BatchPlan) -> tuple[int, int, int, int]:
        return len(plan.mosaics.sources), 2 * self.views.side, 2 * self.views.side, 3


class DeviceBatches(Batches):
    """Renders on a GPU, from a cache that is `resident` there or else streamed one batch ahead."""

    def __init__(
        self, views: Views, recipe: Recipe, *, device: torch.device, resident: bool, **run: int
    ) -> None:
        super().__init__(views, recipe, **run)
        self.device = device
        self.resident_pixels = self._upload_cache() if resident else None

    def _render_batches(self, plans: Iterator[BatchPlan]) -> Iterator[Batch]:
        prepared = (
            self._stream_canvases(plans) if self.resident_pixels is None else map(self._build_canvases, plans)
        )
        for plan, canvases in prepared:
            images = render_on_device(canvases.to(self.device, non_blocking=True), plan)
            yield Batch(images, pad_targets(plan, compute_box_capacity(len(plan.boxes)), self.device))

    def _stream_canvases(self, plans: Iterator[BatchPlan]) -> Iterator[tuple[BatchPlan, Tensor]]:
        with ThreadPoolExecutor(1) as reader:
            future = reader.submit(self._build_canvases, next(plans))
            queued: deque[torch.cuda.Event] = deque()
            for plan in plans:
                next_future = reader.submit(self._build_canvases, plan)
                yield future.result()
                if self.device.type == "cuda":  # every batch that the device has yet to take pins host memory
                    queued.append(torch.cuda.current_stream(self.device).record_event())
                    if len(queued) > MAX_QUEUED_BATCHES:
                        queued.popleft().synchronize()
                future = next_future
            yield future.result()

    def _build_canvases(self, plan: BatchPlan) -> tuple[BatchPlan, Tensor]:
        shape = self._get_canvas_shape(plan)
        if self.resident_pixels is None:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                canvases = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            paste_mosaics(canvases.numpy(), self.pixels, self.views.sizes, plan.mosaics)
        else:
            canvases = self.resident_pixels.new_empty(shape)
            paste_mosaics(canvases, self.resident_pixels, self.views.sizes, plan.mosaics)
        return plan, canvases

    def _upload_cache(self) -> Tensor:
        pixels = torch.empty(self.pixels.shape, dtype=torch.uint8, device=self.device)
        for start in range(0, len(pixels), UPLOAD_CHUNK_SIZE):
            pixels[start : start + UPLOAD_CHUNK_SIZE] = torch.tensor(
                self.pixels[start : start + UPLOAD_CHUNK_SIZE]
            )
        return pixels


def compute_box_capacity(box_count: int) -> int:
    """Return the capacity for `box_count` boxes: a power of two, so that few graphs are needed."""
    return max(MIN_BOX_CAPACITY, 1 << (box_count - 1).bit_length())


def pad_targets(plan: BatchPlan, capacity: int, device: torch.device) -> Targets:
    """Return the targets of `plan` on `device`, with the boxes padded to `capacity` rows."""

    def pad_array(array: np.ndarray) -> Tensor:
        padded = np.zeros((capacity, *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        return copy_to_device(padded, device)

    return Targets(
        pad_array(plan.boxes),
        pad_array(plan.labels),
        pad_array(plan.image),
        pad_array(np.ones(len(plan.boxes), bool)),
        copy_to_device(plan.ignored_mask, device),
    )
