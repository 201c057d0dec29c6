import json
import os
import sys

import pandas as pd
import pytest
from PIL import Image

from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.tracking.logger import open_wandb_logger
from rsablate.tracking.session import check_wandb_installed

CONFIG = {"seed": 1, "attention": {"reduction": 16}, "choices": {"attention": "se"}}
RESULT = {
    "metrics": {"map50": 0.5, "map": 0.3, "map_large": None, "confidence": 0.25},
    "per_class": {"飞机": {"ap50": 0.5}},
    "settings": {"epochs": 2},
    "protocol": {"split": "val"},
    **{"params": 1000, "gflops": 1.5, "train_seconds": 3.0, "images_per_second": 40.0},
}


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "实验 [1]" / "abc123"


@pytest.fixture
def open_logger(logger_settings, run_directory):
    def start(**changes):
        return open_wandb_logger(
            logger_settings(**changes), run_directory, group="study", name="se", config=CONFIG
        )

    return start


@pytest.fixture
def dataset(tmp_path, run_directory):
    root = tmp_path / "data"
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        Image.new("RGB", (2000, 1000), len(split)).save(root / "images" / split / "a.png")
        (root / "labels" / split / "a.txt").write_text("0 0.5 0.5 0.5 0.2\n")
    (root / "data.yaml").write_text(
        json.dumps({"names": ["飞机"], "train": "images/train", "val": "images/val"})
    )
    box = {"image": "images/val/a.png", "class_name": "飞机", "x1": 200, "y1": 200, "x2": 400, "y2": 500}
    run_directory.mkdir(parents=True)
    pd.DataFrame([box | {"score": 0.75}, box | {"score": 0.1}]).to_parquet(
        run_directory / "predictions.parquet"
    )
    return load_dataset(DataSettings(kind="yolo", root=root))


def test_offline_run_holds_curves_scores_and_samples_and_sends_nothing(
    open_logger, run_directory, dataset, offline_runs, server, logged_in, caplog
):
    with open_logger(offline=True, images=True) as logger:
        logger.log_metrics({"epoch": 1, "loss": 2.0, "val_map50": float("nan")})
        logger.log_metrics({"epoch": 2, "loss": 1.0, "val_map50": 0.4})
        logger.log_result(RESULT, dataset, run_directory / "predictions.parquet")
    (run,) = offline_runs(run_directory)
    assert (run.name, run.group, run.exit_code) == ("se", "study", 0)
    assert run.config.items() >= {"attention": "se", "seed": 1, "run_id": "abc123"}.items()
    assert run.config["settings"] == {"attention": {"reduction": 16}}
    first, second, samples = run.history
    assert (first["loss"], "val_map50" in first, second["val_map50"]) == (2.0, False, 0.4)
    assert (samples["epoch"], samples["val_map50"]) == (2, 0.5)
    assert run.summary.items() >= {"map50": 0.5, "ap50/飞机": 0.5, "params": 1000}.items()

    (image_file,), (layers,) = samples["detections.filenames"], samples["detections.all_boxes"]
    assert Image.open(run.files / image_file).size == (1024, 512)
    boxes = {name: json.loads((run.files / layer["path"]).read_bytes()) for name, layer in layers.items()}
    (actual,), (true,) = boxes["predictions"]["box_data"], boxes["ground_truth"]["box_data"]
    assert actual["position"] == {"minX": 0.1, "minY": 0.2, "maxX": 0.2, "maxY": 0.5}
    assert true["position"] == {"minX": 0.25, "minY": 0.4, "maxX": 0.75, "maxY": 0.6}

    assert server.requests == []
    assert not run.kinds & {"stats", "environment", "output_raw"}
    assert [path.name for path in run.files.iterdir()] == ["media"]
    assert "W&B" not in caplog.text


