"""Rotations, keypoints, ignore flags and ignored regions, and `data.keep_classes`."""

import json
import math

import pytest

from rsablate.data.readers import detect_format
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.errors import UserError

KINDS = ["yolo", "voc", "coco", "dota"]


def format_tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def format_attribute(name, value):
    return format_tags(attributes=format_tags(attribute=format_tags(name=name, value=value)))


def get_val_boxes(dataset):
    return dataset.get_ground_truth("val")[BOX_COLUMNS].to_numpy().tolist()


def test_voc_rotated_boxes_and_polygons(load_files, make_sample):
    def format_vertices(first_index):
        vertices = enumerate([(15, 10), (25, 10), (25, 40), (15, 40)], first_index)
        return "".join(format_tags(**{f"x{index}": x, f"y{index}": y}) for index, (x, y) in vertices)

    dior_vertices = format_tags(
        x_left_top=15, y_left_top=10, x_right_top=25, y_right_top=10,
        x_right_bottom=25, y_right_bottom=40, x_left_bottom=15, y_left_bottom=40,
    )  # fmt: skip
    shapes = [
        format_tags(bndbox=format_tags(xmin=5, ymin=20, xmax=35, ymax=30))
        + format_attribute("rotation", 270),
        format_tags(robndbox=format_tags(cx=20, cy=25, w=30, h=10, angle=math.pi / 2)),
        format_tags(robndbox=dior_vertices),
        format_tags(rotated_bndbox=format_vertices(1)),
        format_tags(bndbox=format_vertices(0)),
        format_tags(segm="<point>15,10</point><point>25,20</point><point>20,40</point>"),
    ]
    objects = "".join(
        format_tags(object=format_tags(name=index) + shape) for index, shape in enumerate(shapes)
    )
    dataset = load_files("voc", make_sample("voc") | {"val/xml/c.xml": format_tags(annotation=objects)})
    assert get_val_boxes(dataset) == [[15, 10, 25, 40]] * len(shapes)


def test_voc_ignore_flags(load_files, make_sample, factory):
    flags = ["<ignore>1</ignore>", format_attribute("iscrowd", True), format_attribute("difficult", True), ""]
    xml = factory.format_voc([("ship", index, 1, 9, 9, flag) for index, flag in enumerate(flags)])
    boxes = load_files("voc", make_sample("voc") | {"val/xml/c.xml": xml}).get_ground_truth("val")
    assert boxes["crowd"].tolist() == [True, True, False, False]
    assert boxes["difficult"].tolist() == [False, False, True, False]


def test_coco_rotation_and_attribute_flags(load_files, make_sample):
    files = make_sample("coco")
    document = json.loads(files["annotations/instances_val.json"])
    annotation = document["annotations"][0] | {"bbox": [10, 20, 30, 10]}
    document["annotations"] = [
        annotation | {"attributes": {"rotation": 90.0}},
        annotation | {"attributes": {"rotation": 30, "ignore": "True"}},
        annotation | {"attributes": {"rotation": 90.0}, "segmentation": {"counts": []}},
    ]
    dataset = load_files("coco", files | {"annotations/instances_val.json": json.dumps(document)})
    assert get_val_boxes(dataset) == [[20, 10, 30, 40], [9.51, 13.17, 40.49, 36.83], [10, 20, 40, 30]]
    assert dataset.get_ground_truth("val")["crowd"].tolist() == [False, True, False]
    assert not dataset.has_training_crowds


@pytest.mark.parametrize(
    ("shape", "keypoints"), [("2, 3", ".2 .2 2 .9 .9 1"), ("1, 3", ".1 .1 2"), ("2, 2", "0 0 1 1")]
)
def test_yolo_keypoints_are_not_vertices(load_files, make_sample, shape, keypoints):
    files = make_sample("yolo") | {"val/labels/c.txt": f"0 .5 .5 .25 .25 {keypoints}"}
    files["data.yaml"] += f"kpt_shape: [{shape}]"
    assert get_val_boxes(load_files("yolo", files)) == [[24, 18, 40, 30]]


