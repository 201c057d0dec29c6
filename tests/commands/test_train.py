import json
import shutil

import pandas as pd
import pytest
import torch

from rsablate import train
from rsablate.data.demo import write_scenes


def read_results(runs_dir):
    return {path.parent: json.loads(path.read_text()) for path in runs_dir.glob("*/result.json")}


def load_weights(runs_dir):
    [run] = read_results(runs_dir)
    return torch.load(run / "weights.pt", weights_only=True)


def test_a_run_writes_the_documented_files(tiny_run, tiny_data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train.main([*tiny_run, "attention=se", "attention.reduction=4", "seed=3", "evaluation.min_score=0"])
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    [(run_directory, result)] = read_results(tmp_path / "runs").items()
    assert str(run_directory) in capsys.readouterr().out
    assert {path.name for path in run_directory.iterdir()} == {
        *("result.json", "config.yaml", "weights.pt", "curve.csv", "train.log", "predictions.parquet"),
        *("truth.parquet", "diagnostics.json", "activations.npz"),
    }
    assert (result["format"], result["seed"], result["choices"]["attention"]) == (2, 3, "se")
    assert all(0 <= result["metrics"][name] <= 1 for name in ("map50", "map", "precision", "recall"))
    assert min(result["params"], result["gflops"], result["train_seconds"]) > 0
    assert {"versions", "device", "data_fingerprint", "split"} <= set(result["provenance"])
    assert list(pd.read_csv(run_directory / "curve.csv")["epoch"]) == [1, 2]
    predictions = pd.read_parquet(run_directory / "predictions.parquet")
    assert list(predictions) == ["image", "class_name", "score", "x1", "y1", "x2", "y2"]
    assert all((tiny_data / image).is_file() for image in predictions["image"].unique())
    assert 64 < predictions["x2"].max() <= 192  # original pixels, not the network's


def test_the_same_seed_gives_the_same_result(tiny_run, tmp_path):
    for name in "ab":
        train.main([*tiny_run, "threads=2", "box_loss=wiou", f"runs_dir={tmp_path / name}"])
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(tmp_path / "b"), rtol=0, atol=0)
    [first], [second] = (read_results(tmp_path / name).values() for name in "ab")
    assert first["metrics"] == second["metrics"]


def test_the_test_split_is_reported_and_nothing_is_selected_on_it(tiny_run, tmp_path):
    write_scenes(tmp_path / "a", {"train": 8, "val": 3, "test": 3})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    # An untrained detector matches boxes as large as the image, so the best-F1 threshold depends on them.
    for path in [*tmp_path.glob("*/labels/val/*.txt"), *tmp_path.glob("b/labels/test/*.txt")]:
        path.write_text("".join(f"{label} 0.5 0.5 0.9 0.9\n" for label in range(3)))
    for name in "ab":
        directories = [f"data.root={tmp_path / name}", f"runs_dir={tmp_path / 'runs' / name}"]
        train.main([*tiny_run, *directories, "evaluation.min_score=0"])
    torch.testing.assert_close(
        load_weights(tmp_path / "runs/a"), load_weights(tmp_path / "runs/b"), rtol=0, atol=0
    )
    [(run_directory, first)], [(_, second)] = (
        read_results(tmp_path / "runs" / name).items() for name in "ab"
    )
    assert first["provenance"]["split"] == "test"
    assert first["metrics"]["map50"] != second["metrics"]["map50"]
    assert first["metrics"]["confidence"] == second["metrics"]["confidence"] != 0.25  # the untuned value
    assert pd.read_parquet(run_directory / "truth.parquet")["image"].str.startswith("images/test/").all()


def test_a_run_starts_from_another_and_attention_loses_no_weight(tiny_run, tmp_path):
    train.main(tiny_run)
    [(source, base)] = read_results(tmp_path / "runs").items()
    train.main([*tiny_run, f"weights={source}", "attention=ca", f"runs_dir={tmp_path / 'next'}"])
    [result] = read_results(tmp_path / "next").values()
    assert base["pretrained_share"] is None
    assert result["pretrained_share"] == pytest.approx(base["params"] / result["params"])


def test_a_grid_ends_with_its_table(tiny_run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train.main(["-m", *tiny_run, "epochs=1", "attention=se,ca", "attention.reduction=4", "seed=0,1"])
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "reports"}
    [report] = (tmp_path / "reports").iterdir()
    assert list(pd.read_csv(report / "table.csv")["attention"]) == ["se", "ca"]
    assert "±" in (report / "table.md").read_text(encoding="utf-8")
    assert "mAP50" in capsys.readouterr().out
    in_order = sorted(
        read_results(tmp_path / "runs").items(), key=lambda run: (run[0] / "result.json").stat().st_mtime
    )
    assert [result["seed"] for _, result in in_order] == [0, 0, 1, 1]


def test_the_worked_examples_train(tiny_run, tmp_path, request):
    examples = request.config.rootpath / "examples"
    slots = {
        path.parent.name: path.stem for path in examples.glob("*/*.yaml") if path.parent.name != "sweeps"
    }
    assert set(slots) == {"attention", "neck", "upsampler", "box_loss"}
    train.main(
        [*tiny_run, "--config-dir", str(examples), *(f"{slot}={name}" for slot, name in slots.items())]
    )
    [result] = read_results(tmp_path / "runs").values()
    assert slots.items() <= result["choices"].items()
