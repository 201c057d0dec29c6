"""Seeded, stratified splits that never divide a group of images.

The method follows iterative stratification: "On the Stratification of Multi-label Data"
(Sechidis et al., 2011).
"""

import numpy as np

from rsablate.data.cache import compute_cached, get_cache_path
from rsablate.data.inventory import Inventory
from rsablate.data.readers.split_names import SPLITS
from rsablate.data.settings import DataSettings

# Increment when the same data and seed give a different split.
SPLIT_CACHE_VERSION = 2


def compute_cached_split(
    inventory: Inventory, linked_pairs: np.ndarray | None, settings: DataSettings
) -> list[str]:
    """Split the images by `settings.ratios` and `settings.split_seed`, or load that split from the cache.

    Args:
        inventory: The images and boxes.
        linked_pairs: (P, 2) indices of images that must be in the same split, or None.
        settings: The data settings.

    Returns:
        The split name of each image.
    """
    pairs = np.empty((0, 2), np.int64) if linked_pairs is None else linked_pairs
    labels = inventory.boxes[["image_index", "class_id"]].to_numpy()
    images = inventory.images["image"].tolist()
    key = [SPLIT_CACHE_VERSION, images, labels.tolist(), pairs.tolist(), settings.ratios, settings.split_seed]

    def compute_split() -> dict[str, str]:
        groups = _label_connected_components(len(images), pairs)
        box_counts = np.zeros((groups.max() + 1, len(inventory.class_names)), np.int32)
        np.add.at(box_counts, (groups[labels[:, 0]], labels[:, 1]), 1)
        assignment = assign_groups(
            np.bincount(groups), box_counts, np.array(settings.ratios), settings.split_seed
        )
        return {image: SPLITS[index] for image, index in zip(images, assignment[groups], strict=True)}

    return list(compute_cached(get_cache_path("splits", key), compute_split).values())


def assign_groups(
    group_sizes: np.ndarray, box_counts: np.ndarray, ratios: np.ndarray, seed: int
) -> np.ndarray:
    """Assign each group of images to a split, so that every split has every class where possible.

    Groups with rare classes are assigned first, each to the split with the largest deficit of its classes.

    Args:
        group_sizes: (G,) image count of each group.
        box_counts: (G, C) box count of each group and class.
        ratios: (S,) relative split sizes. A split with ratio 0 receives no group.
        seed: Seed of the order among equally rare groups.

    Returns:
        (G,) indices into `ratios`.
    """
    active_splits = np.flatnonzero(ratios)
    fractions = ratios[active_splits] / ratios.sum()
    capacity = np.diff(np.rint(np.cumsum(fractions) * group_sizes.sum()), prepend=0)
    # The image count is balanced as an extra class, weighted as much as all real classes together.
    counts = np.column_stack([box_counts, group_sizes])
    weights = 1 / np.maximum(1, np.square(counts, dtype=float).sum(axis=0))
    weights[-1] *= len(weights) - 1
    remaining_groups = (counts > 0).sum(axis=0)
    rarest_class_frequency = np.where(counts > 0, remaining_groups, len(group_sizes)).min(axis=1)
    # Groups larger than the smallest split are assigned first, while another split has capacity for them.
    oversize = np.where(group_sizes > max(1, capacity.min()), group_sizes, 0)
    tie_breaker = np.random.default_rng(seed).random(len(group_sizes))

    assigned_counts = np.zeros((len(active_splits), counts.shape[1]))
    assignment = np.empty(len(group_sizes), np.int64)
    for group in np.lexsort((tie_breaker, rarest_class_frequency, -oversize)):
        class_ids = np.flatnonzero(counts[group, :-1])
        lacks_class = assigned_counts[:, class_ids] == 0
        # A split requires this group if no more groups of a class remain than splits that lack the class.
        requires_group = lacks_class[:, remaining_groups[class_ids] <= lacks_class.sum(axis=0)].any(axis=1)
        has_capacity = capacity >= group_sizes[group]
        gains_class = lacks_class.any(axis=1) & has_capacity
        if requires_group.any():
            split = requires_group.argmax()
        elif gains_class.any():
            split = gains_class.argmax()
        elif has_capacity.any():
            deficit = np.outer(fractions, assigned_counts.sum(axis=0) + counts[group]) - assigned_counts
            split = np.where(has_capacity, deficit @ (counts[group] * weights), -np.inf).argmax()
        else:
            split = capacity.argmax()
        assignment[group] = active_splits[split]
        assigned_counts[split] += counts[group]
        capacity[split] -= group_sizes[group]
        remaining_groups[class_ids] -= 1
    return assignment


def _label_connected_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    adjacency = coo_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(node_count, node_count))
    return csgraph.connected_components(adjacency, directed=False)[1]
