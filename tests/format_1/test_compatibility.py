"""Runs stored by rsablate 0.1.0 open in this version and give the numbers that 0.1.0 gave."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import rsablate

FIXTURE_DIRECTORY = Path(__file__).with_name("fixture")
EXPECTED_DIRECTORY = FIXTURE_DIRECTORY / "expected"
INDEX = json.loads((FIXTURE_DIRECTORY / "index.json").read_bytes())
RUN_IDS = INDEX["run_ids"]
ARCHITECTURE_ARGUMENTS = {
    "baseline_seed_0": ["model=yolov5n"],
    "modified_seed_0": [
        *("model=yolov5n", "attention=se", "attention_stages=[3,4,5]"),
        *("neck=weighted_pan", "upsampler=csc", "box_loss=wiou"),
    ],
    **INDEX["single_run_arguments"],
}
ARCHITECTURE_ARGUMENTS |= {
    f"{row}_seed_1": ARCHITECTURE_ARGUMENTS[f"{row}_seed_0"] for row in ("baseline", "modified")
}
# The tables without their captions, which may be reworded.
TABLE_PATTERNS = {"table.md": r"(?m)^[|#].*$", "table.tex": r"(?s)\\toprule.*?\\bottomrule"}
BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
# The expected CSV files round scores to 4 decimals and pixels to 2.
SCORE_TOLERANCE, PIXEL_TOLERANCE = 2e-4, 0.02

pytestmark = pytest.mark.usefixtures("workspace")


def parametrize_runs(quick):
    """Parametrize over every finished run, marking those outside `quick` as slow."""
    return pytest.mark.parametrize(
        "run_name", [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in RUN_IDS]
    )


def get_run_arguments(run_name):
    config_directory = ["--config-dir", "examples"] if run_name == "user_modules" else []
    return [f"run=runs/{RUN_IDS[run_name]}", *config_directory]


def read_expected_detections(run_name):
    return pd.read_csv(EXPECTED_DIRECTORY / f"{run_name}.boxes.csv")


def assert_detections_equal(actual, expected):
    """Compare in any order, since rounding errors can reorder nearly equal scores."""
    assert list(actual.columns) == list(expected.columns)
    assert len(actual) == len(expected) > 0
    tolerances = {"score": SCORE_TOLERANCE, **dict.fromkeys(BOX_COLUMNS, PIXEL_TOLERANCE)}
    equal = np.ones((len(actual), len(expected)), bool)
    for column in expected:
        left, right = actual[column].to_numpy()[:, None], expected[column].to_numpy()
        equal &= np.abs(left - right) <= tolerances[column] if column in tolerances else left == right
    assert equal.any(0).all()
    assert equal.any(1).all()


def read_run_files():
    return {
        path: path.read_bytes() for run_id in RUN_IDS.values() for path in Path("runs", run_id).glob("*.*")
    }


def test_report_gives_the_stored_tables(run_command):
    run_command("report", "figures=false")
    expected_reports = sorted((EXPECTED_DIRECTORY / "reports").iterdir())
    assert sorted(path.name for path in Path("reports").iterdir()) == [path.name for path in expected_reports]
    for expected_report in expected_reports:
        reports = Path("reports", expected_report.name), expected_report
        pd.testing.assert_frame_equal(*(pd.read_csv(path / "table.csv") for path in reports), rtol=1e-7)
        for name, pattern in TABLE_PATTERNS.items():
            actual, expected = (re.findall(pattern, (path / name).read_text("utf-8")) for path in reports)
            assert actual == expected != []


@pytest.mark.slow
def test_report_draws_figures_and_pictures(run_command):
    run_command("report", "sweep=format_1")
    [report_directory] = Path("reports").iterdir()
    assert any(report_directory.glob("figures/*.png"))
    assert len(list(report_directory.glob("pictures/*.png"))) >= 2  # detections and heat maps


def test_load_results_gives_the_stored_columns():
    expected = pd.read_csv(EXPECTED_DIRECTORY / "results.csv", dtype={"id": str})
    # Through CSV, like the expected values. The unfinished run has no row.
    rsablate.load_results("runs").to_csv("results.csv", index=False)
    actual = pd.read_csv("results.csv", dtype={"id": str})
    assert [Path(directory).name for directory in actual["folder"]] == list(actual["id"])
    assert set(actual.columns) >= set(expected.columns)
    # The migration may rewrite `_target_` paths.
    columns = [name for name in expected if name != "folder" and not name.endswith("._target_")]
    pd.testing.assert_frame_equal(
        *(table[columns].set_index("id").sort_index() for table in (actual, expected))
    )


@parametrize_runs(quick=ARCHITECTURE_ARGUMENTS.keys() - {"baseline_seed_1", "modified_seed_1"})
def test_score_gives_the_stored_metrics(run_command, run_name):
    output = run_command("score", *get_run_arguments(run_name), "split=train", "device=cpu", "json=true")
    [actual] = json.loads(output)["runs"]
    [expected] = json.loads((EXPECTED_DIRECTORY / f"{run_name}.score.json").read_bytes())["runs"]
    assert (actual["id"], actual["label"]) == (RUN_IDS[run_name], expected["label"])
    assert expected["metrics"]["map50"] > 0.1
    actual_metrics = {name: actual["metrics"][name] for name in expected["metrics"]}
    assert actual_metrics == pytest.approx(expected["metrics"], abs=1e-3)
    for class_name, metrics in expected["per_class"].items():
        actual_metrics = {name: actual["per_class"][class_name][name] for name in metrics}
        assert actual_metrics == pytest.approx(metrics, abs=1e-3)


@parametrize_runs(quick=RUN_IDS)
def test_predict_gives_the_stored_detections(run_command, run_name):
    run_files = read_run_files()
    arguments = ["source=data/images/val", "out=predictions", "pictures=false", "device=cpu"]
    run_command("predict", *get_run_arguments(run_name), *arguments)
    assert_detections_equal(pd.read_csv("predictions/val.boxes.csv"), read_expected_detections(run_name))
    assert read_run_files() == run_files


@parametrize_runs(quick=RUN_IDS)
def test_predictor_gives_the_stored_detections(run_name):
    config_directory = "examples" if run_name == "user_modules" else None
    predictor = rsablate.Predictor(f"runs/{RUN_IDS[run_name]}", config_dir=config_directory, device="cpu")
    assert_detections_equal(predictor("data/images/val"), read_expected_detections(run_name))


@parametrize_runs(quick=["user_modules"])
def test_exported_model_outputs_the_stored_detections(run_command, run_name):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_command("export", *get_run_arguments(run_name), "out=model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    class_names = json.loads(metadata["class_names"])
    for image_name, expected in read_expected_detections(run_name).groupby("image"):
        pixels = np.asarray(Image.open(f"data/images/val/{image_name}"), np.float32) / 255
        [boxes], [scores] = session.run(["boxes", "scores"], {"images": pixels.transpose(2, 0, 1)[None]})
        # The model has no NMS, so its outputs are a superset of the detections, before clipping.
        box_errors = np.abs(boxes.clip(0, 64)[:, None] - expected[BOX_COLUMNS].to_numpy()).max(2)
        class_indices = [class_names.index(name) for name in expected["class_name"]]
        score_errors = np.abs(scores[:, class_indices] - expected["score"].to_numpy())
        assert ((box_errors <= PIXEL_TOLERANCE) & (score_errors <= SCORE_TOLERANCE)).any(0).all()


def compute_kernel_norms(run_directory):
    """Return the sorted norms of a run's convolution kernels, which do not depend on the weights' names."""
    weights = torch.load(Path(run_directory, "weights.pt"), weights_only=True)
    return sorted(tensor.norm().item() for tensor in weights.values() if tensor.ndim == 4)


@parametrize_runs(quick=["modified_seed_0", "anchor_free", "user_modules"])
def test_training_starts_from_all_stored_weights(run_command, run_name):
    run_directory = f"runs/{RUN_IDS[run_name]}"
    common_arguments = [argument for argument in INDEX["common_arguments"] if argument != "epochs=100"]
    # At this learning rate, training leaves the loaded weights unchanged.
    arguments = [f"weights={run_directory}", "epochs=1", "recipe.lr=1e-9", "seed=7", "runs_dir=new_runs"]
    run_command("train", *ARCHITECTURE_ARGUMENTS[run_name], *common_arguments, *arguments)
    [result] = rsablate.load_results("new_runs").to_dict("records")
    assert result["pretrained_share"] == 1
    assert compute_kernel_norms(result["folder"]) == pytest.approx(
        compute_kernel_norms(run_directory), rel=1e-5
    )


def test_unfinished_run_is_rejected_as_a_source_of_weights(run_command):
    with pytest.raises(SystemExit) as exit_info:
        run_command("predict", f"run=runs/{INDEX['unfinished_run_id']}", "source=data/images/val")
    assert exit_info.value.code == 2


@pytest.mark.slow
def test_repeating_the_unfinished_command_finishes_a_run(run_command):
    common_arguments = [argument for argument in INDEX["common_arguments"] if argument != "epochs=100"]
    run_command("train", *common_arguments, *INDEX["unfinished_arguments"])
    [result] = rsablate.load_results("runs").query("epochs == 12").to_dict("records")
    assert len(pd.read_csv(Path(result["folder"], "curve.csv"))) == 12


@pytest.mark.slow
def test_repeating_the_study_leaves_the_stored_runs_unchanged(run_command):
    run_files = read_run_files()
    output = run_command("train", "-m", "sweep=format_1", *INDEX["common_arguments"])
    assert "Modified" in output
    assert read_run_files() == run_files
