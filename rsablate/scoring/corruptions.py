"""Simulated fog, low light, rain and occlusion. Light is mixed in linear values, as a sensor receives it.

Each corruption maps `pixels` (H, W, 3) uint8 RGB, ground-truth `boxes` (M, 4) xyxy, a strength and a random
generator to new pixels of the same shape. Imports no torch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryFile

import cv2
import numpy as np

from rsablate.data.cache import check_free_space
from rsablate.data.dataset import Dataset
from rsablate.data.images import map_images
from rsablate.data.views import Views
from rsablate.files import compute_digest, get_cache_directory

# Raise this only when a condition gives other pixels. It invalidates the cached scores of all conditions.
# tests/scoring/test_corruptions.py holds the expected numbers of each revision.
CORRUPTION_REVISION = 1

GAMMA = 2.2
AIRLIGHT = 0.7  # the light that fog and raindrops scatter towards the camera, with white as 1
FOG_DEPTH_VARIATION, FOG_GRID_SIZE = 0.3, 4
FULL_WELL_ELECTRONS, READ_NOISE_ELECTRONS = 2000, 3
# Streaks are drawn at one resolution and then resized, so they cover the same area at any image_size.
RAIN_CANVAS_SIDE, STREAK_LENGTH, STREAK_OPACITY = 640, 24, 0.4

_LINEAR_LOOKUP = ((np.arange(256) / 255) ** GAMMA).astype(np.float32)


@dataclass(frozen=True)
class Corruption:
    label: str
    apply: Callable[[np.ndarray, np.ndarray, float, np.random.Generator], np.ndarray]
    definition: str  # for captions; s is the strength


@dataclass(frozen=True)
class Condition:
    """A corruption at one strength."""

    corruption: str  # a key of CORRUPTIONS
    strength: float

    @property
    def key(self) -> str:
        return f"{self.corruption}_{self.strength:g}"

    @property
    def label(self) -> str:
        return f"{CORRUPTIONS[self.corruption].label} {self.strength:g}"


def apply_fog(pixels: np.ndarray, boxes: np.ndarray, depth: float, rng: np.random.Generator) -> np.ndarray:
    """Apply Koschmieder's model at a mean optical `depth`.

    Seen from above, the distance to the ground is nearly constant, so only the density of the fog varies.
    """
    grid = rng.uniform(-1, 1, (FOG_GRID_SIZE, FOG_GRID_SIZE)).astype(np.float32)
    variation = cv2.resize(grid, pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC).clip(-1, 1)
    return _blend_with_airlight(pixels, np.exp(-depth * (1 + FOG_DEPTH_VARIATION * variation)))


def apply_low_light(
    pixels: np.ndarray, boxes: np.ndarray, stops: float, rng: np.random.Generator
) -> np.ndarray:
    """Reduce the exposure by `stops`, and add shot and read noise as one Gaussian. No gain follows."""
    electrons = _LINEAR_LOOKUP[pixels] * (FULL_WELL_ELECTRONS * 2**-stops)
    noise = np.sqrt(electrons + READ_NOISE_ELECTRONS**2) * rng.standard_normal(pixels.shape, np.float32)
    return _encode_gamma((electrons + noise) / FULL_WELL_ELECTRONS)


def apply_rain(
    pixels: np.ndarray, boxes: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Cover `fraction` of the image with translucent streaks that share one random direction."""
    height, width = pixels.shape[:2]
    scaled_size = np.array([width, height]) * RAIN_CANVAS_SIDE / max(width, height)
    canvas_size = np.maximum(1, np.rint(scaled_size)).astype(int)
    angle = rng.uniform(0, math.pi)
    half_streak = np.rint(np.array([math.cos(angle), math.sin(angle)]) * STREAK_LENGTH / 2)
    # Centers are sampled beyond the edges, so that coverage is uniform. The logarithm corrects for overlap.
    padded_size = canvas_size + STREAK_LENGTH
    streak_count = round(-math.log1p(-fraction) * padded_size.prod() / (2 * np.abs(half_streak).max() + 1))
    centers = np.floor(rng.random((streak_count, 2)) * padded_size) - STREAK_LENGTH // 2
    endpoints = np.stack([centers - half_streak, centers + half_streak], 1).astype(np.int32)
    mask = np.zeros(canvas_size[::-1], np.float32)
    cv2.polylines(mask, list(endpoints), False, 1)
    coverage = cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA)
    return _blend_with_airlight(pixels, 1 - STREAK_OPACITY * coverage)


