"""Problems in a dataset's files, and the size limits above which input is rejected."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Self

# Each limit is far above what real datasets need.
MAX_PIXELS = 1_000_000_000
MAX_IMAGE_BYTES = 16 * 2**30
MAX_LABEL_BYTES = 64 * 2**20
MAX_JSON_BYTES = 2 * 2**30
MAX_BOXES_PER_IMAGE = 100_000
MAX_CLASSES = 10_000
MAX_FILES = 2_000_000


class ProblemKind(Enum):
    """A category of problem. audit.json stores the member's name; its value labels the summary line."""

    broken = "files or lines that cannot be read"
    clipped = "boxes clipped to their image"
    empty_box = "empty, inverted or out-of-bounds boxes dropped"
    duplicate_box = "duplicate boxes dropped"
    wrong_size = "label files that declare a wrong image size (the actual size is used)"
    background = "images with no label file, used as background"
    unlabelled = "images with no labels, excluded"
    no_image = "labelled or listed images that are missing, excluded"
    unlisted = "images in no split list, excluded"
    listed_twice = "images listed in two splits, kept in the first only"
    copied = "copies of an image in another directory, read once"
    unscored = "objects of a category that the dataset does not score, dropped"
    turned = "images labelled before their EXIF rotation, whose boxes are rotated with them"
    converted = "16-bit or multi-band images, converted to 8-bit RGB"
    respelled = "class names that differ only in case, merged"
    missing_folder = "expected directories that are missing"


class BrokenFileError(ValueError):
    """A file cannot be parsed. The message omits the file's name, which the caller adds."""

    def __init__(self, detail: str, line: int | None = None) -> None:
        super().__init__(detail)
        self.line = line


class Problem(NamedTuple):
    """One problem in one file. audit.json stores these fields."""

    kind: ProblemKind
    file: str  # relative to the dataset root
    line: int | None = None
    detail: str = ""

    @classmethod
    def from_error(cls, file: str, error: BrokenFileError | OSError) -> Self:
        """Return the `broken` problem for an `error` that reading `file` raised."""
        if isinstance(error, BrokenFileError):
            return cls(ProblemKind.broken, file, error.line, str(error))
        return cls(ProblemKind.broken, file, detail=error.strerror or str(error))

    def __str__(self) -> str:
        location = f"{self.file}, line {self.line}" if self.line else self.file
        return f"{location}: {self.detail}" if self.detail else location


def summarize_problems(problems: Iterable[Problem]) -> list[str]:
    """Return one line per kind of problem, with its count and first occurrence."""
    problems_by_kind: defaultdict[ProblemKind, list[Problem]] = defaultdict(list)
    for problem in problems:
        problems_by_kind[problem.kind].append(problem)
    return [
        f"{kind.value[0].upper()}{kind.value[1:]}: {len(occurrences):,} (first: {occurrences[0]})"
        for kind, occurrences in problems_by_kind.items()
    ]


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise `BrokenFileError` if the file at `path` is larger than `max_bytes`."""
    size = path.stat().st_size
    if size > max_bytes:
        raise BrokenFileError(
            f"has {size / 2**20:,.0f} MiB, over the limit of {max_bytes // 2**20:,} MiB; split it"
        )
