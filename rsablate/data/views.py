"""The images or tiles of a split, resized once into a memory-mapped cache, with their boxes."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

from rsablate.data.cache import build_cached_path, check_free_space, get_cache_path
from rsablate.data.dataset import Dataset
from rsablate.data.images import map_images
from rsablate.data.readers.listing import BOX_COLUMNS

log = logging.getLogger(__name__)

PAD_VALUE = 114
# A box is a target in each tile that contains this fraction of its area, and in the one that contains most.
MIN_VISIBLE_FRACTION = 0.3
# Without this limit, the images of a very rare class would appear in most batches.
MAX_SAMPLING_WEIGHT = 8.0
# Increment when the same image gives different cached pixels.
PIXEL_CACHE_VERSION = 1


class IgnoredRegions(NamedTuple):
    """The regions of N views in which a prediction is neither a target nor a negative."""

    boxes: np.ndarray  # (R, 4) float32 xyxy in view pixels, grouped by view
    starts: np.ndarray  # (N + 1,) int64; view i has boxes[starts[i] : starts[i + 1]]


@dataclass(frozen=True)
class Views:
    """N square views of side S. A point p of a view is `p / scale + origin` in its original image."""

    pixels: np.ndarray  # (N, S, S, 3) uint8 RGB, memory-mapped; content at the top left, PAD_VALUE elsewhere
    sizes: np.ndarray  # (N, 2) int64 width and height of the content
    image_index: np.ndarray  # (N,) int64 row of `Dataset.images`; the views of one image are adjacent
    origin: np.ndarray  # (N, 2) float32 x and y, in original pixels
    scale: np.ndarray  # (N, 2) float32 x and y, view pixels per original pixel
    boxes: np.ndarray  # (M, 4) float32 xyxy training targets in view pixels, grouped by view
    labels: np.ndarray  # (M,) int64
    box_starts: np.ndarray  # (N + 1,) int64; view i has boxes[box_starts[i] : box_starts[i + 1]]
    ignored_regions: IgnoredRegions | None = None  # crowd boxes included; None if no view has any

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def side(self) -> int:
        return self.pixels.shape[1]

    @cached_property
    def rarity(self) -> np.ndarray:
        """(N,) view count of the most frequent class, divided by that of each view's rarest class."""
        view_index = np.repeat(np.arange(len(self)), np.diff(self.box_starts))
        view_index, labels = np.unique(np.stack([view_index, self.labels]), axis=1)
        views_per_class = np.bincount(labels)
        rarity = np.ones(len(self))
        np.maximum.at(rarity, view_index, views_per_class.max(initial=0) / views_per_class[labels])
        return rarity

    def get_sampling_cdf(self, exponent: float) -> np.ndarray:
        """Return the (N,) cumulative probabilities of sampling views by `rarity` to the power `exponent`."""
        if exponent not in self._sampling_cdfs:
            weights = np.minimum(self.rarity**exponent, MAX_SAMPLING_WEIGHT)
            cumulative = (weights / weights.sum()).cumsum()
            self._sampling_cdfs[exponent] = cumulative / cumulative[-1]
        return self._sampling_cdfs[exponent]

    @cached_property
    def _sampling_cdfs(self) -> dict[float, np.ndarray]:
        return {}


def load_views(dataset: Dataset, split: str, image_size: int) -> Views:
    """Return the images of `split`, or their tiles, with the long side resized to `image_size`.

    The first call decodes the images into the pixel cache, which all runs share.
    """
    settings = dataset.settings
    images = dataset.images[dataset.images["split"] == split]
    windows_by_image = {
        index: compute_tile_windows(width, height, settings.tile_size, settings.tile_overlap)
        for index, width, height in zip(images.index, images["width"], images["height"], strict=True)
    }
    windows = np.concatenate([np.empty((0, 4), np.int64), *windows_by_image.values()])
    window_sizes = windows[:, 2:] - windows[:, :2]
    sizes = compute_view_sizes(window_sizes, settings.tile_size, image_size)
    image_index = np.repeat(images.index.to_numpy(), list(map(len, windows_by_image.values())))
    scale = sizes / window_sizes

    def distribute_boxes(table: pd.DataFrame, min_fraction: float) -> tuple[np.ndarray, ...]:
        """Return the boxes of `table` in view pixels, their rows in `table`, and each view's first box."""
        image_boxes = table[BOX_COLUMNS].to_numpy()
        offsets = np.searchsorted(table["image_index"], np.arange(len(dataset.images) + 1))
        rows_by_view = [
            offsets[index] + rows
            for index, tiles in windows_by_image.items()
            for rows in assign_boxes_to_windows(
                image_boxes[offsets[index] : offsets[index + 1]], tiles, min_fraction
            )
        ]
        box_counts = np.array([len(rows) for rows in rows_by_view], np.int64)
        rows = np.concatenate([np.empty(0, np.int64), *rows_by_view])
        view_index = np.repeat(np.arange(len(windows)), box_counts)
        boxes = image_boxes[rows] - np.tile(windows[view_index, :2], 2)
        boxes = boxes.clip(0, np.tile(window_sizes[view_index], 2)) * np.tile(scale[view_index], 2)
        return boxes.astype(np.float32), rows, np.concatenate([[0], box_counts.cumsum()])

    # A crowd box is an ignored region. A difficult object is a target, and is ignored only in scoring.
    targets = dataset.boxes[~dataset.boxes["crowd"]]
    boxes, rows, box_starts = distribute_boxes(targets, MIN_VISIBLE_FRACTION)
    regions = pd.concat([dataset.boxes[dataset.boxes["crowd"]], dataset.ignored_regions], join="inner")
    regions = regions[regions["image_index"].isin(images.index)].sort_values("image_index", kind="stable")
    ignored_regions = None
    if len(regions):
        region_boxes, _, region_starts = distribute_boxes(regions, 0)
        ignored_regions = IgnoredRegions(region_boxes, region_starts)

    return Views(
        pixels=_load_cached_pixels(dataset, image_index, windows, sizes, image_size),
        sizes=sizes,
        image_index=image_index,
        origin=windows[:, :2].astype(np.float32),
        scale=scale.astype(np.float32),
        boxes=boxes,
        labels=targets["class_id"].to_numpy()[rows],
        box_starts=box_starts,
        ignored_regions=ignored_regions,
    )


