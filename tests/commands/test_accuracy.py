"""Complete runs. They take minutes; set RSABLATE_TEST_RUNS to a runs_dir to reuse stored ones."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from rsablate import train

pytestmark = pytest.mark.slow


@pytest.fixture
def directory_overrides(tmp_path):
    return [
        f"runs_dir={os.environ.get('RSABLATE_TEST_RUNS', tmp_path / 'runs')}",
        f"reports_dir={tmp_path / 'reports'}",
    ]


def compute_pycocotools_scores(root, predictions):
    """Return mAP50 and mAP50:95 from the label files themselves, with none of rsablate's code."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    names = yaml.safe_load((root / "data.yaml").read_text())["names"]
    images = {f"images/val/{path.name}": path for path in sorted(root.glob("images/val/*"))}
    boxes = []
    for image_id, path in enumerate(images.values()):
        with Image.open(path) as image:
            scale = [1, *image.size, *image.size]
        for label, x, y, w, h in np.loadtxt(root / f"labels/val/{path.stem}.txt", ndmin=2) * scale:
            box = {"image_id": image_id, "category_id": int(label), "bbox": [x - w / 2, y - h / 2, w, h]}
            boxes.append(box | {"id": len(boxes) + 1, "area": w * h, "iscrowd": 0})
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": label} for label in names],
        "annotations": boxes,
    }
    ground_truth.createIndex()
    image_ids, labels = {name: i for i, name in enumerate(images)}, {name: i for i, name in names.items()}
    detections = [
        [
            image_ids[row.image],
            row.x1,
            row.y1,
            row.x2 - row.x1,
            row.y2 - row.y1,
            row.score,
            labels[row.class_name],
        ]
        for row in predictions.itertuples()
    ]
    scorer = COCOeval(ground_truth, ground_truth.loadRes(np.array(detections)), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[1], scorer.stats[0]


def test_yolov8n_learns_nwpu_and_pycocotools_agrees(shared_data, directory_overrides, capsys):
    root = shared_data / "nwpu-640"
    train.main(["data=yolo", f"data.root={root}", "image_size=320", "epochs=30", *directory_overrides])
    run = Path(capsys.readouterr().out.rpartition("The run is in ")[2].strip())
    metrics = json.loads((run / "result.json").read_text())["metrics"]
    assert metrics["map50"] >= 0.68
    expected = compute_pycocotools_scores(root, pd.read_parquet(run / "predictions.parquet"))
    assert (metrics["map50"], metrics["map"]) == pytest.approx(expected, abs=0.003)


def test_every_row_of_the_demo_learns(directory_overrides, tmp_path):
    train.main(["-m", "attention=se,ca,cbam,smca", *directory_overrides])
    [report] = (tmp_path / "reports").iterdir()
    assert list(pd.read_csv(report / "table.csv")["map50_mean"] >= 0.5) == [True] * 4
    assert "demo" in (report / "table.md").read_text(encoding="utf-8").lower()


@pytest.mark.parametrize("study", ["kuang_ablation", "cheng_ablation"])
def test_the_ablations_run_to_their_tables_on_demo_data(study, directory_overrides, tmp_path):
    train.main(
        ["-m", f"sweep={study}", "data=demo", "epochs=1", "image_size=64", "seed=0", *directory_overrides]
    )
    [report] = (tmp_path / "reports").iterdir()
    assert list(pd.read_csv(report / "table.csv")["status"]) == ["finished"] * 8
