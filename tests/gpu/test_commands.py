"""What ships, through the commands, on a real GPU."""

import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch

import rsablate
from rsablate import doctor, score, train
from rsablate.data.demo import get_demo_root
from rsablate.progress import RunProgress
from rsablate.training import memory
from rsablate.training.memory import GB
from rsablate.training.module import DetectorModule

pytestmark = pytest.mark.gpu

# SCS-YOLO's anchor head needs more steps than the demo's default to learn it.
EPOCHS = 20
MIN_MAP50 = 0.85

FAULTY_MODULES = """
import torch


class SynchronizeInCapture(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.1)

    def forward(self, x):
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return self.dropout(x)
"""


@pytest.fixture
def train_runs(tmp_path):
    """Run `train` in this process, and return the results in `runs_dir`, oldest first."""

    def run(*arguments, runs_dir="runs"):
        train.main([f"runs_dir={tmp_path / runs_dir}", f"reports_dir={tmp_path / 'reports'}", *arguments])
        paths = sorted((tmp_path / runs_dir).glob("*/result.json"), key=lambda path: path.stat().st_mtime_ns)
        return [json.loads(path.read_bytes()) | {"directory": path.parent} for path in paths]

    return run


@pytest.fixture
def limit_free_memory(monkeypatch):
    """Make the driver report a smaller GPU. The run's own allocator limit then enforces that size."""

    def limit(available_bytes):
        get_available_bytes = memory.get_available_bytes
        for module in ("rsablate.training.memory", "rsablate.studies.preflight"):
            monkeypatch.setattr(
                f"{module}.get_available_bytes",
                lambda *args: min(available_bytes, get_available_bytes(*args)),
            )

    return limit


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("preset", ["ema_slim_yolo", "scs_yolo"])
def test_preset_learns_demo_data_with_cuda_graphs(train_runs, monkeypatch, preset, precision, is_resident):
    if precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("bf16 needs Ampere")
    if not is_resident:
        monkeypatch.setattr(memory, "CACHE_FRACTION", 0)
    [result] = train_runs(f"preset={preset}", f"precision={precision}", f"epochs={EPOCHS}")
    provenance = result["provenance"]
    assert (provenance["cuda_graphs"], provenance["resident_data"]) == (True, is_resident)
    assert provenance["precision"] == precision
    assert result["metrics"]["map50"] > MIN_MAP50


@pytest.mark.parametrize("preset", ["ema_slim_yolo", "scs_yolo"])
def test_overflows_inside_captured_step_are_skipped(train_runs, monkeypatch, preset):
    training_step = DetectorModule.training_step

    def overflow_twice(module, batch, batch_index):
        if (len(module.curve), batch_index) == (2, 5):
            batch = batch._replace(images=batch.images * 1e6)
        if (len(module.curve), batch_index) == (4, 5):
            module.step.loss_scaler.scale.fill_(2.0**24)
        training_step(module, batch, batch_index)

    monkeypatch.setattr(DetectorModule, "training_step", overflow_twice)
    [result] = train_runs(f"preset={preset}", "precision=fp16", f"epochs={EPOCHS}")
    curve = pd.read_csv(result["directory"] / "curve.csv")
    assert (curve["skipped_updates"][[2, 4]] > 0).all()
    assert result["provenance"]["cuda_graphs"] and result["metrics"]["map50"] > MIN_MAP50


def test_interrupted_run_resumes_and_is_scored_and_used(train_runs, monkeypatch, tmp_path, capsys):
    arguments = ["preset=ema_slim_yolo", "precision=fp16", f"epochs={EPOCHS}"]
    arguments.append("callbacks.checkpoint.max_time_fraction=inf")

    def interrupt(progress, row):
        if row["epoch"] == EPOCHS - 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(RunProgress, "on_epoch_end", interrupt)
        train_runs(*arguments)
    [result] = train_runs(*arguments)
    assert f"resumes after epoch {EPOCHS - 2}" in (result["directory"] / "train.log").read_text("utf-8")
    assert result["provenance"]["cuda_graphs"] and result["metrics"]["map50"] > MIN_MAP50

    for device in ("cuda", "cpu"):
        capsys.readouterr()
        score.main([f"run={result['directory']}", f"device={device}", "json=true", f"reports_dir={tmp_path}"])
        map50 = float(re.search(r'"map50": ([\d.]+)', capsys.readouterr().out)[1])
        assert map50 == pytest.approx(result["metrics"]["map50"], abs=0.01)
    image = get_demo_root() / "images" / "val" / "000.png"
    gpu_count, cpu_count = (
        len(rsablate.Predictor(result["directory"], device=device)(image)) for device in ("cuda", "cpu")
    )
    assert cpu_count > 0 and gpu_count == pytest.approx(cpu_count, abs=1)