def compute_tile_windows(width: int, height: int, tile_size: int | None, overlap: float) -> np.ndarray:
    """Cover an image with evenly spaced tiles.

    Args:
        width: The image width in pixels.
        height: The image height in pixels.
        tile_size: The tile side in pixels. None gives one window, the entire image.
        overlap: The minimum fraction of `tile_size` by which adjacent tiles overlap.

    Returns:
        (K, 4) integer xyxy windows in row-major order.
    """
    if tile_size is None:
        return np.array([[0, 0, width, height]])

    def compute_offsets(length: int) -> np.ndarray:
        step_count = max(0, math.ceil((length - tile_size) / (tile_size * (1 - overlap))))
        return np.linspace(0, max(0, length - tile_size), step_count + 1).round().astype(np.int64)

    x, y = np.meshgrid(compute_offsets(width), compute_offsets(height))
    origins = np.column_stack([x.ravel(), y.ravel()])
    return np.hstack([origins, np.minimum(origins + tile_size, [width, height])])


def assign_boxes_to_windows(
    boxes: np.ndarray, windows: np.ndarray, min_fraction: float = MIN_VISIBLE_FRACTION
) -> list[np.ndarray]:
    """Return, for each of the (K, 4) xyxy `windows`, the indices of its boxes among the (M, 4) `boxes`.

    A box belongs to each window that overlaps it by `min_fraction` of its area, and to at least one.
    """
    if len(windows) == 1:
        return [np.arange(len(boxes))]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    max_fractions, intersections = np.zeros(len(boxes)), []
    for window in windows:
        sides = np.minimum(boxes[:, 2:], window[2:]) - np.maximum(boxes[:, :2], window[:2])
        indices = np.flatnonzero((sides > 0).all(axis=1))
        fractions = sides[indices].prod(axis=1) / areas[indices]
        max_fractions[indices] = np.maximum(max_fractions[indices], fractions)
        intersections.append((indices, fractions))
    thresholds = np.minimum(max_fractions, min_fraction)
    return [indices[fractions >= thresholds[indices]] for indices, fractions in intersections]


def compute_view_sizes(window_sizes: np.ndarray, tile_size: int | None, side: int) -> np.ndarray:
    """Return the (N, 2) width and height of each of the (N, 2) `window_sizes` in a view of `side`."""
    # All tiles share one scale, so that objects in a scene smaller than a tile are not enlarged.
    long_sides = tile_size or window_sizes.max(axis=1, keepdims=True)
    return np.maximum(1, np.rint(window_sizes * side / long_sides)).astype(np.int64)


def resize_and_pad(image: np.ndarray, size: np.ndarray, side: int) -> np.ndarray:
    """Resize an (H, W, 3) uint8 `image` to `size` (width, height), and pad it to (side, side, 3).

    The padding is on the right and at the bottom.
    """
    width, height = map(int, size)
    is_downscaled = width < image.shape[1] or height < image.shape[0]
    interpolation = cv2.INTER_AREA if is_downscaled else cv2.INTER_LINEAR
    padded = np.full((side, side, 3), PAD_VALUE, np.uint8)
    padded[:height, :width] = cv2.resize(image, (width, height), interpolation=interpolation)
    return padded


def _load_cached_pixels(
    dataset: Dataset, image_index: np.ndarray, windows: np.ndarray, sizes: np.ndarray, side: int
) -> np.ndarray:
    shape = (len(windows), side, side, 3)
    if not len(windows):
        return np.empty(shape, np.uint8)
    pixel_keys = dataset.images["pixel_key"].to_numpy()[image_index].tolist()
    scaling = [dataset.settings.bands, dataset.settings.value_range]
    key = [PIXEL_CACHE_VERSION, pixel_keys, windows.tolist(), sizes.tolist(), side, scaling]
    path = get_cache_path("pixels", key, ".rgb")

    def build_entry(partial_path: Path) -> None:
        check_free_space(path.parent, math.prod(shape))
        log.info("Caching %s views at %d px in %s", f"{len(windows):,}", side, path.parent)
        partial_path.touch()
        _write_pixels(partial_path, dataset, image_index, windows, sizes, side)

    build_cached_path(path, build_entry)
    # A writable mapping would have to be fully backed by memory or the page file.
    return np.memmap(path, np.uint8, mode="r", shape=shape)


def _write_pixels(
    path: Path, dataset: Dataset, image_index: np.ndarray, windows: np.ndarray, sizes: np.ndarray, side: int
) -> None:
    def write_image_views(index: int, first_view: int, view_count: int) -> None:
        image = dataset.read_image(index)
        with path.open("rb+") as file:
            file.seek(first_view * side * side * 3)
            for view in range(first_view, first_view + view_count):
                x1, y1, x2, y2 = windows[view]
                file.write(resize_and_pad(image[y1:y2, x1:x2], sizes[view], side).data)

    jobs = np.column_stack(np.unique(image_index, return_index=True, return_counts=True)).tolist()
    for _ in map_images(lambda job: write_image_views(*job), jobs, dataset.images, f"Caching at {side} px"):
        pass
