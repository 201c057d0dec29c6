"""Fit an anchor head's anchors to a dataset whose boxes the published anchors do not match."""

import warnings

import numpy as np
import torch
from torch import Tensor

from rsablate.models.heads import Head, PredictionType

# A box matches an anchor when neither side differs by this factor or more.
MAX_RATIO = 4.0
MIN_COVERAGE = 0.98
# Augmentation discards boxes with a side this short, so they are excluded.
MIN_SIDE = 2.0
MAX_SAMPLE_SIZE = 4096
K_MEANS_STEPS = 30
GENERATIONS = 500


def compute_size_ratio(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return (M, K): the largest factor between a side of each of `sizes` (M, 2) and `anchors` (K, 2)."""
    width, height = (
        torch.maximum(sizes[:, None, axis] / anchors[:, axis], anchors[:, axis] / sizes[:, None, axis])
        for axis in (0, 1)
    )
    return torch.maximum(width, height)


def refit_anchors(head: Head, box_sizes: np.ndarray) -> None:
    """Refit in place if under 98% of the boxes match an anchor, and the new anchors match more of them.

    `box_sizes` is (M, 2), widths and heights in input pixels. The result depends on nothing else,
    so all the rows and seeds of a study get the same anchors.
    """
    sizes = torch.tensor(np.array(box_sizes, dtype=np.float32)).view(-1, 2)
    sizes = sizes[sizes.amin(1) > MIN_SIDE]
    if head.prediction_type is not PredictionType.ANCHOR_OFFSETS or len(sizes) == 0:
        return
    current = head.anchors.flatten(0, 1).cpu()
    coverage = _compute_coverage(sizes, current)
    if coverage >= MIN_COVERAGE:
        return
    by_area = _sort_by_area(sizes)
    sample = by_area[torch.linspace(0, len(sizes) - 1, min(len(sizes), MAX_SAMPLE_SIZE)).long()]
    fitted = _mutate_anchors(sample, _cluster_sizes(sample, len(current)))
    if _compute_coverage(sizes, fitted) > coverage:
        head.anchors.copy_(_sort_by_area(fitted).view_as(head.anchors))


def _sort_by_area(sizes: Tensor) -> Tensor:
    return sizes[sizes.prod(1).argsort(stable=True)]


def _compute_coverage(sizes: Tensor, anchors: Tensor) -> float:
    return (compute_size_ratio(sizes, anchors).amin(1) < MAX_RATIO).double().mean().item()


def _compute_fitness(sizes: Tensor, anchors: Tensor) -> float:
    ratio = compute_size_ratio(sizes, anchors).amin(1)
    return ((ratio < MAX_RATIO) / ratio).double().mean().item()


def _cluster_sizes(sizes_by_area: Tensor, count: int) -> Tensor:
    """Return `count` k-means centres of the log sizes, initialised at evenly spaced quantiles."""
    from scipy.cluster.vq import kmeans2  # slow to import, and most runs refit no anchors

    points = sizes_by_area.double().log()
    initial_centres = points[((torch.arange(count) + 0.5) / count * len(points)).long()]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty cluster keeps its centre
        centres, _ = kmeans2(points.numpy(), initial_centres.numpy(), K_MEANS_STEPS, minit="matrix")
    return torch.from_numpy(centres).exp().float()


def _mutate_anchors(sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return `anchors` after hill climbing: each random mutation that raises the fitness is kept."""
    rng = np.random.default_rng(0)
    best_fitness = _compute_fitness(sizes, anchors)
    for _ in range(GENERATIONS):
        change = rng.normal(0, 0.2 * rng.random(), anchors.shape) * (rng.random(anchors.shape) < 0.3)
        mutant = (anchors * torch.from_numpy(np.exp(change)).float()).clamp(min=MIN_SIDE)
        if (fitness := _compute_fitness(sizes, mutant)) > best_fitness:
            anchors, best_fitness = mutant, fitness
    return anchors
