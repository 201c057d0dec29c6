"""The output of predict: file names, the CSV and the printed summary."""

import logging
import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

import pandas as pd

from rsablate.backups import BackupWriter
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.errors import UserError
from rsablate.output_directories import VISUALIZATION_SUFFIX, create_output_directory
from rsablate.reporting.labels import format_count
from rsablate.reporting.writers.spreadsheet import escape_formula, write_frame

log = logging.getLogger(__name__)

DECIMALS = {"score": 4, **dict.fromkeys(BOX_COLUMNS, 2)}
# Appended to the complete file name of a source, so that an output overwrites no source or other output.
OUTPUT_SUFFIX = ".boxes"


class OutputPaths:
    """The files written to the directory `out` for `source`. They are named after it.

    Raises:
        UserError: If `out` is unwritable, or if Excel has locked the CSV.
    """

    def __init__(self, out: Path, source: Path) -> None:
        self.out, self.is_directory, self.writer = out, source.is_dir(), BackupWriter(out)
        try:
            self.name = _reserve_name(create_output_directory(out), source)
            if self.is_directory:
                create_output_directory(self.image_directory)
            if self.csv_path.exists():
                self.csv_path.open("rb+").close()
        except OSError as error:
            raise UserError(
                f"Cannot write {error.filename} ({error.strerror}). "
                "Close it if it is open in another program, or set out to another directory."
            ) from error

    @property
    def csv_path(self) -> Path:
        return self.out / f"{self.name}{OUTPUT_SUFFIX}.csv"

    @property
    def image_directory(self) -> Path:
        """The directory of the files that are written per image."""
        return self.out / f"{self.name}{OUTPUT_SUFFIX}" if self.is_directory else self.out

    def get_visualization_path(self, image_name: str) -> Path:
        return self._get_image_path(image_name, VISUALIZATION_SUFFIX)

    def get_geojson_path(self, image_name: str) -> Path:
        return self._get_image_path(image_name, f"{OUTPUT_SUFFIX}.geojson")

    def _get_image_path(self, image_name: str, suffix: str) -> Path:
        return self.image_directory / f"{image_name if self.is_directory else self.name}{suffix}"


def _reserve_name(out: Path, source: Path) -> str:
    """Return the first name for `source` that no other source uses in `out`: images, siteB-images, ...

    A hidden file holds the path of the source that a name belongs to.
    """
    source = source.resolve() if source.name in ("", "..") else source.parent.resolve() / source.name
    name = source.name or "source"
    qualified_name = f"{source.parent.name}-{name}".removeprefix("-")
    # A relative path stays valid if `out` and `source` are moved together.
    is_same_drive = source.anchor == out.resolve().anchor
    source_id = os.fsencode(os.path.relpath(source, out.resolve()) if is_same_drive else source)
    candidates = chain([name, qualified_name], (f"{number}-{qualified_name}" for number in count(2)))
    return next(name for name in candidates if _claim_file(out / f".{name}{OUTPUT_SUFFIX}.source", source_id))


def _claim_file(path: Path, content: bytes) -> bool:
    """Create `path` with `content` unless it exists, and return whether it then has that content."""
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return path.read_bytes() == content
    return True


@dataclass
class PredictionResult:
    """The detections and errors of one source, accumulated image by image."""

    confidence: float
    output_paths: OutputPaths | None
    image_detections: list[pd.DataFrame] = field(default_factory=list)  # one table per image that was read
    window_sizes: list[int] = field(default_factory=list)  # one per image that was tiled
    conversions: Counter[str] = field(default_factory=Counter)  # 16-bit and multi-band images, by description
    errors: list[str] = field(default_factory=list)
    geojson_count: int = 0

    @property
    def detections(self) -> pd.DataFrame:
        return pd.concat(self.image_detections, ignore_index=True)

    def add_error(self, message: str) -> None:
        """Log and record an error that affects one image."""
        log.warning("%s", message)
        self.errors.append(message)

    def write_csv(self) -> None:
        """Write the detections so far, if there is an output path and an image was read."""
        if self.output_paths and self.image_detections:
            table = round_detections(self.detections)
            for column in ("image", "class_name"):
                table[column] = table[column].map(
                    {text: escape_formula(text) for text in table[column].unique()}
                )
            with self.output_paths.writer.write(self.output_paths.csv_path) as temporary_path:
                write_frame(temporary_path, table)

    def format_summary(self) -> str:
        """Return the text that the predict command prints."""
        class_counts = Counter(self.detections["class_name"])
        images = format_count(len(self.image_detections), "image")
        lines = [
            f"{format_count(class_counts.total(), 'detection')} in {images}, "
            f"at confidence {self.confidence:g}.",
            *(f"  {count:7,}  {name}" for name, count in class_counts.most_common()),
        ]
        if self.window_sizes:
            lines.append(
                f"{format_count(len(self.window_sizes), 'image')} tiled with window={self.window_sizes[0]}. "
                "For imagery at twice the training resolution, double window; window=whole disables tiling."
            )
        lines += [f"{format_count(count, 'image')} of {text}." for text, count in self.conversions.items()]
        if self.errors:
            lines.append(f"{format_count(len(self.errors), 'image')} had an error, listed above.")
        if paths := self.output_paths:
            if self.geojson_count:
                lines.append(f"{format_count(self.geojson_count, 'GeoJSON file')} in {paths.image_directory}")
            lines += [*paths.writer.format_notes(), f"The table is {paths.csv_path}"]
        return "\n".join(lines)


def round_detections(detections: pd.DataFrame) -> pd.DataFrame:
    """Return `detections` with the precision of the output files."""
    return detections.astype(dict.fromkeys(DECIMALS, float)).round(DECIMALS)
