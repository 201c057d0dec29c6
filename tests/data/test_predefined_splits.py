"""A release's split is used under any name, and no subset, superset, stale path or output changes it."""

import json

import pytest

from rsablate.data.problems import ProblemKind
from rsablate.data.readers.split_names import infer_split
from rsablate.errors import UserError
from rsablate.output_directories import create_output_directory

KINDS = ["yolo", "voc", "coco", "dota"]
BOXES = [("ship", 8, 6, 24, 18)]
LABEL_LINE = "0 .5 .5 .25 .25\n"


def get_splits(dataset):
    return dict(zip(dataset.images["image"], dataset.images["split"], strict=True))


def count_splits(dataset):
    return dataset.images["split"].value_counts().to_dict()


def get_subsets(dataset):
    return {name: dataset.images["image"][indices].tolist() for name, indices in dataset.subsets.items()}


@pytest.fixture
def make_files(factory):
    """Return a function from `{directory: stems}` to files without a config. One stem is one image."""

    def make_files(kind, stems_by_directory, boxes=BOXES):
        splits = {name: dict.fromkeys(stems, boxes) for name, stems in stems_by_directory.items()}
        return {
            name: factory.encode_image(seed=ord(name[-5])) if content is None else content
            for name, content in factory.make_dataset_files(kind, splits).items()
            if name != "data.yaml"
        }

    return make_files


def make_site_files(prefix, stems=("1",)):
    return {
        f"{prefix}{directory}/{split}/{stem}.{suffix}": content
        for directory, suffix, content in (("images", "jpg", None), ("labels", "txt", LABEL_LINE))
        for split in ("train", "val")
        for stem in stems
    }


def test_split_names():
    expected = {
        "TrainImages": "train",
        "VALIDATION/images": "val",
        "testset": "test",
        "shipTest": "test",
        "VisDrone2019-DET-test-dev/images": "test",
        "train_val": "trainval",
        "trainval/val2017": "val",
        "train_test2017.json": None,
        "测试集/images": "test",
        "eval": "holdout",
        "train/dev": "train",
        "latest/interval": None,
    }
    assert {path: infer_split(path) for path in expected} == expected


@pytest.mark.parametrize("kind", KINDS)
def test_subsets_and_supersets_do_not_change_split(load_files, make_files, kind):
    directories = {
        "Train": "ab",
        "Val": "c",
        "Test": "de",
        "Test_night": "e",
        "trainval": "abc",
        "all": "abcde",
    }
    dataset = load_files(kind, make_files(kind, directories))
    assert get_splits(dataset) == {
        f"{directory}/images/{stem}.jpg": directory.lower()
        for directory in ("Train", "Val", "Test")
        for stem in directories[directory]
    }
    assert get_subsets(dataset) == {"night": ["Test/images/e.jpg"]}
    assert len(load_files(kind, {}, split="random").images) == 5


def test_copies_in_two_splits_are_kept_and_reported_as_leakage(load_files, make_files):
    dataset = load_files("voc", make_files("voc", {"train": "ab", "test": "b"}))
    assert (count_splits(dataset), dataset.find_leaked_images().tolist()) == ({"train": 2, "test": 1}, [0])


def test_one_repeated_tile_in_two_scenes_is_kept(load_files, make_files):
    dataset = load_files("voc", make_files("voc", {"train/x": "ab", "train/y": "bc", "val": "d"}))
    assert count_splits(dataset) == {"train": 4, "val": 1}


def test_copy_with_different_labels_is_rejected(load_files, make_files):
    files = make_files("voc", {"train": "a", "test/all": "bc"})
    files |= make_files("voc", {"test/inshore": "b"}, [("ship", 1, 1, 9, 9)])
    with pytest.raises(
        UserError, match=r"inshore/xml/b.xml: labels a copy of test/all/images/b.jpg differently"
    ):
        load_files("voc", files)


