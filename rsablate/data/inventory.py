"""Read a dataset directory into validated tables of images and boxes, before a split is assigned."""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.classes import assign_class_ids, is_ignored_region, resolve_kept_classes
from rsablate.data.images import ImageHeader, compute_pixel_key, describe_conversion, read_header
from rsablate.data.problems import Problem, ProblemKind
from rsablate.data.readers.listing import BOX_COLUMNS, BOX_FIELDS, ImageEntry, Listing
from rsablate.data.readers.merging import merge_copies, merge_repeated_paths
from rsablate.data.readers.nwpu import download_nwpu
from rsablate.data.readers.split_names import SCORED_SPLITS, locate_split
from rsablate.data.readers.subsets import resolve_subsets
from rsablate.data.readers.tree import FileTree, get_directory
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.files import compute_file_digest

log = logging.getLogger(__name__)

# A directory with such a name has no box because its images contain no object.
BACKGROUND_PATTERN = "negative|background|empty"
# Normalized coordinates are rounded when saved, so a box may cross the border by this many pixels unreported.
CLIP_TOLERANCE = 0.05
MAX_LISTED_ERRORS = 5


def create_empty_regions() -> pd.DataFrame:
    """Return a table of ignored regions without rows."""
    return pd.DataFrame({"image_index": np.empty(0, np.int64)} | dict.fromkeys(BOX_COLUMNS, np.empty(0)))


@dataclass(frozen=True, eq=False)
class Inventory:
    """The readable images and boxes of a dataset."""

    root: Path
    class_names: list[str]
    images: pd.DataFrame  # as in `Dataset`, but `split` is the predefined split and may be missing
    boxes: pd.DataFrame  # as in `Dataset`
    problems: list[Problem]
    ignored_regions: pd.DataFrame = field(default_factory=create_empty_regions)  # as in `Dataset`
    subsets: dict[str, np.ndarray] = field(default_factory=dict)  # as in `Dataset`

    def filter_images(self, mask: pd.Series, problems: list[Problem]) -> Self:
        """Return the images where `mask` is true, with their boxes. `problems` explain the exclusions."""
        is_kept = mask.to_numpy()
        new_index = is_kept.cumsum() - 1

        def filter_rows(table: pd.DataFrame) -> pd.DataFrame:
            image_index = table["image_index"].to_numpy()
            return table.assign(image_index=new_index[image_index])[is_kept[image_index]].reset_index(
                drop=True
            )

        subsets = {name: indices[is_kept[indices]] for name, indices in self.subsets.items()}
        return replace(
            self,
            images=self.images[is_kept].reset_index(drop=True),
            boxes=filter_rows(self.boxes),
            ignored_regions=filter_rows(self.ignored_regions),
            subsets={name: new_index[indices] for name, indices in subsets.items()},
            problems=self.problems + problems,
        )

    def filter_classes(self, requested_names: Sequence[str]) -> Self:
        """Return all images, with the boxes of `requested_names` only, renumbered in that order."""
        names = resolve_kept_classes(requested_names, self.class_names)
        new_ids = pd.Index(names).get_indexer(pd.Index(self.class_names))[self.boxes["class_id"].to_numpy()]
        boxes = self.boxes.assign(class_id=new_ids.astype(np.int64))[new_ids >= 0].reset_index(drop=True)
        return replace(self, class_names=names, boxes=boxes)


