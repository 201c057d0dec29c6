"""The real command with the real client, offline."""

import json
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def data_root(tmp_path):
    root, rng = tmp_path / "data", np.random.default_rng(0)
    for split, number in product(["train", "val"], range(4)):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / "images" / split / f"{number}.png")
        (root / "labels" / split / f"{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (root / "data.yaml").write_text(
        json.dumps({"names": ["ship"], "train": "images/train", "val": "images/val"})
    )
    return root


def test_2x2_sweep_leaves_four_finished_runs_and_summary(tmp_path, data_root, offline_runs, server):
    grid = ["-m", "attention=none,se", "box_loss=ciou,siou", "logger=wandb", "logger.offline=true"]
    grid.append("logger.images=true")
    tiny = ["data=yolo", f"data.root={data_root}", "image_size=64", "epochs=1", "batch_size=4"]
    subprocess.run([sys.executable, "-m", "rsablate.train", *grid, *tiny], cwd=tmp_path, check=True)

    *jobs, summary = runs = offline_runs(tmp_path / "runs")
    assert [(run.job_type, run.exit_code) for run in runs] == [("train", 0)] * 4 + [("summary", 0)]
    assert (len({run.id for run in runs}), len({run.group for run in runs})) == (5, 1)
    slots = {(run.config["attention"], run.config["box_loss"]) for run in jobs}
    assert slots == set(product(["none", "se"], ["ciou", "siou"]))
    for run in jobs:
        result = json.loads((tmp_path / "runs" / run.config["run_id"] / "result.json").read_bytes())
        assert (run.summary["map50"], run.summary["params"]) == (result["metrics"]["map50"], result["params"])
        epoch, final = run.history
        assert (epoch["epoch"], epoch["loss"] > 0, final["detections.count"]) == (1, True, 4)

    (logged,) = summary.history
    table = json.loads((summary.files / logged["table.path"]).read_bytes())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert {(row["attention"], row["box_loss"]) for row in rows} == slots
    assert len({row["fps"] for row in rows}) == 2
    assert (summary.files / logged["figures/pr_curves.path"]).is_file()
    assert server.requests == []
