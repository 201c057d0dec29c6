import subprocess
import sys

import numpy as np
import pytest

from rsablate.evaluation.matching import (
    compute_class_metrics,
    compute_confusion_matrix,
    find_best_f1_confidence,
    is_counted,
    match_predictions,
)

CLASS_NAMES = ["ship", "飞机", "tank", "never present"]


@pytest.mark.parametrize("seed", range(3))
def test_each_detection_has_the_same_outcome_as_in_pycocotools(generate_dense_scenes, run_pycocotools, seed):
    predictions, ground_truth = generate_dense_scenes(seed, CLASS_NAMES)
    expected = {"true positive": set(), "false positive": set(), "ignored": set()}
    for image in run_pycocotools(predictions, ground_truth, CLASS_NAMES).evalImgs:
        if image and image["aRng"] == [0, 1e10]:
            for detection_id, annotation_id, ignored in zip(
                image["dtIds"], image["dtMatches"][0], image["dtIgnore"][0], strict=True
            ):
                expected[
                    "ignored" if ignored else "true positive" if annotation_id else "false positive"
                ].add(detection_id - 1)
    matches = match_predictions(predictions, ground_truth, 0)
    assert all(expected.values())
    assert set(matches.true_positives.index) == expected["true positive"]
    assert set(matches.false_positives.index) == expected["false positive"]
    assert set(matches.ignored.index) == expected["ignored"]
    assert len(matches.true_positives) + len(matches.false_negatives) == is_counted(ground_truth).sum()


def test_crowd_box_matches_all_detections_inside_and_difficult_box_only_one(
    make_predictions, make_ground_truth
):
    ground_truth = make_ground_truth(
        ("a", "ship", 0, 0, 99, 99), ("b", "ship", 0, 0, 99, 99), crowd=[0], difficult=[1]
    )
    predictions = make_predictions(
        ("a", "ship", 0.9, 0, 0, 9, 9),
        ("a", "ship", 0.9, 20, 20, 29, 29),
        ("b", "ship", 0.9, 0, 0, 9, 9),
        ("b", "ship", 0.9, 0, 0, 90, 90),
    )
    matches = match_predictions(predictions, ground_truth, 0.5)
    assert (list(matches.ignored.index), list(matches.false_positives.index)) == ([0, 1, 3], [2])
    assert matches.true_positives.empty
    assert match_predictions(predictions, ground_truth, 0.95).false_negatives.empty


def test_confusion_matrix_agrees_with_precision_and_recall(generate_dense_scenes):
    matches = match_predictions(*generate_dense_scenes(0, CLASS_NAMES), 0.4)
    counts, class_metrics = (
        compute_confusion_matrix(matches, CLASS_NAMES),
        compute_class_metrics(matches, CLASS_NAMES),
    )
    assert list(class_metrics.index) == CLASS_NAMES[:3]
    np.testing.assert_allclose(counts.diagonal()[:3] / counts.sum(axis=0)[:3], class_metrics["precision"])
    np.testing.assert_allclose(counts.diagonal()[:3] / counts.sum(axis=1)[:3], class_metrics["recall"])


def test_wrong_class_is_one_count_in_the_row_of_the_true_class(make_predictions, make_ground_truth):
    ground_truth = make_ground_truth(("a", "ship", 0, 0, 9, 9), ("a", "ship", 50, 50, 59, 59))
    predictions = make_predictions(("a", "tank", 0.9, 0, 0, 9, 9), ("b", "tank", 0.9, 50, 50, 59, 59))
    counts = compute_confusion_matrix(match_predictions(predictions, ground_truth, 0.25), ["ship", "tank"])
    assert counts.tolist() == [[0, 1, 1], [0, 0, 0], [0, 1, 0]]


def test_best_f1_confidence_maximizes_f1(generate_dense_scenes):
    predictions, ground_truth = generate_dense_scenes(1, CLASS_NAMES)

    def compute_f1(confidence):
        return compute_class_metrics(match_predictions(predictions, ground_truth, confidence), CLASS_NAMES)[
            "f1"
        ].mean()

    best = find_best_f1_confidence(predictions, ground_truth, CLASS_NAMES)
    alternatives = [*np.arange(0, 20) / 20, best - 0.001, best + 0.001]
    assert compute_f1(best) >= max(map(compute_f1, alternatives)) > compute_f1(0)
    assert find_best_f1_confidence(predictions[:0], ground_truth, CLASS_NAMES) == 0.25


def test_modules_used_by_reports_import_no_torch():
    modules = ", ".join(
        [
            "rsablate.evaluation.matching",
            "rsablate.evaluation.settings",
            "rsablate.runs.latency_records",
            "rsablate.scoring.target",
        ]
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True
    )


def test_iou_and_confidence_thresholds_are_inclusive(make_predictions, make_ground_truth):
    ground_truth = make_ground_truth(*[(image, "ship", 0, 0, 10, 10) for image in "abc"])
    predictions = make_predictions(
        ("a", "ship", 0.5, 0, 0, 20, 10),
        ("b", "ship", 0.5, 0, -10, 10, 10),
        ("c", "ship", 0.5, 0, 0, 10, 4.9),
    )
    matches = match_predictions(predictions, ground_truth, 0.5)
    assert (list(matches.true_positives.index), list(matches.false_positives.index)) == ([0, 1], [2])


def test_best_f1_confidence_is_the_median_of_tied_values(make_predictions, make_ground_truth):
    ground_truth = make_ground_truth(("a", "ship", 0, 0, 9, 9))
    predictions = make_predictions(("a", "ship", 0.75, 0, 0, 9, 9), ("b", "ship", 0.25, 0, 0, 9, 9))
    assert find_best_f1_confidence(predictions, ground_truth, CLASS_NAMES) == 0.501