@pytest.mark.parametrize("kind", KINDS)
def test_holdout_directory_is_val_only_without_another_scored_split(load_files, make_files, kind):
    assert count_splits(load_files(kind, make_files(kind, {"train": "ab", "eval": "c"}))) == {
        "train": 2,
        "val": 1,
    }
    assert count_splits(load_files(kind, make_files(kind, {"test": "d"}))) == {"train": 2, "test": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_partial_split_is_not_replaced_silently(load_files, make_files, kind):
    with pytest.raises(UserError, match=r"1 labelled images are in no split, such as site_b/images/e.jpg"):
        load_files(kind, make_files(kind, {"train": "abcd", "site_b": "e"}))
    assert len(load_files(kind, {}, split="random").images) == 5


@pytest.mark.parametrize("kind", KINDS)
def test_list_files_with_longer_names_give_split(load_files, make_files, kind):
    lists = {"lists/ships_train.txt": "a\nb\n", "lists/Ships-Test2017.txt": "pool/images/c.jpg\n"}
    dataset = load_files(kind, make_files(kind, {"pool": "abc"}) | lists)
    assert list(get_splits(dataset).values()) == ["train", "train", "test"]


def test_label_directories_and_unlabelled_copies_give_split(load_files, factory):
    image, xml = factory.encode_image(), factory.format_voc(BOXES)
    files = {"images/a.jpg": None, "xml/train/a.xml": xml, "images/b.jpg": image, "xml/b.xml": xml}
    dataset = load_files("voc", files | {"test/b.jpg": image})
    assert get_splits(dataset) == {"images/a.jpg": "train", "images/b.jpg": "test"}


def test_coco_trainval_remainder_is_val(load_files, make_files):
    dataset = load_files("coco", make_files("coco", {"train": "ab", "trainval": "abc"}))
    assert list(get_splits(dataset).values()) == ["train", "train", "val"]


@pytest.mark.parametrize("kind", KINDS)
def test_test_split_with_empty_label_files_is_unlabelled(load_files, make_files, kind):
    files = make_files(kind, {"train": "ab", "val": "c"}) | make_files(kind, {"test-challenge": "de"}, [])
    for split in ("auto", "random"):
        dataset = load_files(kind, files, split=split, ratios=[2, 1, 0])
        assert count_splits(dataset) == {"train": 2, "val": 1}
        assert [problem.kind for problem in dataset.problems] == [ProblemKind.unlabelled] * 2


def test_unlisted_test_directory_with_empty_label_files_is_unlabelled(load_files, make_files):
    files = make_files("voc", {"pool": "abc"}) | make_files("voc", {"test": "d"}, [])
    dataset = load_files("voc", files | {"train.txt": "a\nb", "val.txt": "c"}, split="random")
    assert len(dataset.images) == 3


def test_unlabelled_test_directory_beside_labelled_one_is_not_background(load_files, make_files):
    files = make_files("yolo", {"train": "a", "test-dev": "b"})
    dataset = load_files(
        "yolo", files | {"test-challenge/images/c.jpg": None, "test-negatives/images/d.jpg": None}
    )
    assert [image[-5] for image in get_splits(dataset)] == ["b", "d", "a"]


def test_yaml_keys_in_any_case_with_superset_and_subset(load_files, make_files):
    config = "Validation: b\ntrainval: [a, b]\ntrain: a\nTEST: [c, d]\n"
    config += "test_night: d\ntest_size: 0.2\nNames: [x, y]"
    dataset = load_files("yolo", make_files("yolo", {name: name for name in "abcde"}) | {"data.yaml": config})
    assert list(get_splits(dataset).values()) == ["train", "val", "test", "test"]
    assert (get_subsets(dataset), dataset.class_names) == ({"night": ["d/images/d.jpg"]}, ["x", "y"])
    assert [(problem.kind, problem.file) for problem in dataset.problems] == [
        (ProblemKind.unlisted, "e/images/e.jpg")
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("names:\n  0: ship\n  0: tank", "line 5 .*duplicate key 0"),
        ("path: [a, b]", "'path' must be a string"),
        ("Train: images/val", "'Train' is repeated"),
        ("kpt_shape: 17", "'kpt_shape' must be"),
    ],
)
def test_invalid_yaml_is_rejected(load_files, config, message):
    with pytest.raises(UserError, match=message):
        load_files(
            "yolo", make_site_files("") | {"data.yaml": f"train: images/train\nval: images/val\n{config}"}
        )


