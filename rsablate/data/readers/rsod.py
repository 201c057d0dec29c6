"""RSOD (Long, Xiao et al., 2017): 976 images, 6,950 boxes, 4 classes; 40 images have no labels."""

from pathlib import Path

from rsablate.data.problems import BrokenFileError
from rsablate.data.readers import voc
from rsablate.data.readers.listing import (
    Box,
    Listing,
    ParsedLabels,
    make_format_error,
    parse_numbers,
    read_numbered_lines,
)
from rsablate.data.readers.pairing import read_paired_listing
from rsablate.data.readers.tree import FileTree, get_stem
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "RSOD is at https://github.com/RSIA-LIESMARS-WHU/RSOD-Dataset-. Extract into one directory: aircraft/, "
    "oiltank/, overpass/ and playground/, each with JPEGImages/ and Annotation/, or one merged VOC tree."
)
CLASS_NAMES = ("aircraft", "oiltank", "overpass", "playground")


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read each image's XML labels, or its text labels if it has no XML file. The release has both."""
    xml_files = voc.list_label_files(tree, settings)
    stems_without_xml = set(map(get_stem, tree.list_images())) - set(map(get_stem, xml_files))
    text_files = [file for file in tree.list_files(".txt") if get_stem(file) in stems_without_xml]
    return read_paired_listing(tree, xml_files + text_files, parse_label_file, CLASS_NAMES)


def parse_label_file(path: Path) -> ParsedLabels:
    """Parse a Pascal VOC file, or lines of `image class x1 y1 x2 y2`."""
    if path.suffix.lower() == ".xml":
        return voc.parse_label_file(path)
    boxes: list[Box] = []
    for line_number, line in read_numbered_lines(path):
        tokens = line.replace('"', "").split()
        if len(tokens) == 5 and tokens[0].isdecimal():
            raise BrokenFileError("is a YOLO label; read this copy of RSOD with data=yolo", line_number)
        if len(tokens) < 6:
            raise make_format_error(line, "image class x1 y1 x2 y2", line_number)
        boxes.append([line_number, tokens[-5], *parse_numbers(tokens[-4:], line_number), False, False])
    return boxes, None
