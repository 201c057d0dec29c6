"""From image files to metrics, with a stub detector whose output is known."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

from rsablate.assembly.detector import assemble_detector
from rsablate.data.dataset import load_dataset
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.settings import DataSettings
from rsablate.evaluation.activations import compute_activation_maps
from rsablate.evaluation.evaluator import evaluate_detector, validate_detector
from rsablate.evaluation.samples import select_sample_images
from rsablate.evaluation.settings import EvaluationSettings

CLASS_NAMES = ["red", "绿色", "blue"]


class PatchDetector(nn.Module):
    """Detects each patch that is bright in one channel, which is its class; the score is its brightness."""

    needs_nms = True

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    @property
    def head(self):
        return self

    def forward(self, images):
        return images * self.gain

    def features(self, images):
        return [images]

    def decode(self, images):
        boxes, scores = torch.zeros(len(images), 700, 4), torch.zeros(len(images), 700, 3)
        for i, image in enumerate(images.numpy()):
            channels = image - image.min(axis=0)
            patches = [
                (label, region)
                for label, channel in enumerate(channels)
                for region in ndimage.find_objects(ndimage.label(channel > 0.3)[0])
            ]
            for j, (label, (rows, columns)) in enumerate(patches):
                boxes[i, j] = torch.tensor([columns.start, rows.start, columns.stop, rows.stop])
                scores[i, j, label] = float(channels[label, rows, columns].max())
        return boxes, scores


def write_sample(root, split, name, size, objects, distractors=(), brightness=230):
    """Write an image and its labels. Objects are (class, x1, y1, x2, y2); distractors are dim, unlabeled."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    for patches, value in ((objects, brightness), (distractors, 128)):
        for label, x1, y1, x2, y2 in patches:
            pixels[y1:y2, x1:x2, label] = value
    for directory in ("images", "labels"):
        (root / directory / split).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(root / "images" / split / f"{name}.png")
    lines = [
        f"{label} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} {(x2 - x1) / width} {(y2 - y1) / height}\n"
        for label, x1, y1, x2, y2 in objects
    ]
    (root / "labels" / split / f"{name}.txt").write_text("".join(lines))


def load_samples(root, **settings):
    write_sample(root, "train", "train", (40, 40), [(0, 5, 5, 20, 20)])
    splits = {directory.name: f"images/{directory.name}" for directory in (root / "images").iterdir()}
    (root / "data.yaml").write_text(json.dumps({"names": CLASS_NAMES, **splits}))
    return load_dataset(DataSettings(kind="yolo", root=root, **settings))


def evaluate_stub(dataset, image_size=128, **settings):
    return evaluate_detector(PatchDetector(), dataset, image_size, EvaluationSettings(**settings), 3, "fp32")


@pytest.fixture
def data_root(tmp_path):
    write_sample(tmp_path, "val", "wide", (256, 128), [(0, 20, 20, 60, 40), (1, 136, 8, 256, 128)])
    write_sample(
        tmp_path, "val", "tall", (64, 256), [(0, 10, 200, 50, 250)], distractors=[(0, 10, 10, 40, 40)]
    )
    write_sample(tmp_path, "val", "faint", (128, 128), [(1, 10, 10, 30, 30)], brightness=40)
    write_sample(tmp_path, "val", "sea", (128, 100), [], distractors=[(2, 10, 10, 40, 40)])
    return tmp_path


def test_boxes_are_in_original_pixels_and_metrics_match_manual_counts(data_root):
    evaluation = evaluate_stub(load_samples(data_root))
    wide = evaluation.predictions.query("image == 'images/val/wide.png'").sort_values("x1")
    np.testing.assert_allclose(wide[BOX_COLUMNS], [[20, 20, 60, 40], [136, 8, 256, 128]], atol=0.01)
    half_recall_ap = 51 / 101
    assert evaluation.metrics == pytest.approx(
        {
            **dict.fromkeys(["map50", "map", "map75"], (1 + half_recall_ap) / 2),
            **{"precision": (2 / 3 + 1) / 2, "recall": 0.75, "f1": (0.8 + 2 / 3) / 2, "confidence": 0.25},
            **{"misses": 1, "false_alarms": 2, "map_small": 0.5, "map_medium": 1, "map_large": 1},
        }
    )
    assert evaluation.per_class["绿色"] == pytest.approx(
        {"ap50": half_recall_ap, "ap": half_recall_ap, "precision": 1, "recall": 0.5, "boxes": 2}
    )
    assert evaluation.per_class["blue"] == dict.fromkeys(["ap50", "ap", "precision", "recall"]) | {"boxes": 0}
    assert evaluation.diagnostics["confusion"] == [[2, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0]]
    assert evaluation.diagnostics["pr_curves"]["绿色"] == pytest.approx([1] * 51 + [0] * 50)
    assert [evaluation.protocol[key] for key in ("split", "images", "boxes")] == ["val", 4, 4]