@pytest.mark.parametrize(
    ("kind", "config", "line", "message"),
    [
        ("yolo", "", "0 .5 .5 .2 .2 .1 .1 2.000000 .9 .9 0", "has keypoints"),
        ("yolo", "kpt_shape: [2, 3]", "0 .5 .5 .2 .2 .1 .1 2", "has 3 keypoint values"),
        ("dota", "", "1 1 9 1 9 9 1 9 0.0e+00 2.0e+01 1.0e+01 4.0e+01 2.0e+01", "expected 'x1 y1"),
        ("dota", "", "1 1 9 1 9 9 1 9 ship 0.93", "expected 'x1 y1"),
        ("dota", "", "1 1 9 1 9 9 1 9 ship 0 1", "expected 'x1 y1"),
        ("dota", "", "1 1 9 1 9 9 1 9 45.5", "expected 'x1 y1"),
    ],
)
def test_line_of_another_format_is_rejected(load_files, make_sample, kind, config, line, message):
    files = make_sample(kind) | {"val/labels/c.txt" if kind == "yolo" else "val/labelTxt/c.txt": f"\n{line}"}
    with pytest.raises(UserError, match=f"c.txt, line 2: {message}"):
        load_files(kind, files | {"data.yaml": files.get("data.yaml", "") + config})


def test_dota_class_name_may_contain_number(load_files, make_sample):
    dataset = load_files("dota", make_sample("dota") | {"val/labelTxt/c.txt": "1 1 9 1 9 9 1 9 Boeing 747 0"})
    assert dataset.get_ground_truth("val").iloc[0, [1, 6]].tolist() == ["Boeing 747", False]


@pytest.mark.parametrize("kind", KINDS)
def test_ignored_region_class_is_no_class(load_files, make_sample, kind):
    files = {
        name: content and content.replace("plane", "Ignored_Regions")
        for name, content in make_sample(kind).items()
    }
    dataset = load_files(kind, files)
    assert (dataset.class_names, dataset.boxes["class_id"].tolist()) == (["ship", "油罐"], [1, 0, 0])
    assert dataset.ignored_regions.to_numpy().tolist() == [[0, 8, 6, 24, 18]]


@pytest.mark.parametrize("kind", ["yolo", "coco"])
def test_separate_ignored_regions_change_only_fingerprint(load_files, make_sample, kind):
    files = make_sample(kind)
    baseline = load_files(kind, files)
    if kind == "yolo":
        files["val/ignored_regions/d.txt"] = "0 .5 .5 .25 .25"
    else:
        document = json.loads(files["annotations/instances_val.json"])
        regions = [{"image_id": 1, "bbox": [24, 18, 16, 12]}]
        files["annotations/instances_val.json"] = json.dumps(document | {"ignored_regions": regions})
    dataset = load_files(kind, files)
    assert dataset.ignored_regions.to_numpy().tolist() == [[3, 24, 18, 40, 30]]
    assert dataset.boxes.equals(baseline.boxes)
    assert dataset.fingerprint != baseline.fingerprint


def test_keep_classes_renumbers_boxes_and_keeps_images_and_split(load_files, make_sample):
    dataset = load_files("yolo", make_sample("yolo"), keep_classes=["油罐", "Ship"])
    assert (dataset.class_names, dataset.boxes["class_id"].tolist()) == (["油罐", "ship"], [0, 1, 1])
    assert dataset.images.equals(load_files("yolo", {}).images)
    assert (
        load_files("yolo", {}, keep_classes=["plane", "ship", "油罐"]).fingerprint
        == load_files("yolo", {}).fingerprint
    )
    with pytest.raises(
        UserError, match=r"data.keep_classes: unknown class 'car'. The classes are: plane, ship"
    ):
        load_files("yolo", {}, keep_classes=["car"])


def test_detect_format(tmp_path, make_sample, factory):
    for kind in KINDS:
        assert detect_format(factory.write_files(tmp_path / kind, make_sample(kind))) == kind
    with pytest.raises(UserError, match=r"several formats.*data=voc \(for voc/train/xml/a.xml\)"):
        detect_format(tmp_path)
    with pytest.raises(UserError, match="no labelled image in a known format"):
        detect_format(tmp_path / "voc/train/images")
