"""Every label format gives the same box table, and the same handling of invalid input."""

import gc
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rsablate.data.classes import find_matching_class_name
from rsablate.data.dataset import load_dataset
from rsablate.data.problems import MAX_LABEL_BYTES, ProblemKind
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

KINDS = ["yolo", "voc", "coco", "dota"]
CLASS_NAMES = ["plane", "ship", "油罐"]

box_strategy = st.tuples(
    st.sampled_from(CLASS_NAMES),
    st.integers(0, 120),
    st.integers(0, 90),
    st.integers(1, 60),
    st.integers(1, 60),
).map(lambda b: (b[0], b[1] / 2, b[2] / 2, (b[1] + b[3]) / 2, (b[2] + b[4]) / 2))
split_strategy = st.dictionaries(
    st.text("ab1图 ", max_size=3).map("i{}i".format),
    st.lists(box_strategy, max_size=4),
    min_size=1,
    max_size=3,
)
labelled_split_strategy = split_strategy.filter(lambda boxes_by_stem: any(boxes_by_stem.values()))


def get_box_rows(dataset):
    return [row for split in ("train", "val") for row in dataset.get_ground_truth(split).to_numpy().tolist()]


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(train=labelled_split_strategy, val=labelled_split_strategy)
def test_all_formats_give_same_boxes_and_fingerprint(tmp_path_factory, factory, train, val):
    splits = {"train": train, "val": val}
    expected = {
        (f"{split}/images/{stem}.jpg", name, x1, y1, min(x2, 64), min(y2, 48), False, False)
        for split, boxes_by_stem in splits.items()
        for stem, boxes in boxes_by_stem.items()
        for name, x1, y1, x2, y2 in boxes
    }
    fingerprints = set()
    for kind in KINDS:
        root = factory.write_files(tmp_path_factory.mktemp(kind), factory.make_dataset_files(kind, splits))
        dataset = load_dataset(DataSettings(kind=kind, root=root, class_names=CLASS_NAMES))
        assert sorted(map(tuple, get_box_rows(dataset))) == sorted(expected)
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 1


TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: text.replace("\n", "  \n\n") + "\n \n",
    "no last newline": str.rstrip,
    "tabs": lambda text: text if "names" in text else text.replace(" ", "\t"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_whitespace_and_bom_do_not_change_dataset(load_files, make_sample, kind):
    baseline = load_files(kind, make_sample(kind))
    assert len(baseline.boxes) == 4
    for name, change in TEXT_VARIANTS.items():
        dataset = load_files(
            kind, {file: change(text) for file, text in make_sample(kind).items() if text is not None}
        )
        assert (dataset.fingerprint, dataset.problems) == (baseline.fingerprint, []), name


@pytest.mark.parametrize("kind", ["yolo", "voc", "dota"])
def test_uppercase_suffixes_are_read_and_os_metadata_is_skipped(load_files, make_sample, kind):
    files = {name[:-3] + name[-3:].upper(): content for name, content in make_sample(kind).items()}
    os_metadata = {
        "train/images/._a.JPG": b"x",
        "__MACOSX/train/images/a.JPG": b"x",
        "train/images/Thumbs.db": b"x",
    }
    dataset = load_files(kind, files | os_metadata)
    assert (len(dataset.images), len(dataset.boxes), dataset.problems) == (4, 4, [])


def test_invalid_boxes_are_clipped_or_dropped_and_reported(load_files, make_sample, factory):
    boxes = [
        ("ship", -119, 5, 20, 60),
        ("ship", 9, 9, 9, 20),
        ("ship", 30, 9, 20, 20),
        ("ship", 70, 0, 80, 9),
    ]
    boxes += [("plane", 1.5, 2, 3, 4)] * 2
    dataset = load_files(
        "voc", make_sample("voc") | {"val/xml/c.xml": factory.format_voc(boxes, size=(800, 0))}
    )
    assert dataset.get_ground_truth("val")[BOX_COLUMNS].to_numpy().tolist() == [
        [0, 5, 20, 48],
        [1.5, 2, 3, 4],
    ]
    assert [(problem.kind.name, problem.line) for problem in dataset.problems] == [
        ("wrong_size", None),
        ("empty_box", 3),
        ("empty_box", 4),
        ("empty_box", 5),
        ("duplicate_box", 7),
        ("clipped", 2),
    ]
    assert "Empty, inverted or out-of-bounds boxes dropped: 3 (first: val/xml/c.xml, line 3" in "".join(
        dataset.format_summary()
    )


def test_difficult_and_crowd_flags(load_files, make_sample, factory):
    part = "<part><name>wing</name><bndbox><xmin>0</xmin></bndbox></part>"
    xml = factory.format_voc([("ship", 1, 1, 9, 9, "<difficult>1</difficult>"), ("ship", 2, 2, 9, 9, part)])
    assert load_files("voc", make_sample("voc") | {"val/xml/c.xml": xml}).get_ground_truth("val")[
        "difficult"
    ].tolist() == [
        True,
        False,
    ]

    text = "1 1 9 1 9 9 1 9 small vehicle 1\n2 1 9 1 9 9 2 9 small vehicle\n"
    ground_truth = load_files("dota", make_sample("dota") | {"val/labelTxt/c.txt": text}).get_ground_truth(
        "val"
    )
    assert ground_truth[["class_name", "difficult"]].to_numpy().tolist() == [
        ["small vehicle", True],
        ["small vehicle", False],
    ]

    document = json.loads(make_sample("coco")["annotations/instances_val.json"])
    [annotation] = document["annotations"]
    document["annotations"] = [annotation | {"iscrowd": 1}]
    with pytest.raises(UserError, match="nothing to score"):
        load_files("coco", make_sample("coco") | {"annotations/instances_val.json": json.dumps(document)})
    document["annotations"].append(annotation | {"id": 99, "bbox": [2, 2, 5, 5]})
    dataset = load_files(
        "coco", make_sample("coco") | {"annotations/instances_val.json": json.dumps(document)}
    )
    assert dataset.get_ground_truth("val")["crowd"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("kind", "expected_kind", "image_count"),
    [("yolo", ProblemKind.background, 5), *((k, ProblemKind.unlabelled, 4) for k in KINDS[1:])],
)
def test_missing_label_handling_depends_on_format(load_files, make_sample, kind, expected_kind, image_count):
    dataset = load_files(kind, make_sample(kind) | {"val/images/new.jpg": None})
    assert len(dataset.images) == image_count
    assert [(problem.kind, problem.file) for problem in dataset.problems] == [
        (expected_kind, "val/images/new.jpg")
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_unlabelled_test_split_is_not_scored(load_files, make_sample, factory, kind):
    files = make_sample(kind) | {
        "test/images/e.jpg": None,
        "annotations/instances_test.json": factory.format_coco({"e.jpg": []}),
    }
    if kind == "yolo":
        files["data.yaml"] += "test: test/images\n"
    dataset = load_files(kind, files)
    assert dataset.scored_split == "val"
    assert [problem.kind for problem in dataset.problems] == [ProblemKind.unlabelled]


XML_WITH_ENTITY = (
    '<!DOCTYPE a [<!ENTITY e "ship">]><annotation><object><name>&e;</name></object></annotation>'
)


@pytest.mark.parametrize(
    ("kind", "file", "content", "message"),
    [
        ("yolo", "val/labels/c.txt", "0 .5 .5 .1 .1\n\n7 .5 .5 .1 .1", "c.txt, line 3: unknown class 7"),
        (
            "yolo",
            "val/labels/c.txt",
            "0 0,5 0,5 0,1 0,1",
            "c.txt, line 1: '0,5' is not a number; use a point",
        ),
        ("yolo", "val/labels/c.txt", "0 nan .5 .1 .1", "line 1: 'nan' is not a number"),
        ("yolo", "val/labels/c.txt", "0 30 20 10 10", "line 1: 30 appears to be in pixels"),
        ("yolo", "val/labels/c.txt", "0 .5 .5 .1 .1 .93", "line 1: expected 'class x y width height'"),
        ("yolo", "val/labels/c.txt", "-1 .5 .5 .1 .1", "line 1: the class id must be an integer"),
        ("yolo", "val/labels/c.txt", "0 .5 .5 .1 .1".encode("utf-16"), "c.txt, line 1: is not UTF-8"),
        ("yolo", "val/images/c.jpg", b"", "c.jpg: cannot be decoded"),
        ("yolo", "data.yaml", "train: train/images\nval: gone/away\n", "'val: gone/away' is not found"),
        ("yolo", "data.yaml", "names: [a\n", "data.yaml, line 2 is not valid YAML"),
        ("yolo", "data.yaml", "names: {1: a, 2: b}", "numbered from 0"),
        ("yolo", "data.yaml", "names: [a, b, a]", "Two classes are named 'a'"),
        ("voc", "val/xml/c.xml", "<annotation>\n<object>", "c.xml, line 2: is not well-formed"),
        ("voc", "val/xml/c.xml", XML_WITH_ENTITY, "declares XML entities"),
        (
            "voc",
            "val/xml/c.xml",
            "<annotation>\n<object><name>a</name></object></annotation>",
            "line 2: .* no <bndbox>",
        ),
        ("voc", "val/xml/c.xml", "<html/>", "is not Pascal VOC"),
        ("voc", "val/images/c.png", None, "matches both val/images/c.jpg and val/images/c.png"),
        ("dota", "val/labelTxt/c.txt", "gsd:1\n1 2 3 4 ship", "c.txt, line 2: expected 'x1 y1"),
        ("coco", "annotations/instances_val.json", '{"images":\n[}', "val.json, line 2: is not valid JSON"),
    ],
)
def test_parse_error_names_file_and_line(load_files, make_sample, kind, file, content, message):
    with pytest.raises(UserError, match=message):
        load_files(kind, make_sample(kind) | {file: content})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 99}, "unknown category_id 99"),
        ({"image_id": 9}, "unknown image_id 9"),
        ({"bbox": [1]}, "'bbox' must"),
    ],
)
def test_coco_error_names_annotation(load_files, make_sample, change, message):
    document = json.loads(make_sample("coco")["annotations/instances_val.json"])
    document["annotations"][0] |= change
    with pytest.raises(UserError, match=rf"instances_val.json: annotations\[0\] \(id 0\): {message}"):
        load_files("coco", make_sample("coco") | {"annotations/instances_val.json": json.dumps(document)})


