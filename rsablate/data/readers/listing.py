"""`Listing`, the unvalidated result of every reader, and the text parsing that the readers share."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rsablate.data.problems import MAX_LABEL_BYTES, BrokenFileError, Problem, check_file_size

BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
# A box is a sequence of these fields, which is cheap to serialize into the JSON cache.
BOX_FIELDS: dict[str, type] = {
    "line": int,
    "class_name": object,
    **dict.fromkeys(BOX_COLUMNS, float),
    "difficult": bool,
    "crowd": bool,
}
Box = Sequence[Any]
# The boxes of one label file, and the image width and height if the file declares them.
ParsedLabels = tuple[list[Box], Sequence[float] | None]

# A line that starts with one of these is a damaged row, not a comment.
SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|[A-Z/0]+[!?])")
FLAG_VALUES = {"": False, "0": False, "1": True, "true": True, "yes": True} | dict.fromkeys(
    ("false", "no", "none", "unspecified"), False
)


class ImageEntry(NamedTuple):
    """One image and its labels. Paths are relative to the dataset root."""

    image: str
    split: str | None
    label_file: str
    boxes: Sequence[Box]
    declared_size: Sequence[float] | None = None


@dataclass
class Listing:
    """A reader's result, before image headers are read and boxes are validated."""

    entries: list[ImageEntry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    class_names: Sequence[str] | None = None  # None: the names that the boxes use, sorted
    is_normalized: bool = False  # whether coordinates are fractions of the image width and height
    subsets: dict[str, list[str]] = field(default_factory=dict)  # the images of each named subset
    trainval_split: str = "train"  # the split of an image that is only in trainval


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return the 1-based number and stripped text of each line, skipping blank lines and # comments."""
    check_file_size(path, MAX_LABEL_BYTES)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise BrokenFileError("is not UTF-8 text; save it as UTF-8", line_number) from error
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [
        (line_number, line)
        for line_number, line in lines
        if line and (line[0] != "#" or SPREADSHEET_ERROR_PATTERN.match(line))
    ]


def read_comma_separated_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines of `read_numbered_lines` without a spreadsheet's quotes and other separators."""
    lines = read_numbered_lines(path)
    text = "".join([line for _, line in lines])
    if any(character in text for character in ';\t"'):
        lines = [(number, re.sub(r"\s*[,;]\s*|\t", ",", line.replace('"', ""))) for number, line in lines]
    return [(number, fields) for number, line in lines if (fields := line.rstrip(", "))]


def parse_numbers(tokens: Iterable[str], line_number: int | None) -> list[float]:
    """Parse `tokens` as finite floats, or raise a `BrokenFileError` for `line_number`."""
    values = []
    for token in tokens:
        try:
            value = float(token)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            hint = "; use a point as the decimal separator" if "," in token else ""
            raise BrokenFileError(f"{token[:40]!r} is not a number{hint}", line_number)
        values.append(value)
    return values


def parse_flag(value: object, line_number: int | None) -> bool:
    """Parse a flag such as `difficult` from a boolean, a number or their text. None is false."""
    text = str(value).strip().lower()
    return FLAG_VALUES[text] if text in FLAG_VALUES else parse_numbers([text], line_number) != [0]


def parse_declared_size(width: object, height: object) -> list[float] | None:
    """Return `[width, height]` as floats, or None if either is missing or not a number."""
    try:
        return parse_numbers([str(width), str(height)], None)
    except BrokenFileError:
        return None


def make_format_error(line: str, expected_format: str, line_number: int) -> BrokenFileError:
    """Return the error for a `line` that does not match `expected_format`."""
    return BrokenFileError(f"expected '{expected_format}', got {line[:80]!r}", line_number)


def compute_enclosing_box(polygon: Sequence[float]) -> list[float]:
    """Return the axis-aligned xyxy box around the `polygon` x1, y1, x2, y2, ..."""
    return [min(polygon[0::2]), min(polygon[1::2]), max(polygon[0::2]), max(polygon[1::2])]


def enclose_rotated_box(box: Sequence[float]) -> list[float]:
    """Return the xyxy box around the `box` centre x, centre y, width, height, angle in radians."""
    x, y, width, height, angle = box
    cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    half_width, half_height = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return [x - half_width, y - half_height, x + half_width, y + half_height]


def rotate_box(corners: Sequence[float], angle: float) -> list[float]:
    """Return the axis-aligned box around the xyxy `corners` rotated about their centre by `angle` radians."""
    x1, y1, x2, y2 = corners
    return (
        enclose_rotated_box([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, angle]) if angle else [*corners]
    )


def have_same_boxes(first: ImageEntry, second: ImageEntry) -> bool:
    """Return whether two entries have the same boxes, in any order."""
    return {tuple(box[1:]) for box in first.boxes} == {tuple(box[1:]) for box in second.boxes}