def test_two_runs_share_one_gpu_and_table_has_graph_fps(tmp_path):
    command = [sys.executable, "-m", "rsablate.train", "-m", "attention=none,se", "device=cuda:0"]
    command += ["launcher=local", "launcher.runs_per_device=2"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=300)
    assert process.returncode == 0, process.stderr
    assert "Training 2 at a time on cuda:0" in process.stderr
    results = [json.loads(path.read_bytes()) for path in tmp_path.glob("runs/*/result.json")]
    assert [result["provenance"]["cuda_graphs"] for result in results] == [True, True]
    assert min(result["metrics"]["map50"] for result in results) > MIN_MAP50
    [table] = tmp_path.glob("reports/*/table.md")
    assert "float32 without TF32, CUDA graph" in table.read_text("utf-8")


def test_failed_capture_trains_eagerly_and_next_run_is_captured(train_runs, tmp_path):
    (tmp_path / "attention").mkdir()
    (tmp_path / "attention" / "faulty.yaml").write_text("_target_: faulty_modules.SynchronizeInCapture")
    (tmp_path / "faulty_modules.py").write_text(FAULTY_MODULES)

    def get_graph_pool_bytes():
        torch.cuda.empty_cache()
        return sum(
            part["total_size"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"])
        )

    initial_bytes = get_graph_pool_bytes()
    [eager] = train_runs("--config-dir", str(tmp_path), "attention=faulty")
    assert "Training continues eagerly" in (eager["directory"] / "train.log").read_text("utf-8")
    assert get_graph_pool_bytes() <= initial_bytes
    _, captured = train_runs("attention=none")
    assert [run["provenance"]["cuda_graphs"] for run in (eager, captured)] == [False, True]
    assert min(run["metrics"]["map50"] for run in (eager, captured)) > MIN_MAP50


@pytest.fixture(scope="module")
def dense_data(tmp_path_factory):
    """Demo scenes of which every eighth has 600 boxes, as DIOR's densest image does."""
    from benchmarks.datasets import make_large_dataset

    root = tmp_path_factory.mktemp("dense")
    return make_large_dataset(
        shutil.copytree(get_demo_root(), root / "demo"), root / "dense", 64, dense_every=8
    )


@pytest.mark.parametrize("model", ["yolov8n", "yolov7_tiny", "yolov3"])
def test_batch_size_named_by_rejection_trains_within_limit(
    train_runs, limit_free_memory, dense_data, tmp_path, capsys, model
):
    limit_free_memory(available_bytes := min(7 * GB, memory.get_available_bytes(torch.device("cuda", 0))))
    arguments = [f"model={model}", "data=yolo", f"data.root={dense_data}", "epochs=2"]
    with pytest.raises(SystemExit, match="2"):
        train_runs(*arguments, "batch_size=128")
    assert not list(tmp_path.glob("runs/*/train.log"))
    [batch_size] = re.findall(r"Set (batch_size=\d+)", capsys.readouterr().err)
    [result] = train_runs(*arguments, batch_size)
    peak_bytes = result["provenance"]["peak_gpu_bytes"]
    with capsys.disabled():
        print(f"\n{model}: {batch_size} takes {peak_bytes / GB:.2f} of {available_bytes / GB:.2f} GB")
    assert result["provenance"]["cuda_graphs"]
    assert 0.6 * available_bytes < peak_bytes <= available_bytes


def test_doctor_finds_no_problem(capsys):
    doctor.main([])
    output = capsys.readouterr().out
    with capsys.disabled():
        print(f"\n{output}")
    assert "a captured step matches an eager one" in output and "No problem found" in output