def test_default_run_has_no_imagery_host_or_path(logger_settings, run_directory, dataset, offline_runs):
    paths = {"runs_dir": "/home/private/runs", "weights": "C:\\Users\\Ann private\\best.pt"}
    groups = {"data": {"root": "/home/private/ships"}, "launcher": {"address": "private:6379"}}
    result = RESULT | {"per_class": {"storage tank": {"ap50": 0.5}, "storage_tank": {"ap50": 0.25}}}
    result["metrics"] = RESULT["metrics"] | {"map50@inshore": 0.75}
    (run_directory / "wandb-id.txt").write_text("../../private")
    with open_wandb_logger(
        logger_settings(offline=True),
        run_directory,
        group="study",
        name="weights=/home/private/best.pt seed=0",
        config=CONFIG | paths | groups,
    ) as logger:
        logger.log_result(result, dataset, run_directory / "predictions.parquet")
    (run,) = offline_runs(run_directory)
    assert not list(run_directory.rglob("*.png"))
    assert (run.host, run.is_resumable) == ("", True)
    log = next(run_directory.rglob("*.wandb")).read_bytes()
    assert not [text for text in ("private", str(run_directory.parents[1])) if text.encode() in log]
    assert run.name.endswith("/best.pt seed=0") and run.config["settings"]["data"]["root"].endswith("/ships")
    expected = {"ap50/storage_tank": 0.5, "ap50/storage_tank_": 0.25, "map50_inshore": 0.75}
    assert run.summary.items() >= expected.items()


def test_interrupted_run_finishes_as_failed_and_is_continued(open_logger, run_directory, offline_runs):
    with pytest.raises(KeyboardInterrupt), open_logger(offline=True) as logger:
        logger.log_metrics({"epoch": 1, "loss": 2.0})
        raise KeyboardInterrupt
    with open_logger(offline=True) as logger:
        logger.log_metrics({"epoch": 2, "loss": 1.0})
    before, after = offline_runs(run_directory)
    assert before.id == after.id != run_directory.name
    assert [(run.exit_code, run.history[0]["_step"]) for run in (before, after)] == [(1, 1), (0, 2)]


def test_online_server_gets_one_run_across_resume(
    open_logger, run_directory, offline_runs, server, logged_in, caplog
):
    for epoch in (1, 2):
        with open_logger() as logger:
            logger.log_metrics({"epoch": epoch, "loss": 1 / epoch})
    streams = [(path, body) for path, body in server.requests if path.endswith("/file_stream")]
    history = [body.get("files", {}).get("wandb-history.jsonl", {}) for _, body in streams]
    assert [json.loads(line)["loss"] for part in history for line in part.get("content", [])] == [1, 0.5]
    assert len({path for path, _ in streams}) == 1
    assert sum(name == "RunResumeStatus" for name, _ in server.requests) == 2
    assert offline_runs(run_directory) == []
    assert "W&B" not in caplog.text


def test_without_login_run_is_kept_offline(open_logger, run_directory, offline_runs, server, caplog):
    with open_logger() as logger:
        logger.log_metrics({"epoch": 1, "loss": 2.0})
    (run,) = offline_runs(run_directory)
    assert (run.history[0]["loss"], run.exit_code) == (2.0, 0)
    assert "wandb login" in caplog.text
    assert server.requests == []


@pytest.mark.parametrize("state", ["unresponsive", "unauthorized"])
def test_without_working_server_run_is_kept_offline(
    open_logger, run_directory, offline_runs, server, logged_in, caplog, state
):
    server.state = state
    with open_logger(timeout=1) as logger:
        logger.log_metrics({"epoch": 1, "loss": 2.0})
    (run,) = offline_runs(run_directory)
    assert (run.history[0]["loss"], run.exit_code) == (2.0, 0)
    assert "continues offline" in caplog.text


def test_server_that_dies_in_mid_run_times_out(open_logger, server, logged_in, caplog):
    with open_logger(timeout=2) as logger:
        logger.submit(lambda _: setattr(server, "state", "unresponsive"))
        logger.log_metrics({"epoch": 1, "loss": 2.0})
    assert "wandb sync" in caplog.text


def test_one_failed_update_does_not_drop_later_updates(
    open_logger, run_directory, dataset, offline_runs, caplog
):
    (run_directory / "predictions.parquet").unlink()
    with open_logger(offline=True, images=True) as logger:
        logger.log_result(RESULT, dataset, run_directory / "predictions.parquet")
    (run,) = offline_runs(run_directory)
    assert (run.summary["map50"], run.exit_code) == (0.5, 0)
    assert "predictions.parquet" in caplog.text


def test_error_reporting_is_off_and_wandb_mode_is_obeyed(
    open_logger, run_directory, offline_runs, server, logged_in, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    with open_logger():
        assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    assert (len(offline_runs(run_directory)), server.requests) == (1, [])


def test_missing_extra_is_named(monkeypatch):
    check_wandb_installed()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        with pytest.raises(UserError, match=r"\.\[wandb\].*rsablate directory"):
            check_wandb_installed()
