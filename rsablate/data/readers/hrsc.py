"""HRSC2016 (Liu, Yuan, Weng and Yang, 2017): ships in harbours, read as one class with upright boxes."""

import re
from pathlib import Path

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.problems import BrokenFileError, Problem, ProblemKind
from rsablate.data.readers import voc
from rsablate.data.readers.listing import (
    Box,
    Listing,
    ParsedLabels,
    enclose_rotated_box,
    parse_declared_size,
    parse_flag,
)
from rsablate.data.readers.pairing import read_paired_listing
from rsablate.data.readers.tree import FileTree, get_stem
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "Expected HRSC2016 as extracted: ImageSets/, and AllImages/ and Annotations/ in FullDataSet/ or in "
    "Train/ and Test/."
)
CLASS_NAMES = ("ship",)
BOX_ENCODINGS: voc.BoxEncodings = {
    ("box_xmin", "box_ymin", "box_xmax", "box_ymax"): list,
    ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"): enclose_rotated_box,
}


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the XML file of each image, skipping the masks, which have the images' names, and the schema."""
    files = [file for file in tree.files if not re.search(r"(segmentations?|mask\w*)/", file, re.IGNORECASE)]
    tree = tree.select_files(file for file in files if get_stem(file).lower() != "sysdata")
    listing = read_paired_listing(tree, voc.list_label_files(tree, settings), parse_label_file, CLASS_NAMES)
    empty_files = [entry.label_file for entry in listing.entries if not entry.boxes]
    is_annotated = compute_cached_per_file(tree.root, empty_files, _read_annotated_flag, listing.problems)
    unlabelled = {entry.image for entry in listing.entries if not is_annotated.get(entry.label_file, True)}
    listing.problems += [Problem(ProblemKind.unlabelled, image) for image in sorted(unlabelled)]
    listing.entries = [entry for entry in listing.entries if entry.image not in unlabelled]
    return listing


def parse_label_file(path: Path) -> ParsedLabels:
    """Parse one XML file. An object's own upright box takes precedence over its rotated box."""
    root = voc.read_xml(path, "HRSC_Image", "HRSC2016")
    if root is None:
        return [], None
    boxes: list[Box] = []
    for element in root.iter("HRSC_Object"):
        line_number, fields = element.sourceline, voc.get_child_texts(element)
        corners = voc.decode_box(fields, BOX_ENCODINGS, line_number)
        if corners is None:
            raise BrokenFileError("an <HRSC_Object> has no complete <box_*> or <mbox_*>", line_number)
        difficult = parse_flag(fields.get("difficult"), line_number)
        boxes.append([line_number, CLASS_NAMES[0], *corners, difficult, False])
    return boxes, parse_declared_size(root.findtext("Img_SizeWidth"), root.findtext("Img_SizeHeight"))


def _read_annotated_flag(path: Path) -> bool:
    """Return false if the file says that its image was never labelled, and so is not background."""
    root = voc.read_xml(path, "HRSC_Image", "HRSC2016")
    return root is None or parse_flag(root.findtext("Annotated", "1"), None)
