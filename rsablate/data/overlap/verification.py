"""Verify a candidate pair: estimate a transform from its keypoints, then correlate the aligned pixels.

Keypoints alone give false positives on repetitive objects, such as rows of aircraft, tanks and courts.
"""

import cv2
import numpy as np

from rsablate.data.overlap.features import Features

MAX_HAMMING_DISTANCE = 56
MAX_ROTATION_ERROR = 20  # in units of 360/256 degrees
MIN_INLIERS = 7
MAX_SCALE = 4
MAX_ANISOTROPY = 1.6
CELL_SIDE = 24
MIN_CELL_CORRELATION = 0.6
MIN_CORRELATED_CELLS = 10
MIN_CORRELATED_FRACTION = 0.15


def estimate_transforms(first: Features, second: Features) -> list[np.ndarray]:
    """Return plausible (3, 3) transforms from `first` to `second`; usually none for unrelated images."""
    matches = _match_descriptors(first, second)
    if len(matches) < MIN_INLIERS:
        return []
    rotations = first.angles[matches[:, 0]] - second.angles[matches[:, 1]]
    rotation_errors = np.abs((rotations[:, None] - rotations).view(np.int8).astype(np.int16))
    is_consistent = rotation_errors <= MAX_ROTATION_ERROR
    matches = matches[is_consistent[is_consistent.sum(axis=1).argmax()]]
    if len(matches) < MIN_INLIERS:
        return []
    source, target = first.points[matches[:, 0]], second.points[matches[:, 1]]
    affine, inliers = cv2.estimateAffine2D(source, target, ransacReprojThreshold=4)
    if affine is None or inliers.sum() < MIN_INLIERS:
        return []
    max_scale, min_scale = np.linalg.svd(affine[:, :2], compute_uv=False)
    if not 1 / MAX_SCALE < min_scale <= max_scale < min(MAX_SCALE, min_scale * MAX_ANISOTROPY):
        return []
    # Virtual-globe screenshots often need a homography; a few points in a corner constrain only a similarity.
    homography, _ = cv2.findHomography(source, target, cv2.USAC_DEFAULT, 3)
    similarity, _ = cv2.estimateAffinePartial2D(source, target)
    transforms = [np.vstack([matrix, [0, 0, 1]]) for matrix in (affine, similarity) if matrix is not None]
    return transforms if homography is None else [*transforms, homography]


def verify_alignment(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> bool:
    """Return whether fine detail correlates in enough textured cells of the two images' overlap.

    Args:
        first: An (H, W) uint8 grayscale image.
        second: Another one, of any size.
        transform: The (3, 3) transform from `first` to `second`.
    """
    size = second.shape[::-1]
    warped = cv2.warpPerspective(first, transform, size, borderMode=cv2.BORDER_REPLICATE)
    overlap_mask = cv2.warpPerspective(np.ones_like(first), transform, size, flags=cv2.INTER_NEAREST)
    first_detail, second_detail = _apply_band_pass(warped), _apply_band_pass(second)
    first_energy = _compute_cell_means(first_detail * first_detail)
    second_energy = _compute_cell_means(second_detail * second_detail)
    covariance = _compute_cell_means(first_detail * second_detail)
    is_overlap = _compute_cell_means(overlap_mask.astype(np.float32)) > 0.99
    is_textured = is_overlap & (np.maximum(first_energy, second_energy) > 1)
    is_correlated = is_textured & (
        covariance > MIN_CELL_CORRELATION * np.sqrt(np.abs(first_energy * second_energy))
    )
    return bool(is_correlated.sum() >= max(MIN_CORRELATED_CELLS, MIN_CORRELATED_FRACTION * is_textured.sum()))


def _match_descriptors(first: Features, second: Features) -> np.ndarray:
    """Return (M, 2) indices of one-to-one nearest-neighbor matches."""
    distances, nearest = (
        array.ravel()
        for array in cv2.batchDistance(
            first.descriptors, second.descriptors, -1, normType=cv2.NORM_HAMMING, K=1
        )
    )
    order = np.argsort(distances, kind="stable")[: (distances <= MAX_HAMMING_DISTANCE).sum()]
    indices = order[np.unique(nearest[order], return_index=True)[1]]
    return np.column_stack([indices, nearest[indices]])


def _apply_band_pass(gray: np.ndarray) -> np.ndarray:
    values = gray.astype(np.float32)
    return cv2.GaussianBlur(values, (0, 0), 1.5) - cv2.blur(values, (15, 15))


def _compute_cell_means(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (CELL_SIDE, CELL_SIDE))[CELL_SIDE // 2 :: CELL_SIDE, CELL_SIDE // 2 :: CELL_SIDE]