def test_yaml_split_without_images_is_rejected(load_files):
    files = {"data.yaml": "train: images/train\nval: b.txt", "b.txt": "gone/2.jpg"}
    with pytest.raises(UserError, match=r"'val: b.txt' has no existing image"):
        load_files("yolo", make_site_files("") | files)


def test_yaml_list_of_unknown_split_does_not_vanish(load_files):
    files = {"data.yaml": "train: images/train\nharbour: b.txt", "b.txt": "images/val/1.jpg"}
    with pytest.raises(UserError, match=r"in no split, such as images/val/1.jpg"):
        load_files("yolo", make_site_files("") | files)


@pytest.mark.parametrize("style", ["relative", "absolute", "list"])
def test_existing_path_to_another_dataset_is_used_as_written(load_files, tmp_path, style):
    parent = ".." if style == "relative" else tmp_path.as_posix()
    train, val = (
        [f"{parent}/遥感 data [1]/images/train", f"{parent}/b/images/train"],
        f"{parent}/b/images/val",
    )
    files = make_site_files("") | make_site_files("../b/")
    if style == "list":
        files["a.txt"] = "\n".join(f"{directory}/1.jpg" for directory in train)
        train = "a.txt"
    dataset = load_files("yolo", files | {"data.yaml": json.dumps({"train": train, "val": val})})
    assert get_splits(dataset) == {
        "../b/images/train/1.jpg": "train",
        "../b/images/val/1.jpg": "val",
        "images/train/1.jpg": "train",
    }


def test_path_key_selects_another_dataset_unless_file_names_are_ambiguous(load_files):
    config = {"data.yaml": "path: ../b\ntrain: images/train\nval: images/val"}
    dataset = load_files("yolo", make_site_files("") | make_site_files("../b/", "2") | config)
    assert list(get_splits(dataset)) == ["../b/images/train/2.jpg", "../b/images/val/2.jpg"]
    with pytest.raises(UserError, match=r"data.root has the different"):
        load_files("yolo", make_site_files("../b/"))


def test_missing_dataset_is_not_replaced_by_root(load_files):
    config = {"data.yaml": "train: /old/a/images/train\nval: /old/b/images/val"}
    with pytest.raises(UserError, match="'val: /old/b/images/val' is not found"):
        load_files("yolo", make_site_files("") | config)


def test_roboflow_paths_do_not_reach_parent_directory(load_files, make_files):
    files = make_files("yolo", {"train": "a", "valid": "b", "../train": "c", "../test": "d"})
    config = {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images"}
    assert list(get_splits(load_files("yolo", files | config))) == [
        "train/images/a.jpg",
        "valid/images/b.jpg",
    ]


def test_user_subsets(load_files, make_files, factory):
    baseline = load_files("voc", make_files("voc", {"train": "a", "test/x": "bc", "test/y": "d"}))
    files = {"night.txt": "b\ntest/y/images/d.jpg\n", "cloud.json": factory.format_coco({"c.jpg": BOXES})}
    selectors = {"night": "night.txt", "cloud": "cloud.json", "directory": "test/x/", "pattern": "[CD].*"}
    dataset = load_files("voc", files, subsets=selectors)
    stems = {name: "".join(image[-5] for image in images) for name, images in get_subsets(dataset).items()}
    assert stems == {"night": "bd", "cloud": "c", "directory": "bc", "pattern": "cd"}
    assert (dataset.fingerprint, baseline.subsets_fingerprint) == (baseline.fingerprint, None)
    assert dataset.subsets_fingerprint and dataset.settings in {dataset.settings}
    with pytest.raises(UserError, match=r"data.subsets.fog=fog_\* matches no labelled image"):
        load_files("voc", {}, subsets={"fog": "fog_*"})


def test_output_under_root_is_not_read_as_data(load_files):
    baseline = load_files("yolo", make_site_files(""))
    create_output_directory(baseline.root / "images/train/out")
    create_output_directory(baseline.root / "converted")
    create_output_directory(baseline.root / "images/val")  # has data, and so is not marked
    files = {"images/train/out/figure.png": None, "images/val/1.jpg.boxes.jpg": None}
    dataset = load_files(
        "yolo", files | make_site_files("converted/") | {"converted/data.yaml": "names: [x]"}
    )
    assert (dataset.fingerprint, dataset.problems) == (baseline.fingerprint, [])
