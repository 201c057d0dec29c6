"""The overlap search: extract features, select candidate pairs, verify each.

Results are cached by image content, so they do not depend on file names or paths.
"""

import logging
from collections import defaultdict
from itertools import chain, compress
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from rsablate.data.cache import compute_cached, get_cache_path, read_cache_entry
from rsablate.data.images import map_images, read_image
from rsablate.data.inventory import Inventory
from rsablate.data.overlap.features import (
    WORKING_SIDE,
    FeatureTable,
    extract_features,
    find_candidate_pairs,
    make_working_image,
)
from rsablate.data.overlap.verification import estimate_transforms, verify_alignment
from rsablate.data.settings import DataSettings

log = logging.getLogger(__name__)

# Increment when the search gives different pairs.
OVERLAP_CACHE_VERSION = 4
# Identical files are paired with only this many of their duplicates, because n files would give n² pairs.
MAX_PAIRED_DUPLICATES = 3
# More keypoints and pixels detect narrower overlaps. Large datasets get fewer, to bound time and memory.
FINE_WORKING_SIDE = 960
MAX_KEYPOINTS = 2000
MIN_KEYPOINTS = 800
KEYPOINT_BUDGET = 5_000_000


def find_overlaps(inventory: Inventory, settings: DataSettings) -> np.ndarray:
    """Return sorted (P, 2) indices of the images of `inventory` that overlap, searching on a cache miss."""

    def search_digest_pairs() -> list[list[str]]:
        images = inventory.images.drop_duplicates("digest").sort_values("digest")
        log.info("Searching %s images for spatial overlaps; the result is cached", f"{len(images):,}")
        pairs = np.array(_search_pairs(inventory.root, images, settings), np.int64)
        return images["digest"].to_numpy()[pairs].tolist()

    digest_pairs = compute_cached(_get_overlap_cache_path(inventory, settings), search_digest_pairs)
    return _convert_to_index_pairs(inventory, digest_pairs)


def load_cached_overlaps(inventory: Inventory, settings: DataSettings) -> np.ndarray | None:
    """Return the result of `find_overlaps` if it is cached for these images, else None."""
    digest_pairs = read_cache_entry(_get_overlap_cache_path(inventory, settings))
    return None if digest_pairs is None else _convert_to_index_pairs(inventory, digest_pairs)


def _search_pairs(root: Path, images: pd.DataFrame, settings: DataSettings) -> list[tuple[int, int]]:
    """Return the pairs of positions in `images` that overlap."""
    paths = images["image"].tolist()
    keypoint_count = int(np.clip(KEYPOINT_BUDGET / len(paths), MIN_KEYPOINTS, MAX_KEYPOINTS))
    side = FINE_WORKING_SIDE if keypoint_count == MAX_KEYPOINTS else WORKING_SIDE

    def read_working_image(path: str) -> np.ndarray:
        return make_working_image(read_image(root / path, settings.bands, settings.value_range), side)

    features = map_images(
        lambda path: extract_features(read_working_image(path), keypoint_count),
        paths,
        images,
        "Extracting features",
    )
    table = FeatureTable(chain.from_iterable(features))

    def read_entry_image(entry: int) -> np.ndarray:
        image = read_working_image(paths[entry // 2])
        return cv2.flip(image, 1) if entry % 2 else image

    def verify_pair(entries: list[int]) -> bool:
        transforms = estimate_transforms(table[entries[0]], table[entries[1]])
        if not transforms:
            return False
        first, second = map(read_entry_image, entries)
        return any(verify_alignment(first, second, transform) for transform in transforms)

    candidates = find_candidate_pairs(table).tolist()
    is_verified = list(map_images(verify_pair, candidates, images, "Verifying pairs"))
    return sorted({(first // 2, second // 2) for first, second in compress(candidates, is_verified)})


def _get_overlap_cache_path(inventory: Inventory, settings: DataSettings) -> Path:
    pixel_keys = sorted(set(inventory.images["pixel_key"].tolist()))
    return get_cache_path(
        "overlaps", [OVERLAP_CACHE_VERSION, pixel_keys, settings.bands, settings.value_range]
    )


def _convert_to_index_pairs(inventory: Inventory, digest_pairs: list[list[str]]) -> np.ndarray:
    """Convert pairs of digests to pairs of image indices, and add the pairs of identical files."""
    indices_by_digest = defaultdict(list)
    for index, digest in enumerate(inventory.images["digest"].tolist()):
        indices_by_digest[digest].append(index)
    pairs = {
        (min(first, second), max(first, second))
        for first_digest, second_digest in [
            *digest_pairs,
            *([digest, digest] for digest in indices_by_digest),
        ]
        for first in indices_by_digest[first_digest][:MAX_PAIRED_DUPLICATES]
        for second in indices_by_digest[second_digest]
        if first != second
    }
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)