def test_xml_with_declared_gbk_encoding_is_read(load_files, make_sample, factory):
    xml = '<?xml version="1.0" encoding="GBK"?>' + factory.format_voc([("油罐", 1, 1, 9, 9)])
    dataset = load_files("voc", make_sample("voc") | {"val/xml/c.xml": xml.encode("gbk")})
    assert dataset.get_ground_truth("val")["class_name"].tolist() == ["油罐"]


def test_class_names_are_merged_reordered_and_validated(load_files, make_sample, factory):
    files = make_sample("voc") | {"val/xml/d.xml": factory.format_voc([("Ship", 1, 1, 9, 9)])}
    merged = load_files("voc", files)
    assert merged.class_names == CLASS_NAMES
    assert [problem.kind for problem in merged.problems] == [ProblemKind.respelled]
    assert load_files("voc", files, class_names=CLASS_NAMES[::-1]).boxes["class_id"].tolist() == [
        2,
        0,
        1,
        1,
        1,
    ]
    with pytest.raises(UserError, match=r"a.xml, line 3: unknown class '油罐'"):
        load_files("voc", files, class_names=CLASS_NAMES[:2])


def test_size_limits_reject_before_decoding(load_files, make_sample, factory, monkeypatch):
    jpeg = bytearray(factory.encode_image())
    size_offset = jpeg.index(b"\xff\xc0") + 5
    jpeg[size_offset : size_offset + 4] = np.array([60_000, 60_000], ">u2").tobytes()
    with pytest.raises(UserError, match=r"c.jpg: has 60,000 × 60,000 pixels, over the limit"):
        load_files("yolo", make_sample("yolo") | {"val/images/c.jpg": bytes(jpeg)})

    jpeg[size_offset : size_offset + 4] = np.array([20_000, 20_000], ">u2").tobytes()
    dataset = load_files("yolo", {"val/images/c.jpg": bytes(jpeg) + bytes(2**20)})
    assert dataset.images["width"].max() == 20_000

    monkeypatch.setattr("rsablate.data.readers.merging.MAX_BOXES_PER_IMAGE", 1)
    with pytest.raises(UserError, match=r"a.txt: has 2 boxes for one image, over the limit"):
        load_files("yolo", {})
    with (dataset.root / "val/labels/c.txt").open("wb") as file:
        file.truncate(MAX_LABEL_BYTES + 1)
    with pytest.raises(UserError, match=r"c.txt: has 64 MiB, over the limit"):
        load_files("yolo", {})


