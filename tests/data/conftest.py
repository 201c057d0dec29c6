import io
import json
import zlib
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings

CLASS_NAMES = ["plane", "ship", "油罐"]


def encode_image(width=64, height=48, seed=0, **save_options):
    """Encode a noise image, small enough for a fast overlap search."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, **{"format": "JPEG", **save_options})
    return buffer.getvalue()


def write_files(root, files):
    """Write text or bytes to each relative path. None writes an image that is unique to its path."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = encode_image(seed=zlib.crc32(name.encode())) if content is None else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def format_voc(boxes, size=(64, 48)):
    objects = "".join(
        f"<object><name>{name}</name>{''.join(extra)}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2, *extra in boxes
    )
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>"
    )


def format_coco(boxes_by_image, class_names=CLASS_NAMES):
    annotations = [(image_id, box) for image_id, boxes in enumerate(boxes_by_image.values()) for box in boxes]
    return json.dumps(
        {
            "images": [{"id": image_id, "file_name": name} for image_id, name in enumerate(boxes_by_image)],
            "categories": [{"id": 5 * index, "name": name} for index, name in enumerate(class_names)],
            "annotations": [
                {
                    "id": index,
                    "image_id": image_id,
                    "category_id": 5 * class_names.index(name),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                }
                for index, (image_id, (name, x1, y1, x2, y2)) in enumerate(annotations)
            ],
        },
        ensure_ascii=False,
    )


def format_yolo(boxes, size=(64, 48)):
    width, height = size
    return "".join(
        f"{CLASS_NAMES.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for name, x1, y1, x2, y2 in boxes
    )


def format_dota(boxes):
    """Format each box as the rhombus inscribed in it."""
    lines = "".join(
        f"{x1} {(y1 + y2) / 2} {(x1 + x2) / 2} {y1} {x2} {(y1 + y2) / 2} {(x1 + x2) / 2} {y2} {name} 0\n"
        for name, x1, y1, x2, y2 in boxes
    )
    return f"imagesource:GoogleEarth\ngsd:0.5\n{lines}"


def make_dataset_files(kind, splits):
    """Return the files, in the format `kind`, of the dataset `{split: {stem: boxes}}`."""
    files = {}
    if kind == "yolo":
        files["data.yaml"] = f"train: train/images\nval: val/images\nnames: [{', '.join(CLASS_NAMES)}]\n"
    label_formats = {
        "yolo": ("labels", "txt", format_yolo),
        "dota": ("labelTxt", "txt", format_dota),
        "voc": ("xml", "xml", format_voc),
    }
    for split, boxes_by_stem in splits.items():
        files |= {f"{split}/images/{stem}.jpg": None for stem in boxes_by_stem}
        if kind == "coco":
            boxes_by_image = {f"{stem}.jpg": boxes for stem, boxes in boxes_by_stem.items()}
            files[f"annotations/instances_{split}.json"] = format_coco(boxes_by_image)
        else:
            directory, suffix, format_labels = label_formats[kind]
            for stem, boxes in boxes_by_stem.items():
                files[f"{split}/{directory}/{stem}.{suffix}"] = format_labels(boxes)
    return files


def draw_terrain(seed, side=420):
    """Draw a grayscale image of random rectangles, which has many keypoints."""
    rng = np.random.default_rng(seed)
    canvas = np.full((side, side), 110, np.uint8)
    for _ in range(side * side // 300):
        corners = cv2.boxPoints((rng.uniform(0, side, 2), rng.uniform(4, 26, 2), rng.uniform(0, 90)))
        cv2.fillConvexPoly(canvas, corners.astype(np.int32), int(rng.integers(256)))
    return cv2.GaussianBlur(canvas, (0, 0), 0.8)


@pytest.fixture(scope="session")
def factory():
    """The functions above as attributes, because test modules cannot import conftest.py."""
    functions = (
        encode_image,
        write_files,
        format_voc,
        format_coco,
        format_yolo,
        make_dataset_files,
        draw_terrain,
    )
    return SimpleNamespace(**{function.__name__: function for function in functions})


@pytest.fixture
def load_files(tmp_path):
    """Return a function that adds files to a directory with special characters in its name, and loads it."""

    def load_files(kind, files, **settings):
        root = write_files(tmp_path / "遥感 data [1]", files)
        return load_dataset(DataSettings(kind=kind, root=root, **settings))

    return load_files


@pytest.fixture
def make_sample():
    """Return a function that gives the files of one four-image dataset in a given format."""
    splits = {
        "train": {"a": [("plane", 8, 6, 24, 18), ("油罐", 32, 24, 48, 36)], "b": [("ship", 0, 0, 16, 12)]},
        "val": {"c": [("ship", 16, 12, 64, 48)], "d": []},
    }
    return lambda kind: make_dataset_files(kind, splits)
