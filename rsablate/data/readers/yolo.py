"""YOLO text labels, in the layouts of Ultralytics, Roboflow and Darknet."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.classes import IGNORED_REGION_CLASS, normalize_class_name
from rsablate.data.problems import MAX_CLASSES, BrokenFileError, Problem, ProblemKind
from rsablate.data.readers.listing import (
    Box,
    ImageEntry,
    Listing,
    compute_enclosing_box,
    make_format_error,
    parse_numbers,
    read_numbered_lines,
)
from rsablate.data.readers.pairing import is_split_list
from rsablate.data.readers.tree import IMAGE_DIRECTORIES, FileTree, get_directory, get_stem, normalize_path
from rsablate.data.readers.yolo_layout import CLASS_FILE_SUFFIXES, YoloLayout
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

LAYOUT_HINT = (
    "Expected images/ and labels/ with a .txt file for each image, and optionally a data.yaml that gives "
    "train, val and names. Other formats are read with data=voc, data=coco, data=dota or data=nwpu."
)
# A box may cross the image border, but a larger value indicates pixel coordinates.
MAX_NORMALIZED_COORDINATE = 2
# Beside labels/, with the same layout: regions of no class, which other YOLO tools do not read.
REGION_DIRECTORY = "ignored_regions"


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the images and their label files. An image without a label file is usually background."""
    layout = YoloLayout(tree, settings)
    listing = Listing(is_normalized=True)
    problems = listing.problems
    images = layout.list_images_with_splits(listing)
    label_by_image = _find_label_files(tree, [image for image, _ in images], problems)
    parsed = _parse_label_files(tree, sorted(set(label_by_image.values())), layout, problems)
    names = listing.class_names = _resolve_class_names(
        settings.class_names or layout.read_class_names(), parsed
    )
    regions = _read_ignored_regions(tree, [image for image, _ in images], problems)

    # A split without any label file is unlabelled, and must not be used as background.
    labelled_splits = {split for image, split in images if image in label_by_image}
    directories = {get_directory(image) for image, _ in images}
    if not layout.declares_splits:
        # Previews and masks are in separate directories. They contain objects, so they are not background.
        directories = set(map(get_directory, label_by_image)) | {
            directory for directory in directories if len(_list_label_directories(directory)) > 1
        }
    for image, split in images:
        label_file = label_by_image.get(image)
        if split not in labelled_splits or get_directory(image) not in directories:
            problems.append(Problem(ProblemKind.unlabelled, image))
        elif label_file is None:
            problems.append(Problem(ProblemKind.background, image))
            listing.entries.append(ImageEntry(image, split, image, regions.get(image, [])))
        elif label_file in parsed:
            if invalid_box := next((box for box in parsed[label_file] if box[1] >= len(names)), None):
                line_number, class_id, *_ = invalid_box
                detail = f"unknown class {class_id}; the class names cover ids 0 to {len(names) - 1}"
                problems.append(Problem(ProblemKind.broken, label_file, line_number, detail))
            else:
                boxes = [[line, names[class_id], *fields] for line, class_id, *fields in parsed[label_file]]
                listing.entries.append(
                    ImageEntry(image, split, label_file, [*boxes, *regions.get(image, [])])
                )
    return listing


def parse_label_file(path: Path) -> list[Box]:
    """Parse one label file into normalized xyxy boxes that have a class id instead of a class name.

    Polygons and oriented boxes are converted to their axis-aligned enclosing box.
    """
    boxes = []
    for line_number, line in read_numbered_lines(path):
        tokens = line.split()
        if len(tokens) > 5 and _has_visibility_flags(tokens):
            raise BrokenFileError("has keypoints; add their kpt_shape to data.yaml", line_number)
        if len(tokens) < 5 or len(tokens) % 2 == 0:
            raise make_format_error(line, "class x y width height", line_number)
        boxes.append(_parse_box(tokens, line_number))
    return boxes


def parse_pose_label_file(path: Path) -> list[tuple[Box, int]]:
    """Return each line's box, as `parse_label_file` does, and the number of values that follow it."""
    rows = []
    for line_number, line in read_numbered_lines(path):
        tokens = line.split()
        if len(tokens) < 5:
            raise make_format_error(line, "class x y width height keypoints", line_number)
        rows.append((_parse_box(tokens[:5], line_number), len(parse_numbers(tokens[5:], line_number))))
    return rows


def _has_visibility_flags(tokens: list[str]) -> bool:
    """Return whether a box is followed by (x, y, visibility) triples. No polygon has the coordinate 2."""
    flags = {token.partition(".")[0] for token in tokens[7::3]}
    return len(tokens) % 3 == 2 and "2" in flags and flags <= {"0", "1", "2"}


