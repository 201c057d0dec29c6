"""VisDrone, SSDD, HRSID, AI-TOD and HRSC2016, generated in the layouts of their releases."""

import tarfile
from collections import Counter

import pytest

from rsablate.data.dataset import load_dataset
from rsablate.data.readers import detect_format
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

BOXES = [("ship", 8, 6, 24, 18)]
SSDD_STEMS = {"train": "23", "test": "19", "test_inshore": "1", "test_offshore": "9"}


def list_stems(dataset):
    """Return the last character of each image's stem, joined by split and by subset."""
    stems = dataset.images["image"].str[-5]
    groups = {split: stems[dataset.images["split"] == split] for split in set(dataset.images["split"])}
    groups |= {name: stems[indices] for name, indices in dataset.subsets.items()}
    return {name: "".join(sorted(group)) for name, group in groups.items()}


@pytest.fixture
def visdrone_files():
    files = {"VisDrone2019-DET-test-challenge/images/1.jpg": None}
    for split in ("train", "val", "test-dev"):
        files[f"VisDrone2019-DET-{split}/images/1.jpg"] = None
        files[f"VisDrone2019-DET-{split}/annotations/1.txt"] = (
            "0,0,30,10,0,0,0,0\r\n8,6,16,12,1,4,0,1,\r\n1,2,3,4,0,11,0,0\r\n20,20,5,5,0,10,0,0\r\n"
        )
    return files


def test_visdrone(load_files, visdrone_files):
    dataset = load_files("visdrone", visdrone_files)
    assert (dataset.scored_split, dataset.settings.protocol, len(dataset.class_names)) == (
        "val",
        "visdrone",
        10,
    )
    assert dataset.get_ground_truth("val").iloc[:, 1:].to_numpy().tolist() == [
        ["car", 8, 6, 24, 18, False, False],
        ["motor", 20, 20, 25, 25, False, True],
    ]
    assert dataset.ignored_regions.to_numpy().tolist() == [[index, 0, 0, 30, 10] for index in range(3)]
    assert Counter(problem.kind.name for problem in dataset.problems) == {"unscored": 3, "unlabelled": 1}
    assert load_files("visdrone", {}, train_on_val=True).scored_split == "test"
    assert detect_format(dataset.root) == "visdrone"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 .5 .5 .1 .1", "expected 'left,top"),
        ("1,1,5,5,1,12,0,0", "the category must be an integer from 0 to 11"),
        ("1,1,5,5,0.9,4,-1,-1", "the score must be an integer from 0 to 1"),
        ("#DIV/0!,1,5,5,1,4,0,0", "'#DIV/0!' is not a number"),
        ("1,x,5,5,1,4,0,0", "'x' is not a number"),
    ],
)
def test_invalid_visdrone_line_is_rejected(load_files, visdrone_files, line, message):
    visdrone_files["VisDrone2019-DET-val/annotations/1.txt"] += line
    with pytest.raises(UserError, match=f"1.txt, line 5: {message}"):
        load_files("visdrone", visdrone_files)


def test_visdrone_file_saved_by_spreadsheet(load_files, visdrone_files):
    file = "VisDrone2019-DET-val/annotations/1.txt"
    expected = load_files("visdrone", visdrone_files).fingerprint
    text = '"0";"0";30;10;0;0;0;0\n;;;\n8.0\t6\t16\t12\t1\t4\t0\t1\n20, 20, 5, 5, 0, 10, 0, 0'
    assert load_files("visdrone", {file: text}).fingerprint == expected


@pytest.fixture
def make_ssdd_files(factory):
    def make_ssdd_files(labelling, boxes):
        files, voc, coco = {}, f"{labelling}/voc_style", f"{labelling}/coco_style"
        for name, stems in SSDD_STEMS.items():
            files[f"{voc}/ImageSets/Main/{name}.txt"] = "\n".join(stems)
            files[f"{coco}/annotations/{name}.json"] = factory.format_coco(
                {f"{stem}.jpg": boxes for stem in stems}
            )
            for stem in stems:
                image = files[f"{coco}/images/{name}/{stem}.jpg"] = factory.encode_image(seed=int(stem))
                files[f"{voc}/JPEGImages_BBox_GT/{stem}.jpg"] = None
                for suffix in ("", f"_{name}"):
                    files[f"{voc}/JPEGImages{suffix}/{stem}.jpg"] = image
                    files[f"{voc}/Annotations{suffix}/{stem}.xml"] = factory.format_voc(boxes)
        return files

    return make_ssdd_files


def test_ssdd_release(load_files, make_ssdd_files):
    expected = {"train": "23", "test": "19", "inshore": "1", "offshore": "9"}
    files = make_ssdd_files("BBox_SSDD", BOXES) | make_ssdd_files("RBox_SSDD", [("ship", 1, 1, 9, 9)])
    dataset = load_files("ssdd", files)
    assert (list_stems(dataset), dataset.boxes["x1"].tolist(), dataset.problems) == (expected, [8] * 4, [])
    assert detect_format(dataset.root) == "ssdd"
    assert load_files("ssdd", {}, label_folder="RBox_SSDD").boxes["x1"].tolist() == [1] * 4
    for kind, style, label_folder in [
        ("ssdd", "coco", None),
        ("coco", "coco", None),
        ("voc", "voc", None),
        ("voc", "voc", "Annotations"),
    ]:
        root = dataset.root / f"BBox_SSDD/{style}_style"
        assert (
            list_stems(load_dataset(DataSettings(kind=kind, root=root, label_folder=label_folder)))
            == expected
        )


def test_ssdd_without_lists_has_official_split(load_files, make_ssdd_files):
    files = make_ssdd_files("x", BOXES)
    files = {name: files[name] for name in files if "/JPEGImages/" in name or "/Annotations/" in name}
    assert list_stems(load_files("ssdd", files)) == {"train": "23", "test": "19"}


