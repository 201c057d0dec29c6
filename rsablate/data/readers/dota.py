"""DOTA text labels. Each quadrilateral is converted to its axis-aligned enclosing box."""

import re
from pathlib import Path

from rsablate.data.problems import BrokenFileError
from rsablate.data.readers import yolo
from rsablate.data.readers.listing import (
    Box,
    Listing,
    ParsedLabels,
    compute_enclosing_box,
    make_format_error,
    parse_numbers,
    read_numbered_lines,
)
from rsablate.data.readers.pairing import read_paired_listing
from rsablate.data.readers.tree import FileTree, list_text_label_files
from rsablate.data.settings import DataSettings

LAYOUT_HINT = (
    "Expected images and DOTA .txt files of the same names, such as train/images/ and train/labelTxt/. "
    "DOTA itself is at https://captain-whu.github.io/DOTA/dataset.html."
)
HEADER_PATTERN = re.compile(r"['\"]?(imagesource|gsd|acquisition dates?)['\"]?\s*:", re.IGNORECASE)
NUMBER_PATTERN = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
DIFFICULTY_LEVELS = (0, 1, 2)  # tiling tools write 2 for an object that a tile truncates


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read DOTA labels, or Ultralytics' normalized oriented labels if the original files are absent."""
    # Ultralytics keeps the original files in labels/train_original, next to the converted ones.
    label_files = list_text_label_files(tree, settings.label_folder, "labeltxt|annfiles|_original")
    if _is_yolo_format(tree, label_files):
        return yolo.read_listing(tree, settings)
    return read_paired_listing(tree, label_files, parse_label_file)


def parse_label_file(path: Path) -> ParsedLabels:
    """Parse lines of `x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]`; the class name may contain spaces."""
    boxes: list[Box] = []
    for line_number, line in read_numbered_lines(path):
        if HEADER_PATTERN.match(line):
            continue
        tokens = line.split()
        name_tokens, flag = tokens[8:], "0"
        if len(name_tokens) > 1 and NUMBER_PATTERN.fullmatch(name_tokens[-1]):
            flag = name_tokens.pop()
        if not _is_class_name(name_tokens) or parse_numbers([flag], line_number)[0] not in DIFFICULTY_LEVELS:
            raise make_format_error(line, "x1 y1 x2 y2 x3 y3 x4 y4 class difficult", line_number)
        corners = compute_enclosing_box(parse_numbers(tokens[:8], line_number))
        boxes.append([line_number, " ".join(name_tokens), *corners, float(flag) != 0, False])
    return boxes, None


def _is_class_name(tokens: list[str]) -> bool:
    """Return whether `tokens` are a class id or a name such as "Boeing 747", rather than further columns."""
    if len(tokens) == 1:
        return tokens[0].isdecimal() or not NUMBER_PATTERN.fullmatch(tokens[0])
    numbers = [token for token in tokens if NUMBER_PATTERN.fullmatch(token)]
    if not numbers:
        return bool(tokens)
    return len(numbers) == 1 and numbers[0].isdecimal() and int(numbers[0]) != 0


def _is_yolo_format(tree: FileTree, label_files: list[str]) -> bool:
    """Return whether the first non-empty label file has a class id followed by normalized coordinates."""
    try:
        return any(yolo.parse_label_file(tree.root / file) for file in label_files)
    except (BrokenFileError, OSError):
        return False