def apply_occlusion(
    pixels: np.ndarray, boxes: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Fill `fraction` of each box, from a random side, with the image's median color."""
    median_color, occluded = np.median(pixels[::4, ::4], axis=(0, 1)), pixels.copy()
    for strip, side in zip(boxes.copy(), rng.integers(4, size=len(boxes)), strict=True):
        opposite_side = (side + 2) % 4
        strip[opposite_side] = strip[side] + fraction * (strip[opposite_side] - strip[side])
        x1, y1, x2, y2 = np.rint(strip).astype(int)
        occluded[y1:y2, x1:x2] = median_color
    return occluded


CORRUPTIONS = {
    "fog": Corruption(
        "Fog",
        apply_fog,
        f"light J becomes J t + {AIRLIGHT} (1 − t) with t = exp(−s), where the optical depth s varies "
        f"smoothly by ±{FOG_DEPTH_VARIATION:.0%} across the image",
    ),
    "low_light": Corruption(
        "Low light",
        apply_low_light,
        f"exposure falls by s stops, with the shot noise of {FULL_WELL_ELECTRONS:,} electrons at white and a "
        f"read noise of {READ_NOISE_ELECTRONS}",
    ),
    "rain": Corruption(
        "Rain",
        apply_rain,
        f"thin parallel streaks of opacity {STREAK_OPACITY} cover a fraction s of the image",
    ),
    "occlusion": Corruption(
        "Occlusion",
        apply_occlusion,
        "a fraction s of each object's box is hidden, from a random side, by the image's median colour",
    ),
}


def corrupt_view(dataset: Dataset, views: Views, condition: Condition, view_index: int) -> np.ndarray:
    """Return the (S, S, 3) uint8 pixels of one view of `dataset` under `condition`, with unchanged padding.

    The seed comes from the image's bytes, the tile's origin and the corruption. All detectors therefore get
    the same pixels, and all strengths the same random draws.
    """
    image_digest = dataset.images["digest"].iat[views.image_index[view_index]]
    seed = int(compute_digest([image_digest, views.origin[view_index].tolist(), condition.corruption]), 16)
    pixels, (width, height) = np.array(views.pixels[view_index]), views.sizes[view_index]
    boxes = views.boxes[views.box_starts[view_index] : views.box_starts[view_index + 1]]
    pixels[:height, :width] = CORRUPTIONS[condition.corruption].apply(
        pixels[:height, :width], boxes, condition.strength, np.random.default_rng(seed)
    )
    return pixels


@contextmanager
def open_corrupted_views(dataset: Dataset, views: Views, condition: Condition) -> Iterator[Views]:
    """Yield `views` under `condition`, backed by a temporary file because a split can exceed memory."""
    check_free_space(get_cache_directory(), views.pixels.nbytes)
    with TemporaryFile(dir=get_cache_directory()) as file:
        corrupt = partial(corrupt_view, dataset, views, condition)
        for pixels in map_images(corrupt, range(len(views)), dataset.images, condition.label):
            file.write(pixels.data)
        file.flush()
        yield replace(views, pixels=np.memmap(file, np.uint8, mode="r", shape=views.pixels.shape))


def _blend_with_airlight(pixels: np.ndarray, transmission: np.ndarray) -> np.ndarray:
    return _encode_gamma(AIRLIGHT + (_LINEAR_LOOKUP[pixels] - AIRLIGHT) * transmission[..., None])


def _encode_gamma(linear: np.ndarray) -> np.ndarray:
    return np.rint(linear.clip(0, 1) ** (1 / GAMMA) * 255).astype(np.uint8)
