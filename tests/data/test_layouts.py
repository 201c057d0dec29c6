"""The directory layouts of the public releases, Ultralytics and Roboflow."""

import json
import os
import pickle
import shutil
import sys

import pytest

from rsablate.data.audit.analysis import audit_dataset
from rsablate.data.dataset import load_dataset
from rsablate.data.problems import ProblemKind
from rsablate.data.readers.tree import FileTree
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

LABEL_LINE = "0 .5 .5 .25 .25\n"
ULTRALYTICS_FILES = {f"images/{split}/1.jpg": None for split in ("train", "val")} | {
    f"labels/{split}/1.txt": LABEL_LINE for split in ("train", "val")
}


def get_splits(dataset):
    return dict(zip(dataset.images["image"], dataset.images["split"], strict=True))


@pytest.mark.parametrize(
    "extra",
    [
        {"data.yaml": "path: ../datasets/x\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: no\n"},
        {"x.yml": "train: D:\\数据\\x\\images\\train\nval: [/home/a/x/images/val/]\nnames: ['no']\n"},
        {"classes.txt": "no\n"},
        {"obj.names": "no", "train.txt": "data/images/train/1.jpg", "valid.txt": "data/images/val/1.jpg"},
        {
            "data.yaml": "train: a.txt\nval: lists/b.txt\nnames: [no]",
            "a.txt": "./images/train/1.jpg\r\n",
            "lists/b.txt": "C:\\old\\images\\val\\1.jpg\n",
        },
    ],
)
def test_yolo_layouts(load_files, extra):
    dataset = load_files("yolo", ULTRALYTICS_FILES | extra)
    assert get_splits(dataset) == {"images/train/1.jpg": "train", "images/val/1.jpg": "val"}
    assert (dataset.class_names, len(dataset.boxes), dataset.problems) == (["no"], 2, [])


def test_roboflow_yolo_in_nested_directory(load_files):
    files = {
        "x/data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['a']"
    }
    for split in ("train", "valid"):
        files |= {f"x/{split}/images/1.rf.0.jpg": None, f"x/{split}/labels/1.rf.0.txt": LABEL_LINE}
    dataset = load_files("yolo", files)
    assert list(get_splits(dataset).values()) == ["train", "val"]
    assert [problem.kind for problem in dataset.problems] == [ProblemKind.missing_folder]


def test_yolo_images_outside_the_root(load_files):
    files = {f"../pool/{name}": content for name, content in ULTRALYTICS_FILES.items()}
    dataset = load_files("yolo", files | {"data.yaml": "path: ../pool\ntrain: images/train\nval: images/val"})
    assert dataset.get_ground_truth("val")["image"].tolist() == ["../pool/images/val/1.jpg"]


def test_path_under_root_takes_precedence_over_absolute_yaml_path(load_files, factory, tmp_path):
    old = factory.write_files(tmp_path / "old", ULTRALYTICS_FILES)
    dataset = load_files(
        "yolo", ULTRALYTICS_FILES | {"data.yaml": f"train: {old}/images/train\nval: {old}/images/val"}
    )
    assert list(get_splits(dataset)) == ["images/train/1.jpg", "images/val/1.jpg"]


def test_identical_train_and_val_paths_give_generated_split(load_files):
    files = {f"images/{n}.jpg": None for n in range(5)} | {f"labels/{n}.txt": LABEL_LINE for n in range(5)}
    dataset = load_files("yolo", files | {"data.yaml": "train: images\nval: images"})
    assert dataset.images["split"].value_counts().to_dict() == {"train": 4, "val": 1}
    assert {problem.kind for problem in dataset.problems} == {ProblemKind.listed_twice}


def test_ultralytics_oriented_labels_read_as_dota(load_files):
    dataset = load_files("dota", ULTRALYTICS_FILES | {"labels/val/1.txt": "0 .5 0 1 .5 .5 1 .25 .5"})
    assert dataset.get_ground_truth("val").iloc[0, 2:6].tolist() == [16, 0, 64, 48]


def test_two_dota_label_versions_require_label_folder(load_files, make_sample):
    files = make_sample("dota")
    files |= {
        name.replace("labelTxt", "labelTxt-v1.5"): "1 1 9 1 9 9 1 9 a 0" for name in files if "Txt" in name
    }
    with pytest.raises(UserError, match=r"data.label_folder"):
        load_files("dota", files)
    assert load_files("dota", {}, label_folder="labelTxt-v1.5").class_names == ["a"]


def test_roboflow_coco(load_files, factory):
    document = json.loads(factory.format_coco({"1.jpg": [("ship", 1, 1, 9, 9)]}, ["all", "ship"]))
    document["categories"][1]["supercategory"] = "all"
    files = {f"{split}/_annotations.coco.json": json.dumps(document) for split in ("train", "valid", "test")}
    dataset = load_files("coco", files | {f"{split}/1.jpg": None for split in ("train", "valid", "test")})
    assert get_splits(dataset) == {"test/1.jpg": "test", "train/1.jpg": "train", "valid/1.jpg": "val"}
    assert dataset.class_names == ["ship"]


