"""From views to one table of detections in the original images' pixels: NMS and tile merging."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.views import Views
from rsablate.evaluation.inference import Inference, convert_to_images
from rsablate.evaluation.matching import compute_areas, find_overlapping_pairs
from rsablate.evaluation.settings import EvaluationSettings

DEFAULT_MAX_DETECTIONS = 300
MAX_DETECTIONS_PER_BOX = 1.5  # of the densest view, where that exceeds the default
# NMS is quadratic in its candidates, and an untrained detector has one for each anchor and class.
CANDIDATES_PER_DETECTION = 20
SOFT_NMS_SIGMA = 0.5
TILE_EDGE_MARGIN = 4  # view pixels; a box within this distance of a tile edge counts as truncated
OUTWARD_SIGNS = np.array([-1, -1, 1, 1])  # the direction in which each xyxy coordinate enlarges a box

NmsKind = Literal["hard", "soft", "none"]


class Detections(NamedTuple):
    boxes: Tensor  # (D, 4) xyxy
    scores: Tensor  # (D,) descending
    labels: Tensor  # (D,)


def detect_objects(
    detector: Inference,
    views: Views,
    settings: EvaluationSettings | None = None,
    batch_size: int = 1,
    *,
    image_names: Sequence[str] | pd.Series | None = None,
    class_names: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Run `detector` on `views`, apply NMS to each view, and merge the tiles of each image.

    Args:
        detector: maps images (B, 3, S, S) to xyxy boxes (B, A, 4) and scores (B, A, C).
        views: at least one view. Together, the views of an image must cover it.
        settings: provides `min_score`, `nms_iou` and `max_detections`; the defaults if None.
        batch_size: views per forward pass.
        image_names: the name for each value of `views.image_index`. If None, `image` holds that index.
        class_names: (C,) names. If None, `class_name` holds the class index.

    Returns:
        One row per detection: image, class_name, score, x1, y1, x2, y2 in the original image's pixels.
    """
    view_detections = list(_detect_in_views(detector, views, settings or EvaluationSettings(), batch_size))
    view_indices = np.repeat(np.arange(len(views)), [len(each.scores) for each in view_detections])
    boxes, scores, labels = (torch.cat(tensors).numpy() for tensors in zip(*view_detections, strict=True))
    boxes = boxes / np.tile(views.scale, 2)[view_indices] + np.tile(views.origin, 2)[view_indices]

    windows, keep = compute_view_windows(views), np.ones(len(boxes), bool)
    _, first_views, view_counts = np.unique(views.image_index, return_index=True, return_counts=True)
    for first_view, view_count in zip(first_views, view_counts, strict=True):
        tiles = slice(first_view, first_view + view_count)
        rows = slice(*np.searchsorted(view_indices, [tiles.start, tiles.stop]))
        if view_count > 1:
            margin = TILE_EDGE_MARGIN / float(views.scale[tiles].min())
            kept_indices, merged_boxes = merge_tiles(
                boxes[rows],
                scores[rows],
                labels[rows],
                view_indices[rows] - first_view,
                windows[tiles],
                margin,
            )
            keep[rows] = False
            keep[rows.start + kept_indices], boxes[rows.start + kept_indices] = True, merged_boxes
        image_extent = windows[tiles, 2:].max(axis=0).round()
        boxes[rows] = boxes[rows].clip(0, np.tile(image_extent, 2))

    def look_up_names(indices: np.ndarray, names: Sequence[str] | pd.Series | None) -> object:
        return indices if names is None else pd.Series(names).array.take(indices)

    return pd.DataFrame(
        {
            "image": look_up_names(views.image_index[view_indices[keep]], image_names),
            "class_name": look_up_names(labels[keep], class_names),
            "score": scores[keep],
            **dict(zip(BOX_COLUMNS, boxes[keep].T, strict=True)),
        }
    )


def resolve_max_detections(views: Views, settings: EvaluationSettings) -> int:
    """Return the limit on detections per view: `settings.max_detections`, or one that fits the densest."""
    max_box_count = np.diff(views.box_starts).max(initial=0)
    minimum = settings.get_protocol().max_detections or DEFAULT_MAX_DETECTIONS
    return settings.max_detections or max(minimum, math.ceil(MAX_DETECTIONS_PER_BOX * max_box_count))


