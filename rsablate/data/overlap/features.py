"""ORB features of images and their mirror images, and the candidate pairs that they suggest."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

WORKING_SIDE = 640
MAX_WORKING_SIDE = 2048
# A mirrored copy is a deliberate augmentation with a large overlap, so fewer keypoints suffice.
MIRRORED_KEYPOINT_COUNT = 150
GRID_CELL_SIDE = 48
ORB_EDGE_THRESHOLD = 8
# A narrow overlap lies along the border of both images, so border cells get this many times the keypoints.
BORDER_WEIGHT = 3

HASH_ROUND_COUNT = 24
MAX_VOTE_HAMMING_DISTANCE = 44
ROTATION_BIN_COUNT = 16
MIN_VOTES = 3
CANDIDATES_PER_IMAGE = 6
CHUNK_SIZE = 1 << 18


class Features(NamedTuple):
    """The ORB keypoints of one image."""

    descriptors: np.ndarray  # (K, 32) uint8
    points: np.ndarray  # (K, 2) float32 x and y in the working image
    angles: np.ndarray  # (K,) uint8, in units of 360/256 degrees


class FeatureTable:
    """The concatenated features of many entries. Entry 2i is image i, and entry 2i + 1 its mirror image."""

    def __init__(self, entries: Iterable[Features]) -> None:
        # Append to buffers, because a final concatenation would double a peak memory of about 1 GB.
        buffers = [bytearray() for _ in Features._fields]
        keypoint_counts = []
        for features in entries:
            keypoint_counts.append(len(features.angles))
            for buffer, values in zip(buffers, features, strict=True):
                buffer += values.tobytes()
        self.offsets = np.cumsum([0, *keypoint_counts])
        self.descriptors = np.frombuffer(buffers[0], np.uint8).reshape(-1, 32)
        self.points = np.frombuffer(buffers[1], np.float32).reshape(-1, 2)
        self.angles = np.frombuffer(buffers[2], np.uint8)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, entry: int) -> Features:
        rows = slice(self.offsets[entry], self.offsets[entry + 1])
        return Features(self.descriptors[rows], self.points[rows], self.angles[rows])


def make_working_image(rgb: np.ndarray, side: int) -> np.ndarray:
    """Convert an (H, W, 3) image to grayscale, and downscale its long side to `side`.

    A large scene is only halved, up to MAX_WORKING_SIDE, so that a crop of it can still be matched.
    """
    height, width = rgb.shape[:2]
    long_side = max(width, height)
    scale = min(1, np.clip(long_side / 2, side, MAX_WORKING_SIDE) / long_side)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)


def extract_features(gray: np.ndarray, keypoint_count: int) -> tuple[Features, Features]:
    """Return the features of an (H, W) working image and of its mirror image.

    `keypoint_count` applies to an area of WORKING_SIDE², and grows in proportion for a larger image.
    """
    area_factor = max(1, gray.size / WORKING_SIDE**2)
    return (
        _extract_orb_features(gray, int(keypoint_count * area_factor)),
        _extract_orb_features(cv2.flip(gray, 1), int(MIRRORED_KEYPOINT_COUNT * area_factor)),
    )


def find_candidate_pairs(table: FeatureTable) -> np.ndarray:
    """Select pairs to verify, without comparing every image with every other.

    Each descriptor votes for the entry of its approximate nearest neighbor. An overlapping pair collects
    votes that agree on one rotation.

    Returns:
        (P, 2) indices of entries of different images, a few per image.
    """
    entry_index = np.repeat(np.arange(len(table), dtype=np.int32), np.diff(table.offsets))
    nearest = _find_nearest_neighbors(table.descriptors, entry_index)
    queries = np.flatnonzero(nearest >= 0).astype(np.int32)
    neighbors = nearest[queries]
    # Mutual nearest neighbors count as one match.
    is_unique = (queries < neighbors) | (nearest[neighbors] != queries)
    first, second = np.minimum(queries, neighbors)[is_unique], np.maximum(queries, neighbors)[is_unique]

    pair_keys = entry_index[first].astype(np.int64) * len(table) + entry_index[second]
    rotations = table.angles[first] - table.angles[second]
    bin_width = 256 // ROTATION_BIN_COUNT
    # Two staggered histograms, so that a bin edge cannot divide the votes for one rotation.
    histograms = [
        _count_votes(pair_keys * ROTATION_BIN_COUNT + (rotations + shift) // bin_width)
        for shift in (0, bin_width // 2)
    ]
    votes = pd.concat(histograms).groupby(level=0).max().sort_values(ascending=False, kind="stable")

    pairs = np.column_stack(np.divmod(votes.index.to_numpy(), len(table)))
    image_index = pd.Series(pairs.ravel() // 2)
    ranks = image_index.groupby(image_index).cumcount().to_numpy().reshape(-1, 2)
    return pairs[ranks.min(axis=1) < CANDIDATES_PER_IMAGE]


def _extract_orb_features(gray: np.ndarray, count: int) -> Features:
    orb = cv2.ORB.create(
        4 * count, nlevels=6, edgeThreshold=ORB_EDGE_THRESHOLD, scoreType=cv2.ORB_FAST_SCORE, fastThreshold=8
    )
    detected = orb.detect(gray) if min(gray.shape) > 2 * ORB_EDGE_THRESHOLD else ()
    selected = _sort_for_uniform_coverage(detected, *gray.shape)[:count]
    keypoints, descriptors = orb.compute(gray, selected) if selected else ((), None)
    if descriptors is None:
        return Features(np.empty((0, 32), np.uint8), np.empty((0, 2), np.float32), np.empty(0, np.uint8))
    angles = np.array([keypoint.angle for keypoint in keypoints]) * 256 / 360
    points = np.asarray(cv2.KeyPoint.convert(keypoints))
    return Features(descriptors, points, angles.astype(np.int64).astype(np.uint8))


def _sort_for_uniform_coverage(
    keypoints: Iterable[cv2.KeyPoint], height: int, width: int
) -> list[cv2.KeyPoint]:
    """Sort keypoints by their rank within a grid cell, because an overlap may be a low-contrast region."""
    cell_ranks: Counter[tuple[float, float, bool]] = Counter()

    def assign_rank(keypoint: cv2.KeyPoint) -> int:
        x, y = keypoint.pt
        is_at_border = min(x, y, width - x, height - y) < GRID_CELL_SIDE
        cell = (x // GRID_CELL_SIDE, y // GRID_CELL_SIDE, is_at_border)
        cell_ranks[cell] += 1 if is_at_border else BORDER_WEIGHT
        return cell_ranks[cell]

    return sorted(sorted(keypoints, key=lambda keypoint: -keypoint.response), key=assign_rank)


def _count_votes(bins: np.ndarray) -> pd.Series:
    """Return, by pair key, the count - MIN_VOTES + 1 of each bin with at least MIN_VOTES. Sorts `bins`."""
    bins.sort()
    repeated = bins[MIN_VOTES - 1 :][bins[MIN_VOTES - 1 :] == bins[: 1 - MIN_VOTES]]
    unique_bins, counts = np.unique(repeated, return_counts=True)
    return pd.Series(counts, unique_bins // ROTATION_BIN_COUNT)


def _find_nearest_neighbors(descriptors: np.ndarray, entry_index: np.ndarray) -> np.ndarray:
    """Return, for each descriptor, the row of its approximate nearest neighbor in another image, or -1.

    This is locality-sensitive hashing: each round sorts by 4 random bytes and compares adjacent descriptors.
    """
    words = descriptors.view(np.uint64)
    nearest = np.full(len(words), -1, np.int32)
    min_distances = np.full(len(words), MAX_VOTE_HAMMING_DISTANCE + 1, np.uint16)
    # The low 32 bits of a key hold the row, because sort is several times faster than argsort.
    keys = np.empty(len(words), "<u8")
    rng = np.random.default_rng(0)
    for _ in range(HASH_ROUND_COUNT):
        columns = rng.choice(32, 4, replace=False)
        for start in range(0, len(keys), CHUNK_SIZE):
            hashes = descriptors[start : start + CHUNK_SIZE].take(columns, axis=1).view("<u4").ravel()
            rows = np.arange(start, start + len(hashes), dtype=np.uint64)
            keys[start : start + CHUNK_SIZE] = hashes.astype(np.uint64) << 32 | rows
        keys.sort()
        for start in range(0, len(keys), CHUNK_SIZE):
            rows = keys[start : start + CHUNK_SIZE + 1].astype(np.uint32)
            bits = words.take(rows, axis=0)
            counts = np.bitwise_count(bits[1:] ^ bits[:-1])
            distances = counts[:, 0].astype(np.uint16) + counts[:, 1] + counts[:, 2] + counts[:, 3]
            matches = np.flatnonzero(distances <= MAX_VOTE_HAMMING_DISTANCE)
            left, right = entry_index[rows[matches]], entry_index[rows[matches + 1]]
            # A match between two mirror images is redundant with that between the images.
            matches = matches[(left // 2 != right // 2) & (left & right & 1 == 0)]
            for query, neighbor in ((rows[matches], rows[matches + 1]), (rows[matches + 1], rows[matches])):
                is_closer = distances[matches] < min_distances[query]
                min_distances[query[is_closer]] = distances[matches][is_closer]
                nearest[query[is_closer]] = neighbor[is_closer]
    return nearest
