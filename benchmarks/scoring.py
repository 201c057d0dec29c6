"""Time the evaluator at the size of DIOR's test split, on generated boxes.

python -m benchmarks.scoring
"""

import time

import numpy as np
import pandas as pd

from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.evaluation.matching import find_best_f1_confidence, match_predictions
from rsablate.evaluation.metrics import summarize_precision

IMAGE_COUNT, BOX_COUNT, DETECTIONS_PER_IMAGE, IMAGE_SIZE = 11_738, 124_445, 300, 800
CLASS_NAMES = [f"class {index}" for index in range(20)]


def generate_boxes(rng: np.random.Generator, count: int) -> pd.DataFrame:
    image_indices = rng.integers(IMAGE_COUNT, size=count)
    top_left = rng.uniform(0, IMAGE_SIZE, (count, 2))
    corners = np.hstack([top_left, top_left + rng.lognormal(3.3, 0.8, (count, 2))])
    return pd.DataFrame(corners, columns=BOX_COLUMNS, dtype=np.float32).assign(
        image=[f"{index}.jpg" for index in image_indices], class_name=rng.choice(CLASS_NAMES, count)
    )


def main() -> None:
    rng = np.random.default_rng(0)
    ground_truth = generate_boxes(rng, BOX_COUNT)
    jittered = ground_truth.assign(score=rng.beta(4, 2, BOX_COUNT))
    jittered[BOX_COLUMNS] += rng.normal(0, 2, (BOX_COUNT, 1))
    noise = generate_boxes(rng, IMAGE_COUNT * DETECTIONS_PER_IMAGE - BOX_COUNT)
    predictions = pd.concat([jittered, noise.assign(score=rng.beta(1, 30, len(noise)))], ignore_index=True)
    ground_truth = ground_truth.assign(difficult=False, crowd=False)

    start = time.perf_counter()
    summary = summarize_precision(predictions, ground_truth, CLASS_NAMES)
    ap_end = time.perf_counter()
    match_predictions(
        predictions, ground_truth, find_best_f1_confidence(predictions, ground_truth, CLASS_NAMES)
    )
    print(f"{len(predictions):,} detections, mAP50 {summary.compute_map()['map50']:.3f}")
    print(f"AP {ap_end - start:.1f} s; best F1, P and R {time.perf_counter() - ap_end:.1f} s")


if __name__ == "__main__":
    main()