def get_nms_kind(detector: Inference, settings: EvaluationSettings) -> NmsKind:
    """Return `settings.nms`, except that a head that needs no NMS skips the hard one."""
    return "none" if settings.nms == "hard" and not detector.needs_nms else settings.nms


def compute_view_windows(views: Views) -> np.ndarray:
    """Return (N, 4) xyxy: the region of its original image that each view shows."""
    return np.concatenate([views.origin, views.origin + views.sizes / views.scale], axis=1)


def apply_nms(
    boxes: Tensor,
    scores: Tensor,
    min_score: float,
    iou_threshold: float,
    max_detections: int,
    kind: NmsKind = "hard",
) -> Detections:
    """Apply multi-label, per-class non-maximum suppression to one image. Boxes without area are dropped.

    Args:
        boxes: (A, 4) xyxy.
        scores: (A, C). Each score above `min_score` is a candidate.
        min_score: the exclusive lower bound on scores.
        iou_threshold: a candidate is dropped if its IoU with a better one of its class exceeds this.
        max_detections: the number of highest-scoring detections to return at most.
        kind: "soft" decays scores instead, and "none" keeps every candidate. Both ignore `iou_threshold`.
    """
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1, keepdim=True)
    anchor_indices, labels = torch.nonzero((scores > min_score) & has_area, as_tuple=True)
    scores = scores[anchor_indices, labels]
    if len(scores) > CANDIDATES_PER_DETECTION * max_detections:
        scores, top_indices = scores.topk(CANDIDATES_PER_DETECTION * max_detections)
        anchor_indices, labels = anchor_indices[top_indices], labels[top_indices]
    boxes = boxes[anchor_indices]
    if kind == "soft":
        return _apply_soft_nms(Detections(boxes.cpu(), scores.cpu(), labels.cpu()), min_score, max_detections)
    if kind == "hard":
        keep = batched_nms(boxes, scores, labels, iou_threshold)[:max_detections]
    else:
        keep = scores.argsort(descending=True, stable=True)[:max_detections]
    return Detections(boxes[keep], scores[keep], labels[keep])


def _apply_soft_nms(candidates: Detections, min_score: float, max_detections: int) -> Detections:
    """The Gaussian form of Bodla et al. (2017), "Improving Object Detection With One Line of Code"."""
    order = candidates.labels.argsort(stable=True)
    boxes, scores, labels = (tensor[order].numpy() for tensor in candidates)
    (x1, y1, x2, y2), areas = boxes.T.copy(), compute_areas(boxes)
    class_starts, class_ends = (np.searchsorted(labels, labels, side) for side in ("left", "right"))
    kept_indices: list[int] = []
    kept_scores = []
    while len(kept_indices) < max_detections and scores.max(initial=0) > min_score:
        best = int(scores.argmax())
        kept_indices.append(best)
        kept_scores.append(scores[best])
        rows = slice(class_starts[best], class_ends[best])
        widths = np.minimum(x2[rows], x2[best]) - np.maximum(x1[rows], x1[best])
        heights = np.minimum(y2[rows], y2[best]) - np.maximum(y1[rows], y1[best])
        intersections = np.maximum(widths, 0) * np.maximum(heights, 0)
        ious = intersections / (areas[rows] + areas[best] - intersections)
        scores[rows] *= np.exp(-(ious**2) / SOFT_NMS_SIGMA)
        scores[best] = 0
    keep = order[kept_indices]
    return Detections(
        candidates.boxes[keep], torch.from_numpy(np.array(kept_scores, scores.dtype)), candidates.labels[keep]
    )


