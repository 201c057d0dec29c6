"""The assigners' input and output types, and their fixed-shape ranking and conflict resolution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Elements per chunk: sized for a CPU's cache, and for about 0.4 GB of GPU memory.
CPU_CHUNK_SIZE = 2**17
GPU_CHUNK_SIZE = 2**22

_INDEX_RANGE = 2**31
MAX_SORT_KEY = 2**62


class Targets(NamedTuple):
    """The ground truth of a batch: one flat list, sorted by image and zero-padded to a capacity M >= 1.

    Its size follows the batch's box count. Padding per image would cost B times that of the densest image.
    """

    boxes: Tensor  # (M, 4) float32 xyxy in input pixels
    labels: Tensor  # (M,) int64
    image: Tensor  # (M,) int64 index of the box's image in the batch
    valid: Tensor  # (M,) bool, false for padding
    # (B, h, w) bool, a grid over each input image that is true in ignored regions; empty if there are none.
    ignored_mask: Tensor = torch.empty(0, dtype=torch.bool)


class Matches(NamedTuple):
    """A fixed number N of slots, each of which may match a prediction to a target."""

    prediction_index: Tensor  # (N,) int64, image index * A + index among the image's A predictions
    target_index: Tensor  # (N,) int64 row of `Targets`
    positive: Tensor  # (N,) bool; where it is false, both indices are in range but arbitrary
    # (N,) soft class target from 0 to 1, zero in negative slots. None: the IoU of the predicted box.
    quality: Tensor | None = None


class Grid(NamedTuple):
    """The size of one level in cells, and its stride in input pixels."""

    height: int
    width: int
    stride: int


def get_level_grids(maps: Sequence[Tensor], strides: Sequence[int]) -> list[Grid]:
    """Return the grid of each (B, C, H, W) tensor in `maps`, with the corresponding entry of `strides`."""
    return [Grid(level.shape[2], level.shape[3], stride) for level, stride in zip(maps, strides, strict=True)]


def widen_boxes(boxes: Tensor, min_side: float) -> tuple[Tensor, Tensor]:
    """Return the top-left and bottom-right corners (M, 2) of `boxes`, each side widened to `min_side`."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    margin = (min_side - (ends - starts)).relu() / 2
    return starts - margin, ends + margin


def make_grid_table(grids: Sequence[Grid], like: Tensor) -> Tensor:
    """Return (levels, 3) of width, height and stride, with the dtype and device of `like`."""
    # Filled on the device: a CUDA graph cannot capture a host copy.
    values = [value for grid in grids for value in (grid.width, grid.height, grid.stride)]
    return torch.stack([like.new_full((), value) for value in values]).view(-1, 3)


def find_nearby_cells(targets: Targets, grids: Sequence[Grid], radius: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the W = (2 * radius + 1)² cells around each target's centre on each of L levels, row by row.

    Returns:
        Their (M, L, W) indices among an image's cells, their (M, L, W, 2) centres in input pixels, and
        whether they are within the grid, (M, L, W). A cell outside the grid has the index 0.
    """
    table = make_grid_table(grids, targets.boxes)[:, None]
    sizes, strides = table[..., :2], table[..., 2:]
    target_centres = (targets.boxes[:, None, None, :2] + targets.boxes[:, None, None, 2:]) / 2
    steps = torch.arange(-radius, radius + 1, device=table.device)
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1)
    cells = torch.minimum((target_centres / strides).floor().relu(), sizes - 1) + offsets
    in_grid = ((cells >= 0) & (cells < sizes)).all(-1)
    widths, heights = sizes.long().unbind(-1)
    level_offsets = (widths * heights).cumsum(0) - widths * heights
    index = level_offsets + cells[..., 1].long() * widths + cells[..., 0].long()
    return index * in_grid, (cells + 0.5) * strides, in_grid


def split_rows(rows: Tensor, column_count: int) -> list[slice]:
    """Return slices of `rows` that bound the memory of a (len(rows), column_count) computation."""
    chunk_size = CPU_CHUNK_SIZE if rows.device.type == "cpu" else GPU_CHUNK_SIZE
    rows_per_chunk = max(1, chunk_size // column_count)
    return [slice(start, start + rows_per_chunk) for start in range(0, len(rows), rows_per_chunk)]


def encode_sort_keys(values: Tensor, index: Tensor, *, descending: bool) -> Tensor:
    """Pack values and their indices into distinct keys, so that ties break identically on every device.

    Args:
        values: Non-negative float32 values, which sort in the same order as their bit patterns.
        index: int64 tie-breakers below 2**31 that broadcast with `values`. The lower index sorts first.
        descending: Whether the largest value gets the smallest key.

    Returns:
        int64 keys with the broadcast shape, below `MAX_SORT_KEY`.
    """
    return torch.add(index, values.view(torch.int32), alpha=-_INDEX_RANGE if descending else _INDEX_RANGE)


def decode_key_index(keys: Tensor) -> Tensor:
    """Return the `index` that `encode_sort_keys` packed into each of `keys`."""
    return keys & (_INDEX_RANGE - 1)


def update_min_keys(min_keys: Tensor, keys: Tensor, image_index: Tensor) -> None:
    """Reduce `keys` into `min_keys` in place, keeping the minimum for each image and column.

    Args:
        min_keys: (image count, K) int64.
        keys: (M, K) int64.
        image_index: (M,) the row of `min_keys` that each row of `keys` updates.
    """
    min_keys.scatter_reduce_(0, image_index[:, None].expand_as(keys), keys, "amin")


def resolve_conflicts(
    candidate_index: Tensor, selected: Tensor, best_target_index: Tensor, candidate_count: int
) -> tuple[Tensor, Tensor]:
    """Assign each selected candidate to exactly one target.

    Args:
        candidate_index: (M, K) each target's top K candidates; below `candidate_count` where `selected`.
        selected: (M, K) bool, whether the target selects that candidate.
        best_target_index: (M, K) the target that gets the candidate if several targets select it.
        candidate_count: The number of distinct candidates.

    Returns:
        The target index and the positive mask, both (M * K,). Only a candidate's first slot is positive.
    """
    target_count, slots_per_target = candidate_index.shape
    candidate_index = candidate_index.where(selected, candidate_count).flatten()
    slot_index = torch.arange(len(candidate_index), device=candidate_index.device)
    first_slot, last_slot = (
        candidate_index.new_zeros(candidate_count + 1)
        .scatter_reduce_(0, candidate_index, slot_index, reduction, include_self=False)
        .gather(0, candidate_index)
        for reduction in ("amin", "amax")
    )
    target_index = torch.where(
        first_slot == last_slot,
        slot_index // slots_per_target,
        best_target_index.flatten().clamp(0, target_count - 1),
    )
    return target_index, selected.flatten() & (slot_index == first_slot)