@pytest.fixture
def dior_files(factory):
    files = {
        "ImageSets/Main/train.txt": "1\r\n",
        "ImageSets/Main/val.txt": "2\r\n",
        "ImageSets/Main/test.txt": "3\r\n",
    }
    files["ImageSets/Main/trainval.txt"] = "1\n2\n"
    for number, name in enumerate(
        ["Expressway-toll-station", "expressway_toll_station", "golf course", "dam"], 1
    ):
        files[f"JPEGImages-{'test' if number == 3 else 'trainval'}/{number}.jpg"] = None
        files[f"Annotations/Horizontal Bounding Boxes/{number}.xml"] = factory.format_voc(
            [(name, 1, 1, 9, 9)]
        )
        files[f"Annotations/Oriented Bounding Boxes/{number}.xml"] = "<annotation><object/></annotation>"
    return files


def test_dior_keeps_its_split_and_class_order(load_files, dior_files):
    dataset = load_files("dior", dior_files)
    assert list(get_splits(dataset).values()) == ["test", "train", "val"]
    assert dataset.boxes["class_id"].tolist() == [9, 8, 8]
    assert [(problem.kind, problem.file) for problem in dataset.problems] == [
        (ProblemKind.unlisted, "JPEGImages-trainval/4.jpg")
    ]
    assert list(get_splits(load_files("dior", {}, train_on_val=True)).values()) == ["test", "train", "train"]


def test_dior_without_test_labels_is_scored_on_val(load_files, dior_files):
    del dior_files["Annotations/Horizontal Bounding Boxes/3.xml"]
    assert load_files("dior", dior_files).scored_split == "val"
    with pytest.raises(UserError, match="train_on_val"):
        load_files("dior", {}, train_on_val=True)


def test_rsod(load_files, factory):
    files = {f"{name}/JPEGImages/{name}_{n}.jpg": None for name in ("aircraft", "playground") for n in (1, 2)}
    files["aircraft/Annotation/xml/aircraft_1.xml"] = factory.format_voc([("aircraft", -119, 1, 9, 9)])
    for stem in ("aircraft_1", "aircraft_2", "playground_1"):
        name = stem[:-2]
        files[f"{name}/Annotation/labels/{stem}.txt"] = f"{stem}.jpg\t{name} 5 6 7 8\n"
    dataset = load_files("rsod", files)
    assert dataset.boxes[["class_id", "x1"]].to_numpy().tolist() == [[0, 0], [0, 5], [3, 5]]
    assert [problem.kind for problem in dataset.problems] == [ProblemKind.unlabelled, ProblemKind.clipped]


def test_nwpu_with_negatives_of_the_same_names(load_files):
    files = {f"NWPU/{kind} image set/00{n}.jpg": None for kind in ("positive", "negative") for n in (1, 2)}
    files |= {f"NWPU/ground truth/00{n}.txt": "( 7, 5),(20,30),10 \r\n\r\n" for n in (1, 2)}
    dataset = load_files("nwpu", files)
    assert (len(dataset.images), dataset.problems) == (4, [])
    assert dataset.boxes.iloc[:, :6].to_numpy().tolist() == [[2, 9, 7, 5, 20, 30], [3, 9, 7, 5, 20, 30]]
    with pytest.raises(UserError, match=r"002.txt, line 2: unknown class 11"):
        load_files("nwpu", {"NWPU/ground truth/002.txt": "\n(1,1),(5,5),11"})


@pytest.mark.parametrize(
    ("kind", "hint"), [("dior", "gcheng-nwpu"), ("rsod", "github.com"), ("nwpu", "data.download")]
)
def test_missing_root_error_names_download_source(tmp_path, kind, hint):
    for root in (None, tmp_path / "gone", tmp_path):
        with pytest.raises(UserError, match=rf"(?s)data\.root.*{hint}"):
            load_dataset(DataSettings(kind=kind, root=root))