def test_unicode_forms_and_whitespace_are_normalized(load_files, make_sample, factory):
    files = {
        "val/images/e\u0301.jpg": None,
        "val/xml/\u00e9.xml": factory.format_voc([("de\u0301\xa0a", 1, 1, 9, 9)]),
    }
    dataset = load_files(
        "voc", make_sample("voc") | files | {"val/xml/c.xml": factory.format_voc([("d\u00e9 a", 1, 1, 9, 9)])}
    )
    assert dataset.get_ground_truth("val")["class_name"].tolist() == ["d\u00e9 a"] * 2


def test_clipping_within_tolerance_is_not_reported(load_files, make_sample, factory):
    xml = factory.format_voc([("ship", 1, 1, 64.04, 9), ("ship", 2, 2, 64.06, 9)])
    dataset = load_files("voc", make_sample("voc") | {"val/xml/c.xml": xml})
    assert dataset.get_ground_truth("val")["x2"].tolist() == [64, 64]
    assert [(problem.kind, problem.line) for problem in dataset.problems] == [(ProblemKind.clipped, 3)]


def test_error_list_is_truncated_and_garbage_collector_is_restored(load_files, make_sample):
    files = {f"val/images/{index}.jpg": b"" for index in range(7)}
    with pytest.raises(UserError, match="and 2 more") as error:
        load_files("yolo", make_sample("yolo") | files)
    assert str(error.value).count("cannot be decoded") == 5
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("name", "candidates", "expected"),
    [
        ("storage tank", ["ship", "Storage-Tank"], "Storage-Tank"),
        ("harbour", ["ship", "harbor"], "harbor"),
        ("ship", ["Ship", "ship"], "ship"),
        ("ship", ["Ship", "SHIP"], None),
        ("ship", ["plane"], None),
    ],
)
def test_find_matching_class_name(name, candidates, expected):
    assert find_matching_class_name(name, candidates) == expected


def test_coco_ignore_flag_and_coco_class_order(load_files, make_sample):
    files = make_sample("coco")
    document = json.loads(files["annotations/instances_train.json"])
    document["annotations"][0]["ignore"] = 1
    dataset = load_files("coco", files | {"annotations/instances_train.json": json.dumps(document)})
    assert dataset.get_ground_truth("train")["crowd"].tolist() == [True, False, False]
    assert dataset.class_names == CLASS_NAMES  # the category ids are 0, 5 and 10


def test_coco_split_files_supersede_combined_file(load_files, make_sample, factory):
    combined = factory.format_coco({"a.jpg": [("ship", 1, 1, 9, 9)]})
    dataset = load_files("coco", make_sample("coco") | {"annotations/instances_all.json": combined})
    assert (len(dataset.boxes), dataset.problems) == (4, [])


def test_conflicting_coco_labels_are_rejected(load_files, make_sample, factory):
    conflicting = factory.format_coco({"a.jpg": [("ship", 1, 1, 9, 9)]})
    with pytest.raises(UserError, match=r"a.jpg is labelled differently in .*train.json and .*train2.json"):
        load_files("coco", make_sample("coco") | {"annotations/instances_train2.json": conflicting})


def test_summary_lists_counts_and_absent_classes(load_files, make_sample):
    assert load_files("yolo", make_sample("yolo")).format_summary()[:2] == [
        "Data yolo: 4 images (2 train, 2 val), 4 boxes, 3 classes; the dataset's own split",
        "Classes with no box in val: plane, 油罐",
    ]
