"""Sample the augmentation parameters of a batch, and transform its boxes. No pixels are read here.

A mosaic joins four views on a canvas of twice the input side. Scaling, translation, flips and transposition
then form one affine transform from that canvas to the input, which the pixels and the boxes share.
"""

import math
from dataclasses import dataclass

import numpy as np

from rsablate.data.settings import AugmentationSettings
from rsablate.data.views import Views

MIN_BOX_SIDE = 2.0
MIN_VISIBLE_FRACTION = 0.1
MIXUP_CONCENTRATION = 8.0
# In input pixels: the stride of the finest level that a head can have.
IGNORED_MASK_STRIDE = 4
# For each tile and axis (x, y): 1 if the tile ends at the mosaic's center, 0 if it starts there.
ENDS_AT_CENTER = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])


@dataclass(frozen=True)
class Mosaics:
    """The layout of K mosaics."""

    sources: np.ndarray  # (K, 4) view indices
    origins: np.ndarray  # (K, 4, 2) top left of each view on the canvas; an unused view lies outside it
    matrices: np.ndarray  # (K, 2, 3) affine transform from canvas to input, with pixel edges at integers


@dataclass(frozen=True)
class BatchPlan:
    """The augmentation parameters and the M targets of a batch of B images."""

    mosaics: Mosaics  # one for each of the B images, then one for each of `mixup_indices`
    mixup_indices: np.ndarray  # (K - B,) images that are blended with a second mosaic
    mixup_weights: np.ndarray  # (K - B,) weight of that second mosaic
    color_gains: np.ndarray  # (B, 3) factors for hue, saturation and value
    boxes: np.ndarray  # (M, 4) float32 xyxy, sorted by image
    labels: np.ndarray  # (M,) class ids
    image: np.ndarray  # (M,) index of each box's image in the batch
    # (B, S / 4, S / 4) bool, true for cells that overlap an ignored region; empty if no view has a region.
    ignored_mask: np.ndarray


