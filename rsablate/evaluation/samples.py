"""The sample images of a dataset that heat maps and other visualizations show. Imports no torch."""

import numpy as np

from rsablate.data.dataset import Dataset

SAMPLE_COUNT = 4


def select_sample_images(dataset: Dataset) -> list[int]:
    """Return up to `SAMPLE_COUNT` row indices of `dataset.images`, evenly spaced over the scored split.

    Images with boxes are preferred. The choice depends only on the dataset, so all its runs share it.
    """
    scored = np.flatnonzero(dataset.images["split"] == dataset.scored_split)
    annotated = np.intersect1d(scored, dataset.boxes["image_index"])
    candidates = annotated if len(annotated) else scored
    chunks = np.array_split(candidates, min(SAMPLE_COUNT, len(candidates)))
    return [int(chunk[len(chunk) // 2]) for chunk in chunks]
