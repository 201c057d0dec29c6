import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest

from rsablate.data import demo
from rsablate.data.cache import build_cached_path, compute_cached
from rsablate.data.views import load_views

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "one_bit": lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:],
    "other_json": lambda content: b"[1]",
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def corrupt_files(paths, corruption):
    paths = [path for path in paths if path.is_file() and path.suffix != ".lock"]
    assert paths
    for path in paths:
        modified_ns = path.stat().st_mtime_ns + 10**9  # file timestamps are coarser than this test
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
        os.utime(path, ns=(modified_ns, modified_ns))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_json_entry_is_computed_again(cache_directory, corruption):
    path, compute = cache_directory / "a.json", Mock(return_value=(1, 2))
    assert [compute_cached(path, compute) for _ in range(2)] == [[1, 2]] * 2
    corrupt_files([path], corruption)
    assert (compute_cached(path, compute), compute.call_count) == ([1, 2], 2)


@pytest.mark.parametrize("corruption", ["truncated", pytest.param("one_bit", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "pattern", ["files/*", "overlaps/*", "splits/*", "pixels/*.rgb", "pixels/*.manifest"]
)
def test_corrupt_dataset_entries_are_rebuilt(load_files, make_sample, cache_directory, pattern, corruption):
    def load_content():
        dataset = load_files("yolo", {}, split="grouped", ratios=[1, 1, 0])
        return dataset.fingerprint, np.array(load_views(dataset, "train", 32).pixels).tobytes()

    load_files("yolo", make_sample("yolo"))
    expected = load_content()
    corrupt_files(cache_directory.glob(pattern), corruption)
    assert load_content() == expected


def test_corrupt_or_missing_demo_file_is_rebuilt(monkeypatch):
    monkeypatch.setattr(demo, "SCENE_COUNTS", {"train": 1, "val": 1})
    path = demo.get_demo_root() / "labels/train/000.txt"
    expected = path.read_bytes()
    for damage in (lambda: corrupt_files([path], "empty"), path.unlink):
        damage()
        demo.get_demo_root()
        assert path.read_bytes() == expected


def test_copied_entry_is_not_rebuilt(cache_directory, tmp_path):
    build = Mock(side_effect=lambda path: path.write_text("content"))
    build_cached_path(cache_directory / "a.rgb", build)
    copy = shutil.copytree(cache_directory, tmp_path / "copy", copy_function=shutil.copyfile)
    assert (build_cached_path(copy / "a.rgb", build).read_text(), build.call_count) == ("content", 1)


def test_failed_build_leaves_no_entry(cache_directory):
    def build(path):
        path.write_text("incomplete")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        build_cached_path(cache_directory / "a.rgb", build)
    assert {path.suffix for path in cache_directory.iterdir()} <= {".lock"}
