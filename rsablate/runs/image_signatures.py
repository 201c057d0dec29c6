"""Signatures that recognize a resized, re-encoded, mirrored or quarter-turned copy of an image.

A signature holds the signs of random projections of a thumbnail's gradients (SimHash; Charikar, 2002). The
fraction of bits in which two signatures differ estimates the angle between their gradients, divided by pi.
Signatures are stored with weights, so a change to them needs a new RECORD_NAME in training_images.py.
"""

import hashlib
import math
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from rsablate.data.cache import build_cached_path, get_cache_path
from rsablate.data.dataset import Dataset
from rsablate.data.images import map_images

SIGNATURE_BYTES = 128
THUMBNAIL_SIDE = 24
ORIENTATION_COUNT = 8
# Gradients saturate above this many gray levels or times their median, whichever is more. Otherwise one
# bright ship would dominate a dark scene, and match any other scene with a ship at that position.
MIN_SATURATION_LEVEL, SATURATION_MEDIANS = 8, 3
MIN_COSINE_SIMILARITY = 0.85
IMAGES_PER_CHUNK = 128


def compute_signatures(dataset: Dataset, image_indices: np.ndarray) -> np.ndarray:
    """Return (N, 8, SIGNATURE_BYTES) uint8 signatures: of each image, then of its other orientations."""
    images, settings = dataset.images.iloc[image_indices], dataset.settings

    def write_signatures(path: Path) -> None:
        signatures = map_images(
            lambda index: _compute_image_signatures(dataset.read_image(index)),
            image_indices.tolist(),
            images,
            "Hashing images",
        )
        with path.open("wb") as file:
            np.save(file, np.stack(list(signatures)))

    key = [images["pixel_key"].tolist(), settings.bands, settings.value_range]
    return np.load(build_cached_path(get_cache_path("signatures", key, ".npy"), write_signatures))


def match_signatures(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the `queries` (N, 8, B) that match one of `references` (M, B)."""
    min_product = 8 * SIGNATURE_BYTES * (1 - 2 * math.acos(MIN_COSINE_SIMILARITY) / math.pi)
    # A uniform image has a zero signature, which identifies nothing.
    reference_signs = _unpack_signs(references[references.any(axis=1)])
    is_match = np.zeros(len(queries), bool)
    for start in range(0, len(queries), IMAGES_PER_CHUNK):
        signs = _unpack_signs(queries[start : start + IMAGES_PER_CHUNK].reshape(-1, SIGNATURE_BYTES))
        is_similar = (signs @ reference_signs.T >= min_product).any(axis=1)
        is_match[start : start + IMAGES_PER_CHUNK] = is_similar.reshape(-1, ORIENTATION_COUNT).any(axis=1)
    return is_match


def _compute_image_signatures(rgb: np.ndarray) -> np.ndarray:
    grayscale = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    # The first step keeps a large scene in uint8; the second averages without rounding.
    for side in (8 * THUMBNAIL_SIDE, THUMBNAIL_SIDE):
        grayscale = cv2.resize(grayscale, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)
    views = np.stack([np.rot90(view, turns) for view in (grayscale, grayscale.T) for turns in range(4)])
    gradients = np.hstack([np.diff(views, axis=axis).reshape(len(views), -1) for axis in (1, 2)])
    saturation_level = max(MIN_SATURATION_LEVEL, SATURATION_MEDIANS * float(np.median(np.abs(gradients))))
    # Sums of small integers are exact, so that every BLAS library and thread count gives the same bits.
    features = np.rint(1024 * np.tanh(gradients / saturation_level))
    return np.packbits(features @ _create_projection(features.shape[1]) > 0, axis=1)


@cache
def _create_projection(feature_count: int) -> np.ndarray:
    """Return a fixed matrix of ±1. Unlike NumPy's generators, SHAKE gives the same bits in every release."""
    random_bytes = hashlib.shake_128(b"rsablate").digest(feature_count * SIGNATURE_BYTES)
    return _unpack_signs(np.frombuffer(random_bytes, np.uint8).reshape(feature_count, SIGNATURE_BYTES))


def _unpack_signs(packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed, axis=1).astype(np.float32) * 2 - 1