def test_ignored_regions_and_subsets_are_scored(data_root):
    dataset = load_samples(data_root)
    indices = {name[11:-4]: index for index, name in dataset.images["image"].items()}
    regions = [(indices[name], 0, 0, 50, 50) for name in ("faint", "sea", "tall")]
    subsets = {"hard": [indices["faint"], indices["wide"]], "unscored": [dataset.images["split"].idxmin()]}
    evaluation = evaluate_stub(replace(dataset, subsets=subsets), protocol="voc12")
    assert (evaluation.protocol["name"], evaluation.protocol["subsets"]) == ("voc12", ["hard"])
    assert evaluation.metrics["map50@hard"] == pytest.approx(0.75)

    dataset = replace(dataset, ignored_regions=pd.DataFrame(regions, columns=["image_index", *BOX_COLUMNS]))
    assert evaluation.protocol["description"] == "VOC 2012 all-point AP"
    evaluation = evaluate_stub(dataset)
    assert evaluation.protocol["description"] == "COCO AP outside the ignored regions"
    assert [evaluation.metrics[key] for key in ("map50", "misses", "false_alarms")] == [1, 0, 0]
    assert validate_detector(PatchDetector(), dataset, 128, EvaluationSettings(), 2, "fp32")["map50"] == 1


@pytest.mark.parametrize(
    ("needs_nms", "nms", "expected"),
    [(True, "hard", "hard"), (False, "hard", "none"), (False, "soft", "soft")],
)
def test_head_and_key_select_the_nms(data_root, monkeypatch, needs_nms, nms, expected):
    decode = PatchDetector.decode
    monkeypatch.setattr(PatchDetector, "needs_nms", needs_nms)
    monkeypatch.setattr(
        PatchDetector, "decode", lambda *args: [part.repeat(1, 2, 1) for part in decode(*args)]
    )
    evaluation = evaluate_stub(load_samples(data_root), nms=nms)
    scores = evaluation.predictions["score"]
    assert evaluation.protocol["nms"] == expected
    assert (len(scores), (scores > 0.25).sum()) == {"hard": (5, 5), "none": (10, 10), "soft": (10, 5)}[
        expected
    ]


def test_pycocotools_agrees_given_the_stored_predictions(data_root, run_pycocotools, tmp_path):
    dataset = load_samples(data_root)
    evaluation = evaluate_stub(dataset, image_size=64)
    evaluation.predictions.to_parquet(tmp_path / "predictions.parquet")
    stored = pd.read_parquet(tmp_path / "predictions.parquet")
    precision = run_pycocotools(stored, dataset.get_ground_truth("val"), CLASS_NAMES).eval["precision"][
        :, :, :2, 0
    ]
    expected = pytest.approx({"map50": precision[0].mean(), "map": precision.mean()}, abs=1e-6)
    assert {key: evaluation.metrics[key] for key in ("map50", "map")} == expected
    assert validate_detector(PatchDetector(), dataset, 64, EvaluationSettings(), 2, "fp32") == expected


def test_confidence_is_tuned_on_val_when_test_is_reported(data_root):
    write_sample(data_root, "test", "dusk", (128, 128), [(0, 10, 10, 50, 50)], brightness=100)
    dataset = load_samples(data_root)
    default, tuned_on_test, fixed = (
        evaluate_stub(dataset, confidence=rule) for rule in ("auto", "best_f1", 0.3)
    )
    assert 128 / 255 < default.metrics["confidence"] < 230 / 255
    assert (default.protocol["split"], default.protocol["confidence_rule"][-6:]) == ("test", "on val")
    assert [each.metrics["recall"] for each in (default, tuned_on_test, fixed)] == [0, 1, 1]
    assert tuned_on_test.protocol["confidence_rule"].endswith("on test")
    assert (fixed.metrics["confidence"], fixed.protocol["confidence_rule"]) == (0.3, "confidence 0.3")


def test_without_val_split_confidence_is_default_and_validation_is_none(tmp_path):
    write_sample(tmp_path, "test", "only", (128, 128), [(0, 10, 10, 50, 50)])
    dataset = load_samples(tmp_path)
    assert evaluate_stub(dataset).metrics["confidence"] == 0.25
    assert validate_detector(PatchDetector(), dataset, 128, EvaluationSettings(), 2, "fp32")["map50"] is None


