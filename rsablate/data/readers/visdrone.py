"""VisDrone2019-DET (AISKYEYE team, Tianjin University): 10 classes in drone images; non-commercial use."""

from collections.abc import Sequence
from itertools import chain, repeat
from operator import add, not_
from pathlib import Path

from rsablate.data.classes import IGNORED_REGION_CLASS
from rsablate.data.problems import BrokenFileError, Problem, ProblemKind
from rsablate.data.readers.listing import (
    Listing,
    ParsedLabels,
    make_format_error,
    parse_numbers,
    read_comma_separated_lines,
)
from rsablate.data.readers.pairing import read_paired_listing
from rsablate.data.readers.tree import FileTree, list_text_label_files
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "VisDrone is at https://github.com/VisDrone/VisDrone-Dataset. Extract into one directory: "
    "VisDrone2019-DET-train/ and VisDrone2019-DET-val/, each with images/ and annotations/. For a copy "
    "that was converted, use data=yolo or data=coco."
)
CLASS_NAMES = (
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
UNSCORED_CLASS = "others"
NAME_BY_CATEGORY: dict[float, str] = dict(enumerate((IGNORED_REGION_CLASS, *CLASS_NAMES, UNSCORED_CLASS)))
LINE_FORMAT = "left,top,width,height,score,category,truncation,occlusion"
FIELD_COUNT = 8


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the labels without the category "others", which the official toolkit treats as background."""
    label_files = list_text_label_files(tree, settings.label_folder, "annotation")
    listing = read_paired_listing(tree, label_files, parse_label_columns, CLASS_NAMES)
    for index, entry in enumerate(listing.entries):
        lines, lefts, tops, widths, heights, scores, categories = entry.boxes
        names = list(map(NAME_BY_CATEGORY.__getitem__, categories))
        corners = lefts, tops, map(add, lefts, widths), map(add, tops, heights)
        # An object with score 0 is ignored for its class, like a COCO crowd.
        boxes = list(zip(lines, names, *corners, repeat(False), map(not_, scores)))
        if UNSCORED_CLASS in names:
            unscored_lines = [box[0] for box in boxes if box[1] == UNSCORED_CLASS]
            listing.problems += [
                Problem(ProblemKind.unscored, entry.label_file, line) for line in unscored_lines
            ]
            boxes = [box for box in boxes if box[1] != UNSCORED_CLASS]
        listing.entries[index] = entry._replace(boxes=boxes)
    return listing


def parse_label_columns(path: Path) -> ParsedLabels:
    """Parse lines of `LINE_FORMAT` into seven columns: the line numbers and the first six fields.

    Columns are parsed and cached in half the time of rows, and the release has 394,000 lines.
    """
    lines = read_comma_separated_lines(path)
    rows = [line.split(",") for _, line in lines]
    for (line_number, line), row in zip(lines, rows, strict=True):
        if len(row) != FIELD_COUNT:
            raise make_format_error(line, LINE_FORMAT, line_number)
    line_numbers = [line_number for line_number, _ in lines]
    tokens = list(chain.from_iterable(rows))
    columns: Sequence[Sequence[float]]
    try:
        columns = [list(map(int, tokens[index::FIELD_COUNT])) for index in range(6)]
    except ValueError:
        columns = list(zip(*map(parse_numbers, rows, line_numbers), strict=True))[:6]
    for name, values, valid_values in (
        ("score", columns[4], {0, 1}),
        ("category", columns[5], set(NAME_BY_CATEGORY)),
    ):
        for value in set(values) - valid_values:
            detail = f"the {name} must be an integer from 0 to {max(valid_values)}, got {value}"
            raise BrokenFileError(detail, line_numbers[values.index(value)])
    return [line_numbers, *columns], None
