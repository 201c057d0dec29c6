import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from rsablate.data.views import (
    PAD_VALUE,
    assign_boxes_to_windows,
    compute_tile_windows,
    compute_view_sizes,
    load_views,
)
from rsablate.errors import UserError


@pytest.fixture
def scene_files(make_sample, factory):
    """A 600 × 400 validation image with 600 white squares."""
    pixels = np.zeros((400, 600, 3), np.uint8)
    boxes = [("ship", x, y, x + 12, y + 12) for x in range(4, 600, 20) for y in range(4, 400, 20)]
    for _, x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 255
    files = {name: content for name, content in make_sample("yolo").items() if not name.startswith("val")}
    return files | {
        "val/images/e.png": cv2.imencode(".png", pixels)[1].tobytes(),
        "val/labels/e.txt": factory.format_yolo(boxes, (600, 400)),
    }


@pytest.mark.parametrize("tile_size", [None, 150])
def test_view_boxes_align_with_pixels(load_files, scene_files, tile_size):
    dataset = load_files("yolo", scene_files, tile_size=tile_size)
    views = load_views(dataset, "val", 300)
    assert len(views) == (20 if tile_size else 1)
    restored = set()
    for view in range(len(views)):
        for box in views.boxes[views.box_starts[view] : views.box_starts[view + 1]]:
            x1, y1, x2, y2 = box.round().astype(int)
            assert views.pixels[view, y1:y2, x1:x2].mean() > 225
            restored.add(tuple((box.reshape(2, 2) / views.scale[view] + views.origin[view]).ravel().round()))
    assert restored >= set(map(tuple, dataset.get_ground_truth("val").iloc[:, 2:6].to_numpy()))
    assert len(dataset.get_ground_truth("val")) == 600


def test_content_is_top_left_and_absent_split_is_empty(load_files, scene_files):
    dataset = load_files("yolo", scene_files)
    views = load_views(dataset, "val", 30)
    assert views.sizes.tolist() == [[30, 20]]
    assert (views.pixels[0, 20:] == PAD_VALUE).all()
    assert np.abs(views.pixels[0, :20] - 255 * 0.36).max() < 1  # the area filter gives the mean
    assert len(load_views(dataset, "test", 30)) == 0


def test_tiles_cover_scene_and_every_box_is_assigned():
    rng = np.random.default_rng(0)
    windows = compute_tile_windows(20_000, 900, 1024, 0.2)
    assert windows[0].tolist() == [0, 0, 1024, 900] and windows[-1, 2] == 20_000
    assert (windows[:-1, 2] - windows[1:, 0] >= 0.2 * 1024).all()
    starts = rng.uniform(0, [14_000, 400], (300, 2))
    boxes = np.hstack([starts, starts + rng.uniform(1, [6_000, 500], (300, 2))])
    assert set(np.concatenate(assign_boxes_to_windows(boxes, windows))) == set(range(300))


def test_tiles_are_split_by_scene(load_files, scene_files):
    dataset = load_files("yolo", scene_files, tile_size=150, split="random", ratios=(1, 1, 0))
    train, val = (set(load_views(dataset, split, 32).image_index) for split in ("train", "val"))
    assert train and val and not train & val


def test_cache_is_built_once_and_root_is_unmodified(load_files, make_sample, factory, tmp_path, monkeypatch):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    root = factory.write_files(tmp_path / "遥感 data [1]", make_sample("yolo"))
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    dataset = load_files("yolo", {}, split="grouped")
    with ThreadPoolExecutor(3) as pool:
        views = list(pool.map(lambda _: load_views(dataset, "train", 32), range(3)))
    assert len(list(tmp_path.glob("cache/pixels/*.rgb"))) == 1
    assert all(result.pixels[-1].any() and not result.pixels.flags.writeable for result in views)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_modified_files_invalidate_cache(load_files, make_sample, factory):
    first = load_files("yolo", make_sample("yolo") | {"val/labels/c.txt": "0 .5 .5 .2 .2"})
    pixels = load_views(first, "val", 32).pixels
    label = first.root / "val/labels/c.txt"
    modified_ns = label.stat().st_mtime_ns + 10**9
    label.write_text("1 .5 .5 .2 .2")
    os.utime(label, ns=(modified_ns, modified_ns))
    second = load_files("yolo", {"val/images/c.jpg": factory.encode_image(48, 64)})
    assert second.get_ground_truth("val")["class_name"].tolist() == ["ship"]
    assert not np.array_equal(load_views(second, "val", 32).pixels, pixels)


def test_failed_build_leaves_no_cache_file(load_files, make_sample, factory, tmp_path, monkeypatch):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    dataset = load_files("yolo", make_sample("yolo") | {"val/images/d.jpg": factory.encode_image()[:1200]})
    with pytest.raises(UserError, match=r"d.jpg: cannot be decoded"):
        load_views(dataset, "val", 32)
    assert not list(tmp_path.glob("cache/pixels/*.rgb*"))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(UserError, match="RSABLATE_CACHE"):
        load_views(dataset, "train", 32)


def test_box_is_a_target_where_its_visible_fraction_reaches_the_threshold():
    windows = np.array([[0, 0, 100, 100], [100, 0, 200, 100]])
    boxes = np.array([[29, 0, 129, 10], [31, 0, 131, 10]], float)
    assert [indices.tolist() for indices in assign_boxes_to_windows(boxes, windows)] == [[0, 1], [1]]


def test_scene_smaller_than_a_tile_has_the_scale_of_a_tile():
    assert compute_view_sizes(np.array([[64, 48]]), 128, 32).tolist() == [[16, 12]]


def test_crowds_are_not_targets_but_difficult_boxes_are(load_files, make_sample):
    dataset = load_files("yolo", make_sample("yolo"))
    boxes = dataset.boxes.assign(crowd=[True, False, False, False], difficult=[False, True, False, False])
    views = load_views(replace(dataset, boxes=boxes), "train", 32)
    assert (views.labels.tolist(), views.box_starts.tolist()) == ([2, 1], [0, 1, 2])


def test_cache_key_includes_bands(load_files, make_sample):
    rgb = load_views(load_files("yolo", make_sample("yolo")), "val", 32).pixels
    bgr = load_views(load_files("yolo", {}, bands=[3, 2, 1]), "val", 32).pixels
    assert np.array_equal(bgr, rgb[..., ::-1])


def test_stale_partial_file_is_removed(load_files, make_sample, tmp_path, monkeypatch):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    dataset = load_files("yolo", make_sample("yolo"))
    load_views(dataset, "val", 32)
    [path] = tmp_path.glob("cache/pixels/*.rgb")
    stale_path = path.rename(path.with_name(f".{path.name}.partial"))
    load_views(dataset, "val", 32)
    assert path.exists() and not stale_path.exists()


def test_truncated_pixel_cache_is_rebuilt(load_files, make_sample, tmp_path, monkeypatch):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    dataset = load_files("yolo", make_sample("yolo"))
    expected = np.array(load_views(dataset, "val", 32).pixels)
    [path] = tmp_path.glob("cache/pixels/*.rgb")
    os.truncate(path, 100)
    np.testing.assert_array_equal(load_views(dataset, "val", 32).pixels, expected)
