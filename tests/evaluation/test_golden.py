"""Golden numbers of the evaluator.

A failure means that stored scores are no longer comparable with new ones. If the change is intended, raise
EVALUATOR_REVISION and add its numbers. Never edit those of an existing revision.
"""

import numpy as np
import pytest
import torch

from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.deployment.sources import create_scene_views
from rsablate.evaluation.detection import detect_objects
from rsablate.evaluation.matching import find_best_f1_confidence
from rsablate.evaluation.metrics import compute_metrics
from rsablate.evaluation.settings import EVALUATOR_REVISION, EvaluationSettings

CLASS_NAMES = ["ship", "plane", "tank", "absent"]
# `untiled` and `tiled` hold the detection count, then the sums of score, x1, y1, x2 and y2.
GOLDEN = {
    1: {
        "untiled": [300, 74.37797, 27253.04476, 20521.91147, 47989.40517, 38280.90678],
        "tiled": [1423, 424.43232, 158677.23195, 107732.15443, 198940.82893, 147285.37324],
        "metrics": {
            "map50": 0.623229959,
            "map": 0.383873379,
            "map75": 0.447515747,
            "precision": 0.507092199,
            "recall": 0.725490196,
            "f1": 0.596612116,
            "confidence": 0.615,
            "misses": 28,
            "false_alarms": 79,
            "map_small": 0.351588836,
            "map_medium": 0.406761831,
            "map_large": 0.479186073,
        },
        "confusion": [
            [22, 1, 1, 1, 9],
            [0, 26, 0, 1, 7],
            [0, 0, 26, 0, 8],
            [0, 0, 0, 0, 0],
            [25, 25, 20, 5, 0],
        ],
    }
}


class SeededDetector:
    """Predicts 400 random boxes and scores per view, from a frozen random stream."""

    device = torch.device("cpu")
    needs_nms = True

    def __init__(self):
        self.rng = np.random.RandomState(0)

    def __call__(self, images):
        top_left = self.rng.uniform(-8, 56, (len(images), 400, 2))
        boxes = np.concatenate([top_left, top_left + self.rng.uniform(8, 30, top_left.shape)], axis=-1)
        scores = self.rng.random_sample((len(images), 400, 3)) ** 12
        return torch.tensor(boxes, dtype=torch.float32), torch.tensor(scores, dtype=torch.float32)


@pytest.mark.parametrize(("case", "window_size"), [("untiled", None), ("tiled", 100)])
def test_nms_and_tile_merging_match_the_revision(case, window_size):
    views = create_scene_views(np.zeros((180, 250, 3), np.uint8), window_size, 0.2, 64, lambda fraction: None)
    detections = detect_objects(SeededDetector(), views, EvaluationSettings(), batch_size=1)
    actual = [len(detections), *detections[["score", *BOX_COLUMNS]].to_numpy(np.float64).sum(axis=0)]
    assert actual == pytest.approx(GOLDEN[EVALUATOR_REVISION][case], rel=1e-6)


def test_metrics_match_the_revision(generate_dense_scenes):
    predictions, ground_truth = generate_dense_scenes(0, CLASS_NAMES)
    confidence = find_best_f1_confidence(predictions, ground_truth, CLASS_NAMES)
    results = compute_metrics(predictions, ground_truth, CLASS_NAMES, confidence)
    assert results.metrics == pytest.approx(GOLDEN[EVALUATOR_REVISION]["metrics"], abs=1e-8)
    assert results.diagnostics["confusion"] == GOLDEN[EVALUATOR_REVISION]["confusion"]
