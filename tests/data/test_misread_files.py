"""File names, sidecar files and rsablate's cache must not change which images, splits or pixels are read."""

import io

import numpy as np
import pytest
from PIL import Image

from rsablate.data.conversion import convert_dataset
from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings

BOXES = [("ship", 8, 6, 24, 18)]
LABEL_LINE = "0 .5 .5 .25 .25\n"
SIDECAR_TEMPLATE = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'


@pytest.mark.parametrize("scene_class", ["train_station", "Train Station", "TrainYard"])
def test_a_railway_class_directory_is_not_the_train_split(load_files, scene_class):
    files = {
        f"{directory}/{split}/{name}/1.{suffix}": content
        for directory, suffix, content in (("images", "jpg", None), ("labels", "txt", LABEL_LINE))
        for split in ("train", "val")
        for name in ("airport", scene_class)
    }
    assert load_files("yolo", files).images["split"].tolist() == ["train", "train", "val", "val"]


def test_coco_files_beside_instances_add_their_split_and_subset(load_files, factory):
    files = {f"images/{stem}.jpg": None for stem in "abc"} | {
        "instances_train.json": factory.format_coco({"a.jpg": BOXES}),
        "test.json": factory.format_coco({"b.jpg": BOXES, "c.jpg": BOXES}),
        "inshore.json": factory.format_coco({"c.jpg": BOXES}),
        "captions_val.json": '{"images": [], "annotations": [{"caption": "a ship"}]}',
    }
    dataset = load_files("coco", files)
    assert dataset.images["split"].tolist() == ["train", "test", "test"]
    assert dataset.subsets["inshore"].tolist() == [2]


def test_a_cache_under_the_root_is_not_read(tmp_path, monkeypatch, factory):
    files = {f"{stem}.jpg": None for stem in ("train", "val")}
    files |= {f"{split}.json": factory.format_coco({f"{split}.jpg": BOXES}) for split in ("train", "val")}
    settings = DataSettings(kind="coco", root=factory.write_files(tmp_path, files))
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    assert load_dataset(settings).fingerprint == load_dataset(settings).fingerprint


@pytest.mark.parametrize("value_range", [None, (0, 1000)])
def test_the_pixel_key_follows_the_nodata_value_of_a_sidecar(load_files, value_range):
    def load_key(sidecar_content=None):
        sidecar_path.unlink(missing_ok=True)
        if sidecar_content:
            sidecar_path.write_text(SIDECAR_TEMPLATE.format(sidecar_content))
        return load_dataset(dataset.settings).images["pixel_key"][0]

    buffer = io.BytesIO()
    Image.fromarray(np.arange(48 * 64, dtype=np.uint16).reshape(48, 64)).save(buffer, "TIFF")
    files = {"train/a.tif": buffer.getvalue(), "train/a.txt": LABEL_LINE, "val/b.jpg": None}
    files["val/b.txt"] = LABEL_LINE
    files["train/a.tif.aux.xml"] = SIDECAR_TEMPLATE.format("<NoDataValue>500</NoDataValue>")
    dataset = load_files("yolo", files, value_range=value_range)
    sidecar_path, masked_key = dataset.root / "train/a.tif.aux.xml", dataset.images["pixel_key"][0]
    assert dataset.read_image(0).reshape(-1, 3)[500].tolist() == [0, 0, 0]
    unmasked_key = load_key()
    assert len({masked_key, unmasked_key, load_key("<NoDataValue>600</NoDataValue>")}) == 3
    assert load_key('<Metadata><MDI key="STATISTICS_MEAN">1</MDI></Metadata>') == unmasked_key


def test_convert_names_the_subsets_that_are_not_read_back(load_files, make_sample, tmp_path):
    subsets = dict.fromkeys(["night", "2019"], "c.jpg")
    notes = convert_dataset(load_files("voc", make_sample("voc"), subsets=subsets), "yolo", tmp_path / "out")
    assert any("not read back: 2019 (val_2019.txt)." in note for note in notes)
    copy = load_dataset(DataSettings(kind="yolo", root=tmp_path / "out", subsets={"2019": "val_2019.txt"}))
    assert list(copy.subsets) == ["2019", "night"]