def test_hrsid(load_files, factory):
    stems_by_file = {
        "annotations/train2017": "12",
        "annotations/test2017": "34",
        "annotations/train_test2017": "1234",
        "inshore_offshore/inshore": "13",
        "inshore_offshore/offshore": "24",
    }

    def make_files(suffix):
        files = {f"{suffix}/JPEGImages/P{stem}.{suffix}": None for stem in "1234"}
        return files | {
            f"{suffix}/{file}.json": factory.format_coco({f"P{stem}.{suffix}": BOXES for stem in stems})
            for file, stems in stems_by_file.items()
        }

    dataset = load_files("hrsid", make_files("jpg"))
    assert list_stems(dataset) == {"train": "12", "test": "34", "inshore": "13", "offshore": "24"}
    assert "Subsets of test: 1 inshore, 1 offshore" in dataset.format_summary()
    with pytest.raises(UserError, match="one tile twice"):
        load_files("hrsid", make_files("png"))


def test_aitod(load_files, factory):
    expected = {"train": "12", "val": "3", "test": "4"}

    def make_files(version, boxes):
        files = {}
        for split, stems in (expected | {"trainval": "123"}).items():
            files[f"annotations/{version}_{split}.json"] = factory.format_coco(
                {f"{s}.jpg": boxes for s in stems}
            )
            files |= {f"images/{split}/{stem}.jpg": factory.encode_image(seed=int(stem)) for stem in stems}
        return files

    dataset = load_files("aitod", make_files("aitod", BOXES))
    assert (list_stems(dataset), dataset.scored_split, dataset.settings.protocol) == (
        expected,
        "test",
        "aitod",
    )
    assert detect_format(dataset.root) == "aitod"
    with pytest.raises(UserError, match=r"labelled differently.*pattern"):
        load_files("aitod", make_files("aitodv2", [("ship", 1, 1, 9, 9)]))
    relabelled = load_files("aitod", {}, annotations="aitodv2_*.json")
    assert (list_stems(relabelled), relabelled.boxes["x1"].tolist()) == (expected, [1] * 4)


def test_hrsc(load_files, factory):
    upright = "<box_xmin>1</box_xmin><box_ymin>2</box_ymin><box_xmax>9</box_xmax><box_ymax>8</box_ymax>"
    rotated = "<mbox_cx>20</mbox_cx><mbox_cy>25</mbox_cy><mbox_w>30</mbox_w>"
    rotated += "<mbox_h>10</mbox_h><mbox_ang>-1.5707963</mbox_ang>"
    objects = f"<HRSC_Object>{upright}{rotated}</HRSC_Object>"
    objects += f"<HRSC_Object><difficult>1</difficult>{rotated}</HRSC_Object>"
    lists = {"train": "1", "val": "2", "trainval": "12", "test": "3"}
    files = {f"ImageSets/{name}.txt": "\n".join(stems) for name, stems in lists.items()}
    files["FullDataSet/sysdata.xml"] = "<HRSC_SysData/>"
    for directory, stems in {"FullDataSet": "1234", "Train": "12", "Test": "3"}.items():
        for stem in stems:
            files[f"{directory}/AllImages/{stem}.bmp"] = factory.encode_image(seed=int(stem), format="BMP")
            files[f"{directory}/Annotations/{stem}.xml"] = f"<HRSC_Image>{objects}</HRSC_Image>"
            files[f"{directory}/Segmentations/{stem}.png"] = None
    files["FullDataSet/Annotations/4.xml"] = "<HRSC_Image><Annotated>0</Annotated></HRSC_Image>"
    dataset = load_files("hrsc", files)
    assert len(load_files("hrsc", {}, split="random").images) == 3
    assert list_stems(dataset) == {"train": "1", "val": "2", "test": "3"}
    assert dataset.get_ground_truth("test")[[*BOX_COLUMNS, "difficult"]].to_numpy().tolist() == [
        [1, 2, 9, 8, False],
        [15, 10, 25, 40, True],
    ]
    assert detect_format(dataset.root) == "hrsc"


@pytest.mark.slow
def test_real_ssdd(shared_data):
    dataset = load_dataset(DataSettings(kind="ssdd", root=shared_data / "ssdd-rbox"))
    assert dataset.images["split"].value_counts().to_dict() == {"train": 928, "test": 232}
    assert (len(dataset.boxes), len(dataset.find_leaked_images())) == (2587, 10)
    assert {name: len(indices) for name, indices in dataset.subsets.items()} == {
        "inshore": 46,
        "offshore": 186,
    }


@pytest.mark.slow
def test_real_visdrone_labels(shared_data, tmp_path, factory):
    with tarfile.open(shared_data / "visdrone-labels.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    header = factory.encode_image(2000, 1500)[:8000]  # only the header is read
    for label_file in tmp_path.glob("*/annotations/*.txt"):
        (label_file.parent.parent / "images" / f"{label_file.stem}.jpg").write_bytes(header)
    dataset = load_dataset(DataSettings(kind="visdrone", root=tmp_path))
    splits = dataset.images["split"]
    assert splits.value_counts().to_dict() == {"train": 6471, "val": 548}
    # Training has one empty and four duplicate objects, and two empty regions.
    assert dataset.count_boxes_per_class().sum().to_dict() == {"train": 343_205 - 5, "val": 38_759}
    assert Counter(splits[dataset.ignored_regions["image_index"]]) == {"train": 8813 - 2, "val": 1378}
    kinds = Counter(problem.kind.name for problem in dataset.problems)
    assert kinds == {"unscored": 1532 + 32, "empty_box": 3, "duplicate_box": 4}