def _parse_box(tokens: list[str], line_number: int) -> Box:
    class_id, *values = parse_numbers(tokens, line_number)
    if not (class_id.is_integer() and 0 <= class_id < MAX_CLASSES):
        detail = f"the class id must be an integer from 0 to {MAX_CLASSES - 1}, got {tokens[0]}"
        raise BrokenFileError(detail, line_number)
    if max(values) > MAX_NORMALIZED_COORDINATE:
        detail = f"{max(values):g} appears to be in pixels; YOLO coordinates are normalized to 0-1"
        raise BrokenFileError(detail, line_number)
    if len(values) == 4:
        x, y, width, height = values
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        corners = compute_enclosing_box(values)
    return [line_number, int(class_id), *corners, False, False]


def _parse_label_files(
    tree: FileTree, files: list[str], layout: YoloLayout, problems: list[Problem]
) -> dict[str, list[Box]]:
    expected_count = layout.count_keypoint_values()
    if expected_count is None:
        return compute_cached_per_file(tree.root, files, parse_label_file, problems)
    parsed = {}
    for file, rows in compute_cached_per_file(tree.root, files, parse_pose_label_file, problems).items():
        if invalid_row := next((row for row in rows if row[1] not in (0, expected_count)), None):
            detail = f"has {invalid_row[1]} keypoint values, but kpt_shape gives {expected_count}"
            problems.append(Problem(ProblemKind.broken, file, invalid_row[0][0], detail))
        else:
            parsed[file] = [box for box, _ in rows]
    return parsed


def _read_ignored_regions(tree: FileTree, images: list[str], problems: list[Problem]) -> dict[str, list[Box]]:
    """Return the regions of each image that has a file in `REGION_DIRECTORY`. Their class ids are unused."""
    files = {file for file in tree.list_files(".txt") if REGION_DIRECTORY in file}
    file_by_image = {
        image: file
        for image in (images if files else ())
        for directory in _list_label_directories(get_directory(image), REGION_DIRECTORY)[:-1]
        if (file := f"{directory}/{get_stem(image)}.txt") in files
    }
    if not file_by_image:
        return {}
    parsed = compute_cached_per_file(tree.root, list(file_by_image.values()), parse_label_file, problems)
    return {
        image: [[0, IGNORED_REGION_CLASS, *box[2:]] for box in parsed.get(file, [])]
        for image, file in file_by_image.items()
    }


def _resolve_class_names(declared_names: Sequence[str] | None, parsed: dict[str, list[Box]]) -> list[str]:
    if not declared_names:
        max_class_id = max((box[1] for boxes in parsed.values() for box in boxes), default=-1)
        return [str(class_id) for class_id in range(max_class_id + 1)]
    duplicates = [
        name for name, count in Counter(map(normalize_class_name, declared_names)).items() if count > 1
    ]
    if duplicates:
        raise UserError(f"Two classes are named '{duplicates[0]}'; rename one, or set data.class_names.")
    return list(declared_names)


def _list_label_directories(image_directory: str, name: str = "labels") -> list[str]:
    """Return `image_directory` with its last `images` component replaced by `name`, if any, then itself."""
    parts = image_directory.split("/")
    for index in reversed(range(len(parts))):
        if parts[index].lower() in IMAGE_DIRECTORIES:
            return ["/".join([*parts[:index], name, *parts[index + 1 :]]), image_directory]
    return [image_directory]


def _find_label_files(tree: FileTree, images: list[str], problems: list[Problem]) -> dict[str, str]:
    """Return the label file of each of `images` that has one.

    Label files without an image, and labelled images that are not among `images`, are added to `problems`.
    """
    text_files = {normalize_path(file): file for file in tree.list_files(".txt")}

    def find_label_file(image: str) -> str | None:
        for directory in _list_label_directories(get_directory(image)):
            candidate = posixpath.join(directory, f"{get_stem(image)}.txt")
            if file := text_files.get(normalize_path(candidate)):
                return file
            if image not in tree_images and (tree.root / candidate).is_file():
                return candidate
        return None

    tree_images = set(tree.list_images())
    label_by_image = {image: file for image in images if (file := find_label_file(image))}
    unlisted_images = sorted(tree_images.difference(images))
    problems += [Problem(ProblemKind.unlisted, image) for image in unlisted_images if find_label_file(image)]
    label_directories = set(map(get_directory, label_by_image.values()))
    stems = set(map(get_stem, [*tree_images, *label_by_image.values()]))
    problems += [
        Problem(ProblemKind.no_image, file)
        for file in text_files.values()
        if get_directory(file) in label_directories
        and get_stem(file) not in stems
        and not (is_split_list(file) or file.lower().endswith(CLASS_FILE_SUFFIXES))
    ]
    return label_by_image