def merge_tiles(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    tile_indices: np.ndarray,
    windows: np.ndarray,
    margin: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the detections of an object that appears, complete or truncated, in several tiles of an image.

    Two detections of a class are one object if their IoU is at least 0.5 within the intersection of their
    tiles. The object keeps its highest score. Its box is the highest-scoring one that is not truncated, or
    else the box that encloses all of its parts.

    Args:
        boxes: (D, 4) xyxy, in image pixels.
        scores: (D,).
        labels: (D,).
        tile_indices: (D,) ascending row of `windows` that each detection comes from.
        windows: (T, 4) xyxy region of each tile.
        margin: a box within this distance of an inner tile edge is truncated, in image pixels.

    Returns:
        The (K,) indices of the detections to keep, and their (K, 4) merged boxes.
    """
    image_bounds = np.concatenate([windows[:, :2].min(axis=0), windows[:, 2:].max(axis=0)])
    is_inner_edge = np.abs(windows - image_bounds) > margin
    is_truncated_side = is_inner_edge[tile_indices] & (np.abs(boxes - windows[tile_indices]) <= margin)
    # Padding the windows and the truncated sides gives adjacent tiles without overlap an intersection.
    padded_windows = windows + OUTWARD_SIGNS * margin
    padded_boxes = np.where(is_truncated_side, padded_windows[tile_indices], boxes)
    links = _find_links(padded_boxes, scores, labels, tile_indices, padded_windows)

    merged_boxes, keep = boxes.copy(), np.ones(len(boxes), bool)
    is_complete = ~is_truncated_side.any(axis=1)
    for cluster in _cluster_links(sorted(links, reverse=True), tile_indices.tolist()):
        best, *duplicates = ranked = sorted(cluster, key=lambda index: -scores[index])
        keep[duplicates] = False
        if complete := [index for index in ranked if is_complete[index]]:
            merged_boxes[best] = boxes[complete[0]]
        else:
            merged_boxes[best] = (boxes[ranked] * OUTWARD_SIGNS).max(axis=0) * OUTWARD_SIGNS
    return np.flatnonzero(keep), merged_boxes[keep]


def _detect_in_views(
    detector: Inference, views: Views, settings: EvaluationSettings, batch_size: int
) -> Iterator[Detections]:
    """Yield the detections of each view, in view pixels and on the CPU."""
    max_detections, nms_kind = resolve_max_detections(views, settings), get_nms_kind(detector, settings)
    upper_bounds = torch.tensor(np.tile(views.sizes, 2), dtype=torch.float32, device=detector.device)
    for start in range(0, len(views), batch_size):
        batch = slice(start, start + batch_size)
        boxes, scores = detector(convert_to_images(views.pixels[batch], detector.device))
        # Clipping before NMS compares boxes as they are scored, and leaves those on the padding no area.
        boxes = boxes.clamp(min=0).minimum(upper_bounds[batch, None])
        for view_boxes, view_scores in zip(boxes, scores, strict=True):
            detections = apply_nms(
                view_boxes, view_scores, settings.min_score, settings.nms_iou, max_detections, nms_kind
            )
            yield Detections(*(tensor.cpu() for tensor in detections))


def _find_links(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, tile_indices: np.ndarray, windows: np.ndarray
) -> Iterator[tuple[float, int, int]]:
    """Yield (weight, index, index) for each two detections from different tiles that may be one object."""
    starts = np.searchsorted(tile_indices, np.arange(len(windows) + 1))
    for tile, window in enumerate(windows):
        minima, maxima = np.maximum(window[:2], windows[:, :2]), np.minimum(window[2:], windows[:, 2:])
        for neighbor in np.flatnonzero((maxima > minima).all(axis=1)[:tile]):
            bounds = np.tile(minima[neighbor], 2), np.tile(maxima[neighbor], 2)
            rows, neighbor_rows = (slice(starts[index], starts[index + 1]) for index in (tile, neighbor))
            pairs = find_overlapping_pairs(
                boxes[rows].clip(*bounds),
                labels[rows],
                boxes[neighbor_rows].clip(*bounds),
                labels[neighbor_rows],
            )
            first, second = pairs.box_indices + rows.start, pairs.target_indices + neighbor_rows.start
            weights = pairs.ious * scores[first] * scores[second]
            yield from zip(weights.tolist(), first.tolist(), second.tolist(), strict=True)


def _cluster_links(links: list[tuple[float, int, int]], tile_indices: list[int]) -> set[tuple[int, ...]]:
    """Join linked detections in order. One detection per tile and cluster keeps adjacent objects apart."""
    clusters: dict[int, tuple[int, ...]] = {}
    for _, first, second in links:
        cluster = clusters.get(first, (first,)) + clusters.get(second, (second,))
        if len({tile_indices[index] for index in cluster}) == len(cluster):
            clusters.update(dict.fromkeys(cluster, cluster))
    return set(clusters.values())