def read_valid_inventory(settings: DataSettings) -> Inventory:
    """Read a dataset as `read_inventory` does, but raise `UserError` if any file is broken."""
    inventory = read_inventory(settings)
    errors = [problem for problem in inventory.problems if problem.kind is ProblemKind.broken]
    if errors:
        lines = [f"The data in {inventory.root} cannot be read:", *map(str, errors[:MAX_LISTED_ERRORS])]
        if len(errors) > MAX_LISTED_ERRORS:
            lines.append(
                f"and {len(errors) - MAX_LISTED_ERRORS:,} more, which python -m rsablate.audit lists."
            )
        raise UserError("\n  ".join(lines))
    return inventory


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Labels are many small acyclic lists, and scanning them for cycles takes a third of the load time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collector()
def read_inventory(settings: DataSettings) -> Inventory:
    """Read the labels and image headers of a dataset. Broken files are excluded and listed in `problems`."""
    reader = import_module(f"rsablate.data.readers.{'yolo' if settings.kind == 'demo' else settings.kind}")
    root = _resolve_root(settings, reader.LAYOUT_HINT)
    tree = FileTree(root)
    listing: Listing = reader.read_listing(tree, settings)
    problems = listing.problems
    entries = merge_repeated_paths(listing)

    metadata = compute_cached_per_file(root, [entry.image for entry in entries], _read_metadata, problems)
    digests = {image: digest for image, (_, digest) in metadata.items()}
    entries, originals = merge_copies(
        [entry for entry in entries if entry.image in digests], digests, listing
    )
    headers = {entry.image: ImageHeader(*metadata[entry.image][0]) for entry in entries}
    entries = [_orient_boxes(entry, headers[entry.image], problems) for entry in entries]
    images = _build_image_table(root, entries, headers, digests, settings)
    for image, header in headers.items():
        if header.raster:
            detail = describe_conversion(header.raster, settings.bands, settings.value_range)
            problems.append(Problem(ProblemKind.converted, image, detail=detail))
    _warn_about_ineffective_keys(list(headers.values()), settings)

    label_files = [entry.label_file for entry in entries]
    declared_names = [
        name for name in settings.class_names or listing.class_names or () if not is_ignored_region(name)
    ]
    table = _build_box_table(entries)
    is_region = table["class_name"].isin(list(filter(is_ignored_region, table["class_name"].unique())))
    class_names, boxes = assign_class_ids(table[~is_region], label_files, declared_names, problems)
    boxes = _sanitize_boxes(boxes, images, label_files, listing.is_normalized, problems)
    if boxes.empty:
        cause = min(problems, key=lambda problem: problem.kind is not ProblemKind.broken, default=None)
        detail = f" One of the {cause.kind.value}: {cause}." if cause else ""
        raise UserError(
            f"data={settings.kind} found no labelled image in data.root={root}.{detail}\n{reader.LAYOUT_HINT}"
        )
    regions = _sanitize_boxes(
        table[is_region].assign(class_id=0), images, label_files, listing.is_normalized, problems
    )
    index_by_image = {entry.image: index for index, entry in enumerate(entries)}
    index_by_image |= {image: index_by_image[original] for image, original in originals.items()}
    subsets = resolve_subsets(tree, listing, index_by_image, settings.subsets or {})
    return _exclude_unlabelled_splits(
        Inventory(root, class_names, images, boxes, problems, regions[["image_index", *BOX_COLUMNS]], subsets)
    )


def _resolve_root(settings: DataSettings, hint: str) -> Path:
    if settings.kind == "demo":
        from rsablate.data.demo import get_demo_root

        return get_demo_root().resolve()
    if settings.root is None and settings.download:
        return download_nwpu().resolve()
    if settings.root is None:
        raise UserError(f"data={settings.kind} needs its directory: add data.root=DIR.\n{hint}")
    root = settings.root.expanduser().resolve()
    if root.is_file():
        raise UserError(f"data.root={root} is a file. Set it to the extracted dataset directory.\n{hint}")
    if not root.is_dir():
        raise UserError(f"data.root={root} does not exist.\n{hint}")
    return root


def _read_metadata(path: Path) -> tuple[ImageHeader, str]:
    return read_header(path), compute_file_digest(path)


def _build_image_table(
    root: Path,
    entries: Sequence[ImageEntry],
    headers: Mapping[str, ImageHeader],
    digests: Mapping[str, str],
    settings: DataSettings,
) -> pd.DataFrame:
    rows = []
    for image, split, *_ in entries:
        header, digest = headers[image], digests[image]
        pixel_key = compute_pixel_key(root, image, digest, header, settings.value_range)
        rows.append((image, header.width, header.height, digest, pixel_key, split))
    columns = ["image", "width", "height", "digest", "pixel_key", "split"]
    return pd.DataFrame(rows, columns=columns).astype({"width": "int64", "height": "int64"})


def _warn_about_ineffective_keys(headers: Sequence[ImageHeader], settings: DataSettings) -> None:
    if settings.value_range and not any(header.is_deep for header in headers):
        log.warning("data.value_range has no effect, because no image is deeper than 8 bits.")
    if settings.bands == (1, 2, 3) and not any(header.raster for header in headers):
        log.warning("data.bands=[1,2,3] has no effect, because those are the bands of every image.")
    is_default_overlap = settings.tile_overlap == DataSettings.model_fields["tile_overlap"].default
    long_side = max((max(header.width, header.height) for header in headers), default=0)
    if settings.tile_size and long_side <= settings.tile_size and not is_default_overlap:
        log.warning("data.tile_overlap has no effect, because no image is larger than data.tile_size.")