def test_fingerprint_depends_on_content_but_not_root(load_files, make_sample, factory, tmp_path):
    dataset = load_files("yolo", make_sample("yolo"))
    copy = shutil.copytree(dataset.root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert load_dataset(DataSettings(kind="yolo", root=copy)).fingerprint == dataset.fingerprint
    assert pickle.loads(pickle.dumps(dataset)).fingerprint == dataset.fingerprint
    changed = [
        load_files("yolo", {}, tile_size=32),
        load_files("yolo", {}, tile_size=32, tile_overlap=0.5),
        load_files("yolo", {}, value_range=[0, 100]),
        load_files("yolo", {}, bands=[3, 2, 1]),
        load_files("yolo", {}, class_names=["a", "b", "c"]),
        load_files("yolo", {}, split="random", ratios=[1, 0, 1]),
        load_files("yolo", {"val/labels/c.txt": LABEL_LINE}),
        load_files("yolo", {"val/images/d.jpg": factory.encode_image(seed=1)}),
    ]
    assert len({variant.fingerprint for variant in [dataset, *changed]}) == 1 + len(changed)


def test_yolo_preview_images_are_not_background(load_files):
    extra = {"preview/val/1.jpg": None, "labels.jpg": None, "images/train/sea/2.jpg": None}
    dataset = load_files("yolo", ULTRALYTICS_FILES | extra)
    assert list(get_splits(dataset)) == ["images/train/1.jpg", "images/train/sea/2.jpg", "images/val/1.jpg"]
    assert {problem.file for problem in dataset.problems if problem.kind is ProblemKind.unlabelled} == {
        "preview/val/1.jpg",
        "labels.jpg",
    }


def test_conflicting_class_files_are_rejected(load_files):
    files = {"labels/train/classes.txt": "ship", "labels/val/classes.txt": "ship\nplane"}
    assert load_files("yolo", ULTRALYTICS_FILES | files).class_names == ["ship", "plane"]
    with pytest.raises(UserError, match="number the classes differently"):
        load_files("yolo", {"labels/train/classes.txt": "plane\nship"})
    assert load_files("yolo", {}, class_names=["a", "b"]).class_names == ["a", "b"]


def test_missing_test_directory_does_not_resolve_to_another(load_files):
    files = {"data.yaml": "train: train/images\nval: valid/images\ntest: test/images"}
    for directory in ("train/", "valid/", ""):
        files |= {f"{directory}images/1.jpg": None, f"{directory}labels/1.txt": LABEL_LINE}
    assert get_splits(load_files("yolo", files)) == {
        "train/images/1.jpg": "train",
        "valid/images/1.jpg": "val",
    }


def test_stale_path_key_resolves_by_last_component(load_files):
    files = {f"ds/{name}": content for name, content in ULTRALYTICS_FILES.items()}
    dataset = load_files(
        "yolo", files | {"data.yaml": "path: D:/old/ds\ntrain: images/train\nval: images/val"}
    )
    assert list(get_splits(dataset).values()) == ["train", "val"]


def test_training_config_is_not_read_as_dataset_config(load_files):
    assert len(load_files("yolo", ULTRALYTICS_FILES | {"config.yaml": "train:\n  lr: 1"}).boxes) == 2


def test_trainval_list_does_not_override_test_list(load_files, dior_files):
    dataset = load_files("dior", dior_files | {"ImageSets/Main/trainval.txt": "2\n3\n4\n"})
    assert list(get_splits(dataset).values()) == ["test", "train", "val", "train"]


def test_label_is_not_paired_with_image_of_another_split(load_files, make_sample):
    files = {f"train_set/{name}": content for name, content in make_sample("voc").items()}
    files["train_set/test/images/b.jpg"] = files.pop("train_set/train/images/b.jpg")
    dataset = load_files("voc", files)
    assert list(get_splits(dataset).values()) == ["train", "val", "val"]
    assert {problem.kind for problem in dataset.problems} == {ProblemKind.no_image, ProblemKind.unlabelled}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_non_utf8_file_names_are_rejected(load_files, factory):
    name = os.fsdecode("飞机".encode("gbk"))
    with pytest.raises(UserError, match=r"images/val/\\xb7.* is not UTF-8"):
        load_files("yolo", ULTRALYTICS_FILES | {f"images/val/{name}.jpg": factory.encode_image()})


def test_val_takes_precedence_over_test(load_files, dior_files):
    dataset = load_files("dior", dior_files | {"ImageSets/Main/test.txt": "2\n3\n"})
    assert get_splits(dataset)["JPEGImages-trainval/2.jpg"] == "val"


def test_overlap_indices_skip_unlisted_images(load_files, dior_files, factory):
    # 3.jpg has the first index, and is unlisted.
    files = dior_files | {"ImageSets/Main/test.txt": "4\n"}
    files |= {f"JPEGImages-trainval/{number}.jpg": factory.encode_image(seed=41) for number in (1, 2)}
    dataset = audit_dataset(load_files("dior", files).settings, quick=False)
    assert dataset.images["image"][:2].tolist() == ["JPEGImages-trainval/1.jpg", "JPEGImages-trainval/2.jpg"]
    assert dataset.overlaps.tolist() == [[0, 1]]


def test_nwpu_without_negatives_is_reported(load_files):
    files = {f"positive image set/00{number}.jpg": None for number in range(5)}
    files |= {f"ground truth/00{number}.txt": "(1,1),(9,9),1" for number in range(5)}
    [problem] = load_files("nwpu", files, split="random").problems
    assert (problem.kind, problem.file) == (ProblemKind.missing_folder, "negative image set")


@pytest.mark.skipif(sys.platform == "win32", reason="creating a symlink needs a privilege")
def test_symlink_cycle_is_not_followed(tmp_path, factory):
    factory.write_files(tmp_path, {"images/1.txt": ""})
    (tmp_path / "images" / "cycle").symlink_to(tmp_path)
    assert FileTree(tmp_path).files == ["images/1.txt"]


def test_keys_without_effect_are_reported(load_files, caplog):
    load_files("yolo", ULTRALYTICS_FILES, bands=[3, 2, 1], tile_size=32, tile_overlap=0.5)
    assert not caplog.messages
    load_files("yolo", {}, value_range=[0, 100], bands=[1, 2, 3], tile_size=64, tile_overlap=0.5)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == [
        "data.value_range",
        "data.bands=[1,2,3]",
        "data.tile_overlap",
    ]
