"""Validate a dataset more thoroughly than training does, and compute audit.json and the console text."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.dataset import Dataset, split_dataset
from rsablate.data.images import check_decodable
from rsablate.data.inventory import Inventory, read_inventory
from rsablate.data.overlap.search import find_overlaps
from rsablate.data.problems import Problem, ProblemKind
from rsablate.data.settings import DataSettings

MAX_LISTED_ERRORS = 20


def audit_dataset(settings: DataSettings, quick: bool) -> Dataset:
    """Load a dataset, decoding every image and searching for overlaps unless `quick` is true.

    Returns:
        The dataset without its broken files. Its `problems` list them, sorted by file and line.
    """
    inventory = read_inventory(settings)
    if not quick:
        inventory = _exclude_undecodable_images(inventory)
        find_overlaps(inventory, settings)  # `split_dataset` loads the result from the cache
    dataset = split_dataset(inventory, settings)
    problems = sorted(dataset.problems, key=lambda problem: (problem.file, problem.line or 0))
    return replace(dataset, problems=problems)


def compute_audit_results(dataset: Dataset) -> dict[str, Any]:
    """Return the JSON-serializable counts, problems and overlaps of `dataset`."""
    box_counts, paths, pairs = (
        dataset.count_boxes_per_class(),
        dataset.images["image"].to_numpy(),
        dataset.overlaps,
    )
    cross_split_pairs = None if pairs is None else pairs[is_cross_split(dataset, pairs)]
    return {
        "root": str(dataset.root),
        "images": len(dataset.images),
        "boxes": len(dataset.boxes),
        "difficult_boxes": int(dataset.boxes["difficult"].sum()),
        "crowd_boxes": int(dataset.boxes["crowd"].sum()),
        "most_boxes_in_an_image": int(dataset.boxes["image_index"].value_counts().max()),
        "split_description": dataset.split_description,
        "splits": {
            split: {"images": int((dataset.images["split"] == split).sum()), "boxes": int(counts.sum())}
            for split, counts in box_counts.items()
        },
        "classes": box_counts.assign(all=box_counts.sum(axis=1)).to_dict("index"),
        "problem_counts": Counter(problem.kind.name for problem in dataset.problems),
        "problems": [problem._asdict() | {"kind": problem.kind.name} for problem in dataset.problems],
        "overlaps": None if pairs is None else paths[pairs].tolist(),
        "overlaps_across_splits": None if pairs is None else paths[cross_split_pairs].tolist(),
        "fingerprint": dataset.fingerprint,
    }


def format_audit_report(dataset: Dataset, audit_results: dict[str, Any]) -> str:
    """Return the console text for `dataset` and its `compute_audit_results`."""
    image_counts = {split: counts["images"] for split, counts in audit_results["splits"].items()}
    image_counts["all"] = audit_results["images"]
    box_counts = pd.DataFrame.from_dict(audit_results["classes"], orient="index")
    totals = pd.DataFrame([box_counts.sum(), pd.Series(image_counts)], ["all boxes", "images"])
    with pd.option_context("display.unicode.east_asian_width", True):
        lines = [
            pd.concat([box_counts, totals]).map("{:,}".format).to_string(),
            "",
            *dataset.format_summary(),
        ]
    if audit_results["overlaps"] is not None:
        lines.append(
            f"Pairs of overlapping images: {len(audit_results['overlaps']):,}, "
            f"of which {len(audit_results['overlaps_across_splits']):,} are across splits"
        )
    errors = [f"  {problem}" for problem in dataset.problems if problem.kind is ProblemKind.broken]
    if errors:
        heading = "Training rejects the dataset until these are repaired (problems.txt lists all):"
        lines += ["", heading, *errors[:MAX_LISTED_ERRORS]]
    return "\n".join(lines)


def is_cross_split(dataset: Dataset, pairs: np.ndarray) -> np.ndarray:
    """Return a (P,) mask of the (P, 2) image index `pairs` whose images are in different splits."""
    splits = dataset.images["split"].to_numpy()[pairs]
    return splits[:, 0] != splits[:, 1]


def _exclude_undecodable_images(inventory: Inventory) -> Inventory:
    unique_images = inventory.images.drop_duplicates("digest")
    problems: list[Problem] = []
    decoded = compute_cached_per_file(
        inventory.root, unique_images["image"].tolist(), check_decodable, problems
    )
    valid_digests = unique_images["digest"][unique_images["image"].isin(decoded)]
    return inventory.filter_images(inventory.images["digest"].isin(valid_digests), problems)