def _exclude_unlabelled_splits(inventory: Inventory) -> Inventory:
    """Exclude each directory of a val or test split that has no box.

    Releases with private labels have empty label files, although their images contain objects.
    """
    images = inventory.images
    located = [locate_split(get_directory(image)) for image in images["image"]]
    named_splits, directories = (pd.Series(column, dtype=object) for column in zip(*located, strict=True))
    splits = images["split"].fillna(named_splits).fillna("")
    has_boxes = pd.Series(images.index.isin(inventory.boxes["image_index"]))
    is_unlabelled = (
        splits.isin([*SCORED_SPLITS, "holdout"])
        & ~has_boxes.groupby([splits, directories]).transform("any")
        & ~directories.str.contains(BACKGROUND_PATTERN, case=False)
    )
    if not is_unlabelled.any():
        return inventory
    excluded = dict.fromkeys(images["image"][is_unlabelled])
    problems = [
        problem
        for problem in inventory.problems
        if problem.file not in excluded or problem.kind is not ProblemKind.background
    ]
    problems += [Problem(ProblemKind.unlabelled, image, detail="its split has no box") for image in excluded]
    return replace(inventory, problems=[]).filter_images(~is_unlabelled, problems)


def _orient_boxes(entry: ImageEntry, header: ImageHeader, problems: list[Problem]) -> ImageEntry:
    """Apply the EXIF rotation to the boxes if the label file declares the unrotated image size."""
    width, height, orientation = header[:3]
    if entry.declared_size is None or tuple(entry.declared_size) == (width, height):
        return entry
    fits_unrotated = all(x2 <= height + 1 and y2 <= width + 1 for _, _, _, _, x2, y2, _, _ in entry.boxes)
    if orientation < 5 or tuple(entry.declared_size) != (height, width) or not fits_unrotated:
        declared = " × ".join(f"{side:g}" for side in entry.declared_size)
        detail = f"declares {declared} for {entry.image}, which is {width} × {height}"
        problems.append(Problem(ProblemKind.wrong_size, entry.label_file, detail=detail))
        return entry
    boxes = []
    for line, name, y1, x1, y2, x2, *flags in entry.boxes:  # unpacking transposes x and y
        left, right = (width - x2, width - x1) if orientation in (6, 7) else (x1, x2)
        top, bottom = (height - y2, height - y1) if orientation in (7, 8) else (y1, y2)
        boxes.append([line, name, left, top, right, bottom, *flags])
    problems.append(Problem(ProblemKind.turned, entry.image))
    return entry._replace(boxes=boxes)


def _build_box_table(entries: Sequence[ImageEntry]) -> pd.DataFrame:
    rows = chain.from_iterable(entry.boxes for entry in entries)
    box_counts = np.array([len(entry.boxes) for entry in entries], np.int64)
    records = np.fromiter(map(tuple, rows), list(BOX_FIELDS.items()), box_counts.sum())
    columns = {name: pd.Series(records[name]) for name in BOX_FIELDS if name != "class_name"}
    # Operations on a few categories are much faster than on one string per box.
    columns["class_name"] = pd.Series(pd.Categorical.from_codes(*pd.factorize(records["class_name"])))
    return pd.DataFrame(columns | {"image_index": np.repeat(np.arange(len(entries)), box_counts)})


def _sanitize_boxes(
    boxes: pd.DataFrame,
    images: pd.DataFrame,
    label_files: Sequence[str],
    is_normalized: bool,
    problems: list[Problem],
) -> pd.DataFrame:
    """Convert boxes to pixels, clip them, and drop empty and duplicate ones, adding each to `problems`."""
    bounds = images[["width", "height", "width", "height"]].to_numpy()[boxes["image_index"].to_numpy()]
    unclipped = (boxes[BOX_COLUMNS].to_numpy() * (bounds if is_normalized else 1)).round(3)
    clipped = unclipped.clip(0, bounds) + 0.0  # adding 0.0 converts -0.0, which would change the fingerprint
    boxes = boxes.assign(**dict(zip(BOX_COLUMNS, clipped.T, strict=True)))

    is_empty = (clipped[:, 2:] <= clipped[:, :2]).any(axis=1)
    is_duplicate = boxes.duplicated(["image_index", "class_id", *BOX_COLUMNS]).to_numpy() & ~is_empty
    is_kept = ~is_empty & ~is_duplicate
    masks = {
        ProblemKind.empty_box: is_empty,
        ProblemKind.duplicate_box: is_duplicate,
        ProblemKind.clipped: (np.abs(unclipped - clipped) > CLIP_TOLERANCE).any(axis=1) & is_kept,
    }
    for kind, mask in masks.items():
        for box, coordinates in zip(boxes[mask].itertuples(), unclipped[mask], strict=True):
            detail = f"{box.class_name} at ({', '.join(f'{value:g}' for value in coordinates)})"
            problems.append(Problem(kind, label_files[box.image_index], int(box.line) or None, detail))
    columns = ["image_index", "class_id", *BOX_COLUMNS, "difficult", "crowd"]
    return boxes.loc[is_kept, columns].reset_index(drop=True)
