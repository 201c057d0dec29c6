import json
import shutil
import subprocess
import sys
from unittest.mock import DEFAULT, Mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from rsablate import Predictor, predict
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.readers.tree import FileTree
from rsablate.deployment import visualization
from rsablate.deployment.sources import resolve_window_size
from rsablate.errors import UserError
from rsablate.runs.result import RunResult


def test_command_reproduces_the_stored_predictions(run, tiny_data, tmp_path, capsys):
    stored = pd.read_parquet(run / "predictions.parquet")
    scores = np.unique(stored["score"])[-60:].astype(float)
    widest_gap_index = np.diff(scores).argmax()
    confidence = scores[widest_gap_index : widest_gap_index + 2].mean()
    out = tmp_path / "结果 [1]"
    predict.main(
        [f"run={run}", f"source={tiny_data / 'images/val'}", f"out={out}", f"confidence={confidence}"]
    )
    detections, expected = pd.read_csv(out / "val.boxes.csv"), stored[stored["score"] > confidence]
    assert list(detections) == list(stored)
    assert len(detections) == len(expected) > 0
    for column in BOX_COLUMNS:
        assert np.sort(detections[column]) == pytest.approx(np.sort(expected[column]), abs=0.02)
    assert all(rows["score"].is_monotonic_decreasing for _, rows in detections.groupby("image"))
    assert len(list(out.glob("val.boxes/*.png.boxes.jpg"))) == 4
    assert f"{len(detections):,} detection" in capsys.readouterr().out


def test_default_confidence_is_the_stored_one(make_stub_predictor, edit_result, draw_red_boxes):
    pixels = draw_red_boxes(64, 64, (8, 8, 24, 24))
    assert len(make_stub_predictor()(pixels)) == 1
    edit_result(lambda result: result["metrics"].update(confidence=0.95))
    assert (len(make_stub_predictor()(pixels)), len(make_stub_predictor(confidence=0.5)(pixels))) == (0, 1)


@pytest.mark.parametrize(
    ("requested", "tile_size", "long_side", "expected"),
    [
        ("auto", None, 300, None),
        ("auto", None, 1700, None),
        ("auto", None, 1701, 1000),
        ("auto", 512, 300, 512),
        ("whole", 512, 9000, None),
        (256, None, 300, 256),
    ],
)
def test_window_size_preserves_the_training_scale(requested, tile_size, long_side, expected):
    result = RunResult.model_construct(
        settings={"data": {"tile_size": tile_size}}, long_sides={"median": 1000, "max": 1700}
    )
    assert resolve_window_size(requested, result, long_side) == expected


def test_run_stores_the_size_of_its_images(run, tiny_data):
    with Image.open(tiny_data / "images/train/000.png") as image:
        assert json.loads((run / "result.json").read_bytes())["long_sides"]["median"] == max(image.size)


def test_tiled_scene_has_one_complete_box_per_object(make_stub_predictor, draw_red_boxes):
    boxes = [(x, y, x + 24, y + 20) for x in range(4, 560, 70) for y in range(6, 300, 66)]
    boxes.append((20, 370, 420, 390))  # longer than three windows
    detections = make_stub_predictor(window=128)(draw_red_boxes(600, 400, *boxes))
    assert len(detections) == len(boxes)
    errors = np.abs(detections[BOX_COLUMNS].to_numpy()[:, None] - np.array(boxes)).max(axis=2)
    assert errors.min(axis=0).max() <= 2


def test_outputs_overwrite_no_source_or_other_output(make_stub_predictor, draw_red_boxes, tmp_path):
    source = tmp_path / "影像"
    (source / "sub").mkdir(parents=True)
    names = ["a.jpg", "a.png", "a.png.jpg", "sub/a.jpg"]
    for name in names:
        Image.fromarray(draw_red_boxes(64, 64, (8, 8, 24, 24))).save(source / name)
    before = {name: (source / name).read_bytes() for name in names}
    predictor = make_stub_predictor()
    for out in (source / "out", source, source):
        assert list(predictor(source, out)["image"]) == names
    predictor(source / "a.jpg", source)
    assert {name: (source / name).read_bytes() for name in names} == before
    assert len(list((source / "out").rglob("*.jpg"))) == len(names)
    assert {path.name for path in source.glob("*.csv")} == {"影像.boxes.csv", "a.jpg.boxes.csv"}


