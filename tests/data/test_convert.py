import json

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from rsablate import convert
from rsablate.data.conversion import convert_dataset
from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings
from rsablate.data.views import load_views
from rsablate.errors import UserError

FORMATS = ["yolo", "coco"]


def convert_and_load(dataset, label_format, out):
    notes = convert_dataset(dataset, label_format, out)
    return load_dataset(DataSettings(kind=label_format, root=out)), " ".join(notes)


def describe_content(dataset):
    """Return everything that training and scoring read, independently of file names."""

    def list_rows(table, index):
        return table[table["image_index"] == index].drop(columns="image_index").to_numpy(float).tolist()

    images = [
        (
            dataset.read_image(index).tobytes(),
            split,
            list_rows(dataset.boxes, index),
            list_rows(dataset.ignored_regions, index),
            sorted(name for name, members in dataset.subsets.items() if index in members),
        )
        for index, split in dataset.images["split"].items()
    ]
    return dataset.class_names, sorted(images)


@pytest.fixture
def flagged_files(factory):
    boxes = [("plane", 1.125, 2.333, 20.001, 30), ("ship", 30, 5, 50, 25), ("油罐", 2, 35, 12, 45)]
    files = factory.make_dataset_files("coco", {"train": {"a": boxes}, "val": {"c": boxes}})
    document = json.loads(files["annotations/instances_val.json"])
    document["annotations"][1]["difficult"] = document["annotations"][2]["iscrowd"] = 1
    return files | {"annotations/instances_val.json": json.dumps(document)}


@pytest.mark.parametrize("label_format", FORMATS)
@pytest.mark.parametrize(
    "settings",
    [
        {"subsets": {"near shore": "val/images/c*"}},
        {"keep_classes": ["ship", "010"]},
        {"split": "random", "ratios": [2, 1, 1]},
        {"split": "random", "ratios": [2, 1, 1], "train_on_val": True},
        {"bands": [3, 2, 1], "value_range": [0, 4000]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_round_trip_gives_the_same_dataset(load_files, factory, tmp_path, label_format, settings):
    boxes = [("ship", 1.125, 2.333, 20.001, 30), ("010", 30, 5, 47, 25), ("ignored region", 0, 40, 20, 47)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    deep_pixels = np.random.default_rng(0).integers(4000, size=(48, 64, 3), dtype=np.uint16)
    images = {
        "train/images/a.jpg": None,
        "train/images/rotated.jpg": factory.encode_image(exif=exif),
        "train/images/deep.tif": cv2.imencode(".tif", deep_pixels)[1].tobytes(),
        "val/images/A.JPG": None,
        "val/images/c 图.jfif": None,
        "val/images/d.jpg": None,
    }
    labels = {
        name.replace("images", "xml").rpartition(".")[0] + ".xml": factory.format_voc(boxes, (0, 0))
        for name in images
    }
    labels["val/xml/d.xml"] = factory.format_voc([("油罐", 1, 2, 30, 40), *boxes])
    background = {"train/images/empty.jpg": None, "train/xml/empty.xml": factory.format_voc([])}
    dataset = load_files("voc", images | labels | background, **settings)
    actual, notes = convert_and_load(dataset, label_format, tmp_path / "输出")
    assert describe_content(actual) == describe_content(dataset)
    assert len(dataset.ignored_regions) == 6 and "Ignored regions" in notes and "8-bit RGB PNG" in notes


def test_coco_keeps_flags_and_pycocotools_reads_it(load_files, flagged_files, tmp_path):
    dataset = load_files("coco", flagged_files)
    assert describe_content(convert_and_load(dataset, "coco", tmp_path / "out")[0]) == describe_content(
        dataset
    )
    coco = pytest.importorskip("pycocotools.coco").COCO(tmp_path / "out/annotations/instances_val.json")
    assert [(row["iscrowd"], row["area"]) for row in coco.anns.values()][1:] == [(0, 400), (1, 100)]
    assert [(tmp_path / "out/images/val" / row["file_name"]).read_bytes() for row in coco.imgs.values()] == [
        (dataset.root / "val/images/c.jpg").read_bytes()
    ]


def test_yolo_states_the_flags_that_it_cannot_hold(load_files, flagged_files, tmp_path):
    actual, notes = convert_and_load(load_files("coco", flagged_files), "yolo", tmp_path / "out")
    assert actual.get_ground_truth("val")["class_name"].tolist() == ["plane", "ship"]
    assert actual.ignored_regions.to_numpy().tolist() == [[1, 2, 35, 12, 45]]
    assert "Difficult boxes written as ordinary ones" in notes and "Crowd regions written as ignored" in notes
    assert "Crowd regions" in (tmp_path / "out/README.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("label_format", FORMATS)
def test_tiles_are_the_training_views(load_files, flagged_files, tmp_path, label_format):
    def list_views(dataset):
        views = load_views(dataset, "train", 32)
        targets = np.split(np.column_stack([views.boxes, views.labels]), views.box_starts[1:-1])
        return sorted(
            (pixels.tobytes(), rows.tolist()) for pixels, rows in zip(views.pixels, targets, strict=True)
        )

    dataset = load_files("coco", flagged_files, tile_size=32)
    actual, notes = convert_and_load(dataset, label_format, tmp_path / "out")
    assert list_views(actual) == list_views(dataset) and "tiles of 32 px" in notes
    last_source = json.loads((tmp_path / "out/sources.jsonl").read_text().splitlines()[-1])
    assert last_source == {
        "image": "images/val/c__32_16.png",
        "source": "val/images/c.jpg",
        "origin": [32, 16],
    }


def test_command_overwrites_nothing_and_its_output_is_not_source_data(
    make_sample, factory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(factory.write_files(tmp_path, make_sample("voc")))
    settings = DataSettings(kind="voc", root=tmp_path)
    expected = load_dataset(settings)
    convert.main(["data=voc", "data.root=."])
    [label_path] = tmp_path.glob(f"converted/voc-yolo-{expected.fingerprint[:8]}/labels/train/a.txt")
    assert load_dataset(settings).problems == expected.problems
    label_path.write_text("edited")
    for argument, message in [
        ("out=null", "not an empty"),
        ("out=val", "out=val"),
        ("format=voc", "format=voc"),
    ]:
        with pytest.raises(SystemExit):
            convert.main(["data=voc", "data.root=.", argument])
        assert message in capsys.readouterr().err
    assert label_path.read_text() == "edited"


def test_failure_leaves_no_output(load_files, make_sample, factory, tmp_path):
    dataset = load_files(
        "voc", make_sample("voc") | {"val/images/d.jpg": factory.encode_image()[:1200]}, bands=[1]
    )
    with pytest.raises(UserError, match=r"d\.jpg: cannot be decoded"):
        convert_dataset(dataset, "yolo", tmp_path / "parent/out")
    assert not list((tmp_path / "parent").iterdir())


def test_test_split_is_omitted_if_runs_are_scored_on_val(load_files, tmp_path):
    files = {}
    for split in ("train", "val", "test-dev"):
        files[f"VisDrone2019-DET-{split}/images/{split}.jpg"] = None
        files[f"VisDrone2019-DET-{split}/annotations/{split}.txt"] = "1,2,10,20,1,4,0,0\n"
    actual, notes = convert_and_load(load_files("visdrone", files), "coco", tmp_path / "out")
    assert actual.images["split"].tolist() == ["train", "val"]
    assert "Test images omitted" in notes and "evaluation.protocol=visdrone" in notes