def draw_epoch_order(view_count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Shuffle the views of one epoch into batches.

    Returns:
        (batch count, batch_size) view indices. The last batch is completed with views of the first.
    """
    permutation = np.random.default_rng([seed, epoch, 0]).permutation(view_count)
    return np.resize(permutation, (math.ceil(view_count / batch_size), batch_size))


def plan_batch(
    views: Views, primary_view_indices: np.ndarray, settings: AugmentationSettings, rng: np.random.Generator
) -> BatchPlan:
    """Sample the augmentation of one batch.

    Args:
        views: The training views.
        primary_view_indices: (B,) the view that each image is built from. Other mosaic tiles are sampled.
        settings: The augmentation probabilities and magnitudes.
        rng: The only source of randomness. The order of the draws determines the batches of stored runs.
    """
    batch_size = len(primary_view_indices)
    mixup_indices = np.flatnonzero(rng.random(batch_size) < settings.mixup * (settings.mosaic > 0))
    mixup_view_indices = rng.integers(len(views), size=len(mixup_indices))
    mosaics = _sample_mosaics(
        views, np.concatenate([primary_view_indices, mixup_view_indices]), settings, rng
    )
    boxes, labels, mosaic_index = _transform_targets(views, mosaics, settings.max_aspect)
    image_of_mosaic = np.concatenate([np.arange(batch_size), mixup_indices])
    image_index = image_of_mosaic[mosaic_index]
    order = np.argsort(image_index, kind="stable")
    jitter = np.array([settings.hue, settings.saturation, settings.value])
    return BatchPlan(
        mosaics=mosaics,
        mixup_indices=mixup_indices,
        mixup_weights=rng.beta(MIXUP_CONCENTRATION, MIXUP_CONCENTRATION, len(mixup_indices)),
        color_gains=1 + rng.uniform(-1, 1, (batch_size, 3)) * jitter,
        boxes=boxes[order].astype(np.float32),
        labels=labels[order],
        image=image_index[order],
        ignored_mask=_rasterize_ignored_regions(views, mosaics, image_of_mosaic, batch_size),
    )


def _sample_mosaics(
    views: Views, primary_view_indices: np.ndarray, settings: AugmentationSettings, rng: np.random.Generator
) -> Mosaics:
    count, side = len(primary_view_indices), views.side
    # Equals `rng.choice` with probabilities, which would pass over all the views for each batch.
    cdf = views.get_sampling_cdf(settings.rare_classes)
    secondary_view_indices = cdf.searchsorted(rng.random((count, 3)), side="right")
    sources = np.column_stack([primary_view_indices, secondary_view_indices])
    centers = rng.integers(side // 2, side * 3 // 2, size=(count, 1, 2), endpoint=True)
    origins = centers - views.sizes[sources] * ENDS_AT_CENTER
    is_single_view = rng.random(count) >= settings.mosaic
    origins[is_single_view, 0] = side - views.sizes[primary_view_indices[is_single_view]] // 2
    origins[is_single_view, 1:] = 2 * side
    return Mosaics(sources, origins, _sample_affine_matrices(count, side, settings, rng))


def _sample_affine_matrices(
    count: int, side: int, settings: AugmentationSettings, rng: np.random.Generator
) -> np.ndarray:
    scale = rng.uniform(settings.scale_min, settings.scale_max, (count, 1))
    is_flipped = rng.random((count, 2)) < [settings.flip_horizontal, settings.flip_vertical]
    signed_scale = np.where(is_flipped, -scale, scale)
    canvas_center_in_input = side * (0.5 + rng.uniform(-1, 1, (count, 2)) * settings.translate)
    matrices = np.dstack([signed_scale[:, :, None] * np.eye(2), canvas_center_in_input - signed_scale * side])
    is_transposed = rng.random(count) < settings.transpose
    return np.where(is_transposed[:, None, None], matrices[:, ::-1], matrices)


def _transform_boxes(
    boxes: np.ndarray, box_starts: np.ndarray, mosaics: Mosaics, side: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Map the `boxes` of the mosaics' views, grouped by `box_starts`, to the input.

    Returns:
        Their (M, 2, 2) top-left and bottom-right corners, clipped to the canvas but not to the input, their
        (M,) rows in `boxes` and their (M,) mosaic indices.
    """
    sources = mosaics.sources.ravel()
    starts = box_starts[sources]
    counts = box_starts[sources + 1] - starts
    tile_index = np.repeat(np.arange(len(sources)), counts)
    rows = np.arange(len(tile_index)) + (starts - (counts.cumsum() - counts))[tile_index]
    mosaic_index = tile_index // 4

    canvas_boxes = boxes[rows].reshape(-1, 2, 2) + mosaics.origins.reshape(-1, 1, 2)[tile_index]
    matrices = mosaics.matrices[mosaic_index].transpose(0, 2, 1)
    corners = np.sort(canvas_boxes.clip(0, 2 * side) @ matrices[:, :2] + matrices[:, 2:], axis=1)
    return corners, rows, mosaic_index


def _rasterize_ignored_regions(
    views: Views, mosaics: Mosaics, image_of_mosaic: np.ndarray, batch_size: int
) -> np.ndarray:
    """Return `BatchPlan.ignored_mask`. An image with mixup has the regions of both its mosaics."""
    if views.ignored_regions is None:
        return np.empty(0, bool)
    corners, _, mosaic_index = _transform_boxes(*views.ignored_regions, mosaics, views.side)
    corners = corners.clip(0, views.side) / IGNORED_MASK_STRIDE
    cells = np.column_stack([image_of_mosaic[mosaic_index], np.floor(corners[:, 0]), np.ceil(corners[:, 1])])
    cell_count = views.side // IGNORED_MASK_STRIDE
    mask = np.zeros((batch_size, cell_count, cell_count), bool)
    for image, x1, y1, x2, y2 in cells[(corners[:, 1] > corners[:, 0]).all(1)].astype(int).tolist():
        mask[image, y1:y2, x1:x2] = True
    return mask


def _transform_targets(
    views: Views, mosaics: Mosaics, max_aspect: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (M, 4) boxes that remain visible, their (M,) labels and their (M,) mosaic indices."""
    unclipped, rows, mosaic_index = _transform_boxes(views.boxes, views.box_starts, mosaics, views.side)
    clipped = unclipped.clip(0, views.side)
    sizes, unclipped_sizes = clipped[:, 1] - clipped[:, 0], unclipped[:, 1] - unclipped[:, 0]
    is_kept = (
        (sizes.min(1) > MIN_BOX_SIDE)
        & (sizes.max(1) < max_aspect * sizes.min(1))
        & (sizes.prod(1) > MIN_VISIBLE_FRACTION * unclipped_sizes.prod(1))
    )
    return clipped[is_kept].reshape(-1, 4), views.labels[rows[is_kept]], mosaic_index[is_kept]