@pytest.mark.parametrize("source_name", ["images", "images/a.png"])
def test_sources_of_one_name_have_separate_outputs(
    make_stub_predictor, draw_red_boxes, tmp_path, source_name
):
    predictor, out, csv_paths = make_stub_predictor(), tmp_path / "out", []
    sites = ["siteA", "siteB", "other/siteB", "more/siteB"]
    for index, site in enumerate(sites):
        (tmp_path / site / "images").mkdir(parents=True)
        Image.fromarray(draw_red_boxes(64, 64, (index, 8, 24, 24))).save(tmp_path / site / "images/a.png")
    for site in sites * 2:
        csv_paths.append(predictor.predict(tmp_path / site / source_name, out).output_paths.csv_path)
    assert [pd.read_csv(path)["x1"].item() for path in csv_paths] == [0, 1, 2, 3] * 2
    assert len(list(out.rglob("*.jpg"))) == len(sites)
    assert not list(out.glob("backup-*"))


def test_earlier_and_edited_results_of_a_source_are_kept(make_stub_predictor, draw_red_boxes, tmp_path):
    source, out = tmp_path / "a.png", tmp_path / "out"
    Image.fromarray(draw_red_boxes(64, 64, (8, 8, 24, 24))).save(source)
    make_stub_predictor()(source, out)
    expected = {path.name: path.read_bytes() for path in out.glob("a.*")}
    predictor = make_stub_predictor(confidence=0.95)
    assert str(out / "backup-1") in predictor.predict(source, out).format_summary()
    assert {path.name: path.read_bytes() for path in out.glob("backup-1/a.*")} == expected
    (out / "a.png.boxes.csv").write_text("edited")
    predictor(source, out)
    assert [path.read_text() for path in out.glob("backup-2/a.*")] == ["edited"]
    assert pd.read_csv(out / "a.png.boxes.csv").empty


@pytest.mark.parametrize("out_name", [".", "images/train", "detections"])
def test_output_inside_a_dataset_is_not_read_as_data(make_stub_predictor, tiny_data, tmp_path, out_name):
    root = shutil.copytree(tiny_data, tmp_path / "data")
    expected = FileTree(root).list_images()
    for source in ("images/val", "images/val/000.png"):
        make_stub_predictor()(root / source, root / out_name)
    assert len(list(root.rglob("*.jpg"))) == 5 and FileTree(root).list_images() == expected


def test_threads_sets_the_thread_count(run, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", Mock())
    predict.main([f"run={run}", f"source={tiny_data / 'images/val/000.png'}", f"out={tmp_path}", "threads=3"])
    torch.set_num_threads.assert_called_once_with(3)


def test_unreadable_image_is_reported_and_the_others_are_predicted(run, tiny_data, tmp_path, capsys):
    source = shutil.copytree(tiny_data / "images/val", tmp_path / "val")
    (source / "001.png").write_bytes((source / "001.png").read_bytes()[:2000])
    (source / "002.png").write_text("no image")
    with pytest.raises(SystemExit) as exit_info:
        predict.main([f"run={run}", f"source={source}", f"out={tmp_path / 'out'}"])
    assert exit_info.value.code == 1
    assert {path.name[:3] for path in tmp_path.glob("out/*/*.jpg")} == {"000", "003"}
    assert (tmp_path / "out/val.boxes.csv").is_file()
    errors = capsys.readouterr().err
    assert "001.png is skipped" in errors and "002.png is skipped" in errors


def test_csv_escapes_spreadsheet_formulas(make_stub_predictor, edit_result, draw_red_boxes, tmp_path):
    edit_result(lambda result: result["class_names"].__setitem__(0, "=飞机"))
    Image.fromarray(draw_red_boxes(64, 64, (8, 8, 24, 24))).save(tmp_path / "@a.png")
    assert list(make_stub_predictor()(tmp_path / "@a.png", tmp_path)["class_name"]) == ["=飞机"]
    text = (tmp_path / "@a.png.boxes.csv").read_text(encoding="utf-8")
    assert text.startswith("\ufeffimage,")
    assert text.splitlines()[1] == "'@a.png,'=飞机,0.9,8.0,8.0,24.0,24.0"


def test_chinese_names_are_rendered_or_replaced_by_indices(monkeypatch):
    if visualization.find_chinese_font():
        font = visualization.DetectionVisualizer(["飞机"]).font
        assert bytes(font.getmask("飞")) != bytes(font.getmask("机"))
    monkeypatch.setattr(visualization, "find_chinese_font", list)
    assert visualization.DetectionVisualizer(["ship", "飞机"]).display_names == {
        "ship": "ship",
        "飞机": "class 1",
    }


def test_visualization_of_a_large_scene_is_downscaled_with_its_boxes(draw_red_boxes, monkeypatch, tmp_path):
    monkeypatch.setattr(visualization, "MAX_LONG_SIDE", 600)
    detections = pd.DataFrame([["a", 0.9, 300, 600, 900, 900]], columns=["class_name", "score", *BOX_COLUMNS])
    visualizer = visualization.DetectionVisualizer(["a"])
    visualizer.write_image(tmp_path / "a.jpg", draw_red_boxes(1800, 1200, (300, 600, 900, 900)), detections)
    image = np.asarray(Image.open(tmp_path / "a.jpg")).astype(int)
    assert image.shape[1] == 600
    assert image[400:].mean() > 200  # the legend, on white
    assert image[184:198, 102:130].mean() > 50  # the label above the box, on black
    for x, color in ((90, (0, 0, 0)), (100, visualizer.colors["a"]), (110, (255, 0, 0))):
        assert np.abs(image[260, x] - color).max() < 40


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["run=null"], "run=DIR"),
        (["source=null"], "source=PATH"),
        (["source=no such.png"], "no such.png does not exist"),
        (["source={run}"], "contains no images"),
        (["source={run}/result.json"], "result.json is skipped"),
        (["out={run}/result.json"], "Cannot write"),
        (["window=8"], "window=8: must be auto, whole"),
        (["threads=0"], "threads=0"),
        (["confidence=25"], "confidence=25"),
        (["data.bands=[1,2]"], "data.bands must list"),
        (["data.bands=[4,3,2]"], "no band 4"),
        (["confidnce=0.3"], "Did you mean 'confidence'"),
    ],
)
def test_invalid_input_is_named_in_the_error(run, tiny_data, tmp_path, capsys, argv, expected):
    valid_argv = [f"run={run}", f"source={tiny_data / 'images/val'}", f"out={tmp_path / 'out'}"]
    with pytest.raises(SystemExit) as exit_info:
        predict.main([*valid_argv, *(argument.format(run=run) for argument in argv)])
    assert exit_info.value.code == 2
    assert expected in capsys.readouterr().err.partition("Error: ")[2]


