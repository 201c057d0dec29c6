"""NWPU VHR-10 (Cheng, Han et al., 2014): 650 images with 3,896 boxes and 150 without; research use only."""

import re
from pathlib import Path

from rsablate.data.cache import build_cached_path, compute_cached_per_file
from rsablate.data.problems import BrokenFileError, Problem, ProblemKind
from rsablate.data.readers.listing import (
    Box,
    ImageEntry,
    Listing,
    make_format_error,
    parse_numbers,
    read_comma_separated_lines,
)
from rsablate.data.readers.pairing import pair_images_with_labels
from rsablate.data.readers.tree import FileTree, get_basename, get_directory
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.files import get_cache_directory

LAYOUT_HINT = (
    "Expected the directories 'positive image set', 'negative image set' and 'ground truth' of NWPU VHR-10. "
    "Without data.root, data.download=true downloads them. For a copy in YOLO layout, use data=yolo."
)
LINE_PATTERN = re.compile(r"\(([^,]+),([^,]+)\)\s*,\s*\(([^,]+),([^,]+)\)\s*,([^,]+)")
CLASS_NAMES = (
    "airplane",
    "ship",
    "storage tank",
    "baseball diamond",
    "tennis court",
    "basketball court",
    "ground track field",
    "harbor",
    "bridge",
    "vehicle",
)
# The mirror and checksum that torchgeo pins.
ARCHIVE_URL = (
    "https://hf.co/datasets/isaaccorley/vhr10/resolve/"
    "60ecc4be33609184e2224606858cd00b7daba8df/NWPU%20VHR-10%20dataset.zip"
)
ARCHIVE_CHECKSUM = "md5:6add6751469c12dd8c8d6223064c6c4d"


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read the positive images with their labels, and the negative images as background."""
    listing = Listing(class_names=CLASS_NAMES)
    positives = _filter_by_directory_prefix(tree.list_images(), "positive")
    negatives = _filter_by_directory_prefix(tree.list_images(), "negative")
    label_files = _filter_by_directory_prefix(tree.list_files(".txt"), "ground")
    label_by_image = pair_images_with_labels(tree, positives, label_files, listing.problems)
    parsed = compute_cached_per_file(
        tree.root, list(label_by_image.values()), parse_label_file, listing.problems
    )
    listing.entries = [
        ImageEntry(image, None, label_file, parsed[label_file])
        for image, label_file in label_by_image.items()
        if label_file in parsed
    ]
    listing.entries += [ImageEntry(image, None, image, []) for image in negatives]
    if positives and not negatives:
        detail = "false positives on the release's 150 background images are not counted"
        listing.problems.append(Problem(ProblemKind.missing_folder, "negative image set", detail=detail))
    return listing


def parse_label_file(path: Path) -> list[Box]:
    """Parse lines of `(x1,y1),(x2,y2),class`, where classes are numbered from 1."""
    boxes: list[Box] = []
    for line_number, line in read_comma_separated_lines(path):
        match = LINE_PATTERN.fullmatch(line)
        if not match:
            raise make_format_error(line, "(x1,y1),(x2,y2),class", line_number)
        *corners, class_number = parse_numbers(match.groups(), line_number)
        if class_number not in range(1, len(CLASS_NAMES) + 1):
            raise BrokenFileError(
                f"unknown class {class_number:g}; expected 1 to {len(CLASS_NAMES)}", line_number
            )
        boxes.append([line_number, CLASS_NAMES[int(class_number) - 1], *corners, False, False])
    return boxes


def download_nwpu() -> Path:
    """Return the extracted release's directory in the cache, downloading the release on first use."""
    import pooch

    directory = get_cache_directory() / "downloads" / "nwpu-vhr10"
    archive = directory.with_suffix(".zip")

    def extract_archive(partial_directory: Path) -> None:
        unzip = pooch.Unzip(extract_dir=partial_directory.name)
        try:
            pooch.retrieve(ARCHIVE_URL, ARCHIVE_CHECKSUM, archive.name, archive.parent, processor=unzip)
        except (OSError, ValueError) as error:
            raise UserError(
                f"NWPU VHR-10 could not be downloaded from {ARCHIVE_URL}: {error}\n"
                "Download and extract it manually, and set data.root to its directory."
            ) from error
        archive.unlink()

    return build_cached_path(directory, extract_archive)


def _filter_by_directory_prefix(files: list[str], prefix: str) -> list[str]:
    return [file for file in files if get_basename(get_directory(file)).lower().startswith(prefix)]
