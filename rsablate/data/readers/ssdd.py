"""SSDD (Zhang, Zhang, Li et al., 2021): 1,160 SAR images, 2,587 ships; research use only."""

import re
from importlib import import_module

from rsablate.data.readers.format_detection import find_formats
from rsablate.data.readers.listing import Listing
from rsablate.data.readers.split_names import SCORED_SPLITS
from rsablate.data.readers.tree import FileTree, filter_by_label_directory, get_directory, get_stem
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "SSDD is at https://github.com/TianwenZhang0825/Official-SSDD. Set data.root to the extracted archive, "
    "or to a copy with Annotations/ and JPEGImages/."
)
# The release holds every image once per labelling and format. Each tuple is in order of preference.
LABELLINGS = ("BBox_SSDD", "BBox_RBox_PSeg_SSDD", "RBox_SSDD", "PSeg_SSDD")
FORMATS = ("voc", "coco", "dota", "yolo")


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read one labelling in one format. A copy without a split gets the official one, by file number."""
    # JPEGImages_BBox_GT and similar directories have the labels drawn into the pixels.
    files = [file for file in tree.files if not re.search(r"images\w*_gt/", file, re.IGNORECASE)]
    directories = {name.lower() for path in set(map(get_directory, files)) for name in path.split("/")}
    labelling = next((name for name in LABELLINGS if name.lower() in directories), None)
    tree = tree.select_files(filter_by_label_directory(files, settings.label_folder or labelling))
    formats = find_formats(tree)
    kind = next((kind for kind in FORMATS if kind in formats), "voc")
    if kind == "voc":
        tree = tree.select_files(_exclude_repeated_directories(tree.files))
    reader = import_module(f"rsablate.data.readers.{kind}")
    listing: Listing = reader.read_listing(tree, settings.model_copy(update={"label_folder": None}))

    stems = [get_stem(entry.image) for entry in listing.entries]
    if all(map(str.isdecimal, stems)) and not any(entry.split in SCORED_SPLITS for entry in listing.entries):
        listing.entries = [
            entry._replace(split="test" if stem.endswith(("1", "9")) else "train")
            for entry, stem in zip(listing.entries, stems, strict=True)
        ]
    return listing


def _exclude_repeated_directories(files: list[str]) -> list[str]:
    """Omit coco_style, and the copies such as JPEGImages_test if the complete VOC tree is present."""
    paths = [f"/{file.lower()}" for file in files]
    required_parts = ("/jpegimages/", "/annotations/", "/main/test.txt")
    is_complete = all(any(part in path for path in paths) for part in required_parts)
    pattern = "/coco_style/|/(jpegimages|annotations)_(train|test)" if is_complete else "/coco_style/"
    return [file for file, path in zip(files, paths, strict=True) if not re.search(pattern, path)]
