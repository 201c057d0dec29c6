"""The input of predict: the image files that `source` names, and their views. Imports no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, cast

import numpy as np

from rsablate.data.images import IMAGE_SUFFIXES, Scene
from rsablate.data.readers.tree import FileTree
from rsablate.data.views import Views, compute_tile_windows, compute_view_sizes, resize_and_pad
from rsablate.errors import UserError
from rsablate.runs.result import RunResult

# window=auto does not tile an image up to this multiple of the median long side of the training images.
MAX_UNTILED_RATIO = 1.5

ProgressCallback = Callable[[float], None]  # receives the fraction of a scene processed since its last call


def find_images(source: Path) -> dict[str, Path]:
    """Return the path of each image in the file or directory `source`, keyed by its relative name.

    The visualizations of an earlier prediction are skipped.
    """
    if source.is_file():
        return {source.name: source}
    if not source.is_dir():
        raise UserError(f"source={source} does not exist.")
    names = FileTree(source).list_images()
    if not names:
        raise UserError(f"source={source} contains no images ({', '.join(IMAGE_SUFFIXES)}).")
    return {name: source / name for name in names}


def resolve_window_size(
    requested: Literal["auto", "whole"] | int, result: RunResult, long_side: int
) -> int | None:
    """Return the side of the sliding window in the image's pixels, or None to process the image untiled.

    Args:
        requested: the `window` key. "auto" assumes the ground resolution of the training images.
        result: the run's result.
        long_side: the longer side of the image, in pixels.
    """
    if requested != "auto":
        return None if requested == "whole" else requested
    if tile_size := result.settings["data"]["tile_size"]:
        return tile_size
    if not (training_sides := result.long_sides):
        raise UserError(
            "window=auto needs long_sides in the run's result.json. Set window=whole or window=SIDE."
        )
    max_untiled_side = max(training_sides["max"], MAX_UNTILED_RATIO * training_sides["median"])
    return training_sides["median"] if long_side > max_untiled_side else None


def create_scene_views(
    scene: Scene, window_size: int | None, overlap: float, image_size: int, on_progress: ProgressCallback
) -> Views:
    """Return the views of `scene`, without ground truth. Their pixels are computed for one batch at a time.

    Args:
        scene: (H, W, 3) uint8 RGB.
        window_size: side of a window in the scene's pixels; None gives one view.
        overlap: minimum fraction by which adjacent windows overlap.
        image_size: side of a view, in pixels.
        on_progress: called for each view that is read.
    """
    regions = compute_tile_windows(scene.shape[1], scene.shape[0], window_size, overlap)
    extents = regions[:, 2:] - regions[:, :2]
    sizes = compute_view_sizes(extents, window_size, image_size)
    return Views(
        pixels=cast(np.ndarray, _LazyViewPixels(scene, regions, sizes, image_size, on_progress)),
        sizes=sizes,
        image_index=np.zeros(len(regions), np.int64),
        origin=regions[:, :2].astype(np.float32),
        scale=(sizes / extents).astype(np.float32),
        boxes=np.empty((0, 4), np.float32),
        labels=np.empty(0, np.int64),
        box_starts=np.zeros(len(regions) + 1, np.int64),
    )


class _LazyViewPixels:
    """A sliceable (N, S, S, 3) array that caches the scene's pixels for one row of windows."""

    def __init__(
        self, scene: Scene, regions: np.ndarray, sizes: np.ndarray, side: int, on_progress: ProgressCallback
    ) -> None:
        self.scene, self.regions, self.sizes, self.on_progress = scene, regions, sizes, on_progress
        self.shape = (len(regions), side, side, 3)
        self.cached_top, self.cached_rows = -1, np.empty(0, np.uint8)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, batch: slice) -> np.ndarray:
        return np.stack([self._read_view(index) for index in range(len(self))[batch]])

    def _read_view(self, index: int) -> np.ndarray:
        left, top, right, bottom = self.regions[index].tolist()
        if top != self.cached_top:
            self.cached_top, self.cached_rows = top, self.scene[top:bottom]
        self.on_progress(1 / len(self))
        return resize_and_pad(self.cached_rows[:, left:right], self.sizes[index], self.shape[1])
