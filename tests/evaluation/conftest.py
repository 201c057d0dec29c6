from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rsablate.data.readers.listing import BOX_COLUMNS


@pytest.fixture
def make_predictions():
    """Rows of (image, class_name, score, x1, y1, x2, y2) as a DataFrame."""
    return lambda *rows: pd.DataFrame(rows, columns=["image", "class_name", "score", *BOX_COLUMNS])


@pytest.fixture
def make_ground_truth():
    """Rows of (image, class_name, x1, y1, x2, y2) as a DataFrame; `difficult` and `crowd` are indices."""

    def build(*rows, difficult=(), crowd=()):
        ground_truth = pd.DataFrame(rows, columns=["image", "class_name", *BOX_COLUMNS])
        return ground_truth.assign(
            difficult=ground_truth.index.isin(difficult), crowd=ground_truth.index.isin(crowd)
        )

    return build


@pytest.fixture
def generate_dense_scenes():
    """Seeded, overlapping boxes of all sizes, and detections with duplicates, wrong classes and noise."""

    def build(seed, class_names, image_count=6):
        rng = np.random.RandomState(seed)  # its stream is frozen, which test_golden.py needs

        def generate_boxes(count, names, image_limit):
            top_left, sides = rng.uniform(0, 200, (count, 2)), rng.uniform(8, 130, (count, 1))
            bottom_right = top_left + sides * rng.uniform(0.7, 1.3, (count, 2))
            return pd.DataFrame(np.hstack([top_left, bottom_right]), columns=BOX_COLUMNS).assign(
                image=[f"{i}.png" for i in rng.randint(image_limit, size=count)],
                class_name=rng.choice(names, count),
            )

        # The last image and the last class have detections only.
        ground_truth = generate_boxes(120, class_names[:-1], image_count - 1)
        jittered = ground_truth.sample(300, replace=True, random_state=seed)
        jittered[BOX_COLUMNS] += (
            rng.normal(0, 0.07, (300, 4)) * (jittered["x2"] - jittered["x1"]).to_numpy()[:, None]
        )
        jittered["class_name"] = np.where(
            rng.random(300) < 0.15, rng.choice(class_names, 300), jittered["class_name"]
        )
        predictions = pd.concat([jittered, generate_boxes(500, class_names, image_count)], ignore_index=True)
        predictions["score"] = np.concatenate([rng.beta(3, 2, 300), rng.beta(1, 4, 500)])
        return predictions, ground_truth.assign(difficult=rng.random(120) < 0.1, crowd=rng.random(120) < 0.05)

    return build


@pytest.fixture
def run_pycocotools():
    """Return pycocotools' accumulated COCOeval. An annotation id is its row index plus 1."""

    def evaluate(predictions, ground_truth, class_names, size_bins=(32, 96)):
        images = sorted({*predictions["image"], *ground_truth["image"]})

        def to_annotation(row):
            return {
                "image_id": images.index(row.image),
                "category_id": class_names.index(row.class_name),
                "bbox": [row.x1, row.y1, row.x2 - row.x1, row.y2 - row.y1],
            }

        coco_ground_truth = COCO()
        coco_ground_truth.dataset = {
            "info": {},
            "images": [{"id": i} for i in range(len(images))],
            "categories": [{"id": i} for i in range(len(class_names))],
            "annotations": [
                to_annotation(row)
                | {"id": i, "iscrowd": int(row.crowd)}
                | {"area": -1 if row.difficult else (row.x2 - row.x1) * (row.y2 - row.y1)}
                for i, row in enumerate(ground_truth.itertuples(), 1)
            ],
        }
        coco_ground_truth.createIndex()
        coco_detections = coco_ground_truth.loadRes(
            [to_annotation(row) | {"score": row.score} for row in predictions.itertuples()]
        )
        reference = COCOeval(coco_ground_truth, coco_detections, "bbox")
        small, large = np.square(size_bins)
        reference.params.areaRng = [[0, 1e10], [0, small], [small, large], [large, 1e10]]
        reference.params.maxDets = [len(predictions)]
        reference.evaluate()
        reference.accumulate()
        return reference

    return evaluate


@pytest.fixture
def detector_settings():
    """The part of a run's settings that builds a detector, with some groups' options replaced."""

    def build(image_size=64, **choices):
        choices = {"model": "yolov8n", "attention": "none", "neck": "pan", "upsampler": "nearest"} | choices
        groups = {
            group: yaml.safe_load((files("rsablate.conf") / group / f"{option}.yaml").read_bytes())
            for group, option in choices.items()
        }
        return groups | {"attention_stages": [5], "image_size": image_size, "seed": 0}

    return build