def test_image_with_600_objects_has_no_false_negative(tmp_path):
    cars = [(0, x, y, x + 6, y + 6) for x in range(0, 240, 8) for y in range(0, 160, 8)]
    write_sample(tmp_path, "val", "car park", (256, 256), cars)
    evaluation = evaluate_stub(load_samples(tmp_path), image_size=256)
    assert (evaluation.protocol["max_detections"], len(evaluation.predictions)) == (900, 600)
    assert (evaluation.metrics["map"], evaluation.metrics["misses"]) == (pytest.approx(1), 0)


@pytest.mark.parametrize("overlap", [0, 0.25, 0.6])
def test_tiled_scene_has_one_complete_box_per_object(tmp_path, overlap):
    rng = np.random.default_rng(0)
    ships = [
        (0, x + dx, y + dy, x + dx + width, y + dy + height)
        for x in range(0, 360, 36)
        for y in range(0, 252, 36)
        for dx, dy, width, height in [rng.integers([0, 0, 10, 10], [10, 10, 25, 25]).tolist()]
    ]
    wider_than_a_tile = [(1, 20, 100, 370, 150), (2, 90, 30, 290, 230)]
    for name, objects in {
        "ships": ships,
        "runway": wider_than_a_tile[:1],
        "lake": wider_than_a_tile[1:],
    }.items():
        write_sample(tmp_path, "val", name, (384, 256), objects)
    evaluation = evaluate_stub(load_samples(tmp_path, tile_size=128, tile_overlap=overlap))
    actual, expected = (
        sorted(rows[BOX_COLUMNS].to_numpy(float).round().tolist())
        for rows in (evaluation.predictions, evaluation.ground_truth)
    )
    assert actual == expected
    assert evaluation.metrics["map"] == pytest.approx(1)


@pytest.mark.parametrize(("class_bias", "precision"), [(-20, "fp32"), (0, "bf16"), (float("nan"), "fp32")])
def test_untrained_detector_scores_near_zero_and_is_not_modified(
    data_root, detector_settings, class_bias, precision
):
    detector = assemble_detector(detector_settings(), 3).eval()
    for layer in detector.head.get_output_layers():
        nn.init.constant_(layer.bias, class_bias)
    before = {name: value.clone() for name, value in detector.state_dict().items()}
    evaluation = evaluate_detector(detector, load_samples(data_root), 64, EvaluationSettings(), 4, precision)
    assert evaluation.predictions.empty == (class_bias != 0)
    assert 0 <= evaluation.metrics["map"] < 0.1
    json.dumps([evaluation.metrics, evaluation.per_class, evaluation.protocol], allow_nan=False)
    torch.testing.assert_close(detector.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tile_size", [None, 64])
def test_heat_map_covers_its_image_and_peaks_at_the_features(tmp_path, tile_size):
    write_sample(tmp_path, "val", "wide", (256, 128), [(0, 192, 0, 256, 64)])
    write_sample(tmp_path, "val", "empty", (128, 128), [])
    maps = compute_activation_maps(PatchDetector(), load_samples(tmp_path, tile_size=tile_size), 64)
    assert maps["images"].tolist() == ["images/val/wide.png"]
    heat_map = maps["map_0"]
    assert (heat_map.shape, heat_map.dtype) == ((80, 160), np.float16)
    assert heat_map[:36, 124:].min() > 0.95
    assert max(heat_map[44:].max(), heat_map[:, :116].max()) < 0.05


@pytest.mark.parametrize(
    "keys", [{"size_bins": [60, 30]}, {"confidence": 25}, {"max_detections": 0}, {"iou": 1}]
)
def test_invalid_settings_are_rejected_by_key(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        EvaluationSettings(**keys)


def test_evaluation_keys_reach_nms_and_metrics(data_root):
    dataset = load_samples(data_root)
    evaluation = evaluate_stub(dataset, min_score=0.6, max_detections=1, size_bins=(10, 15), nms_iou=0.4)
    assert evaluation.predictions["image"].tolist() == ["images/val/tall.png", "images/val/wide.png"]
    assert [evaluation.metrics[key] for key in ("map_small", "map_medium")] == [None, None]
    assert [evaluation.protocol[key] for key in ("max_detections", "size_bins", "nms_iou")] == [
        1,
        [10, 15],
        0.4,
    ]


def test_sample_images_are_evenly_spaced_in_a_split_without_boxes():
    images = pd.DataFrame({"split": ["train", *["val"] * 12]})
    dataset = SimpleNamespace(images=images, boxes=pd.DataFrame({"image_index": [0]}), scored_split="val")
    assert select_sample_images(dataset) == [2, 5, 8, 11]