def test_invalid_array_source_is_rejected(run, tmp_path):
    predictor = Predictor(run)
    for pixels in (np.zeros((64, 64, 3)), np.zeros((64, 64), np.uint8), np.zeros((0, 64, 3), np.uint8)):
        with pytest.raises(UserError, match=f"uint8 RGB .* got {pixels.dtype}"):
            predictor(pixels)
    with pytest.raises(UserError, match="requires a path as source"):
        predictor(np.zeros((64, 64, 3), np.uint8), tmp_path)


def test_help_and_invalid_run_import_no_torch(tmp_path):
    script = """
import contextlib, sys
from rsablate import export, predict
for command, argv in [(predict, ["--help"]), (predict, ["run=x", "source=y"]), (export, ["run=x"])]:
    with contextlib.suppress(SystemExit):
        command.main(argv)
assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert (process.returncode, process.stderr.count("run=x does not exist")) == (0, 2), process.stderr


def test_auto_window_tolerates_images_slightly_larger_than_uniform_training_images():
    result = RunResult.model_construct(
        settings={"data": {"tile_size": None}}, long_sides={"median": 1000, "max": 1000}
    )
    assert [resolve_window_size("auto", result, long_side) for long_side in (1500, 1501)] == [None, 1000]


def test_options_set_the_windows_and_disable_visualizations(make_stub_predictor, draw_red_boxes, tmp_path):
    Image.fromarray(draw_red_boxes(128, 64, (8, 8, 24, 24))).save(tmp_path / "a.png")
    predictor = make_stub_predictor(window=64, overlap=0.75, batch_size=3, pictures=False)
    predictor.inference = Mock(wraps=predictor.inference, device=predictor.inference.device)
    summary = predictor.predict(tmp_path / "a.png", tmp_path / "out").format_summary()
    assert [len(call.args[0]) for call in predictor.inference.call_args_list] == [3, 2]
    assert "1 image tiled with window=64" in summary
    assert [path.name for path in tmp_path.glob("out/[!.]*")] == ["a.png.boxes.csv"]
    assert predictor.evaluation.max_detections == 1000


def test_interrupt_writes_the_csv_of_finished_images(make_stub_predictor, draw_red_boxes, tmp_path):
    for name in ("a.png", "b.png"):
        Image.fromarray(draw_red_boxes(64, 64, (8, 8, 24, 24))).save(tmp_path / name)
    predictor = make_stub_predictor(pictures=False)
    detector = predictor.inference
    predictor.inference = Mock(
        wraps=detector, device=detector.device, side_effect=[DEFAULT, KeyboardInterrupt]
    )
    with pytest.raises(KeyboardInterrupt):
        predictor(tmp_path, tmp_path)
    [csv_path] = tmp_path.glob("*.csv")
    assert pd.read_csv(csv_path)["image"].tolist() == ["a.png"]
