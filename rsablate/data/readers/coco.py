"""COCO JSON: one file for the entire dataset, or one per split."""

import json
import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.classes import IGNORED_REGION_CLASS
from rsablate.data.problems import MAX_JSON_BYTES, BrokenFileError, Problem, ProblemKind, check_file_size
from rsablate.data.readers.listing import (
    Box,
    ImageEntry,
    Listing,
    have_same_boxes,
    parse_declared_size,
    parse_flag,
    parse_numbers,
    rotate_box,
)
from rsablate.data.readers.pairing import (
    collapse_copies,
    find_closest_images,
    group_files,
    read_predefined_splits,
)
from rsablate.data.readers.split_names import (
    SCENE_SUBSETS,
    SCORED_SPLITS,
    SPLITS,
    derive_subset_name,
    infer_split,
    list_qualifiers,
)
from rsablate.data.readers.tree import FileTree, get_basename, get_stem, normalize_path
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError

LAYOUT_HINT = (
    "Expected images and COCO .json files, such as annotations/instances_train.json or "
    "train/_annotations.coco.json. For a file outside data.root, set data.annotations=FILE."
)


def read_listing(tree: FileTree, settings: DataSettings) -> Listing:
    """Read `settings.annotations`, or else every COCO file in `tree`, preferring instances*.json."""
    listing = Listing()
    problems = listing.problems
    files = _list_label_files(tree, settings.annotations)
    parsed = compute_cached_per_file(tree.root, files, parse_label_file, problems)
    documents = {file: document for file, document in parsed.items() if document}
    is_single_file = settings.annotations is not None and len(files) == 1
    split_by_file = dict.fromkeys(documents) if is_single_file else _infer_file_splits(documents)
    if "train" in split_by_file.values():
        listing.trainval_split = "val"

    images = tree.list_images()
    images_by_name = group_files(images, get_basename)
    for file, split in split_by_file.items():
        for file_name, size, boxes in documents[file]["images"]:
            closest = collapse_copies(tree, find_named_images(file, file_name, images_by_name))
            if len(closest) > 1:
                detail = (
                    f"'{file_name}' matches both {closest[0]} and {closest[1]}; "
                    "set data.root to a directory that contains only one"
                )
                problems.append(Problem(ProblemKind.broken, file, detail=detail))
            elif not closest:
                problems.append(Problem(ProblemKind.no_image, file, detail=file_name))
            else:
                listing.entries.append(ImageEntry(closest[0], split, file, boxes, size))
    _reject_conflicting_labels(listing.entries)

    # List files and directory names apply to the images of a file whose name gives no split.
    if unsplit := {entry.image: entry.image for entry in listing.entries if entry.split is None}:
        splits = read_predefined_splits(tree, unsplit, problems)
        listing.entries = [
            entry._replace(split=split)
            for entry in listing.entries
            for split in ([entry.split] if entry.split else splits[entry.image])
        ]
    labelled_images = {entry.image for entry in listing.entries}
    for file, name in _find_subset_files(documents).items():
        for file_name, *_ in documents[file]["images"]:
            candidates = images_by_name.get(normalize_path(get_basename(file_name)), [])
            labelled = group_files(labelled_images.intersection(candidates), get_basename)
            listing.subsets.setdefault(name, []).extend(find_named_images(file, file_name, labelled))

    labelled_by_name = group_files(labelled_images, get_basename)
    for image in images:
        if image not in labelled_images:
            others = labelled_by_name.get(normalize_path(get_basename(image)), [])
            is_copy = any(tree.have_same_content(image, other) for other in others)
            problems.append(Problem(ProblemKind.copied if is_copy else ProblemKind.unlabelled, image))
    listing.class_names = list(
        dict.fromkeys(name for file in split_by_file for name in documents[file]["classes"])
    )
    return listing


def find_named_images(file: str, file_name: str, images_by_name: Mapping[str, list[str]]) -> list[str]:
    """Return the images, grouped by normalized basename, that best match a `file_name` in `file`."""
    name_matches = images_by_name.get(normalize_path(get_basename(file_name)), [])
    path_matches = [image for image in name_matches if f"/{image}".endswith(f"/{file_name}")]
    return find_closest_images(file, path_matches or name_matches)


def parse_label_file(path: Path) -> dict[str, Any] | None:
    """Parse one COCO file.

    Returns:
        `classes`, the names in id order, and `images`, a list of (file name, declared size, boxes).
        None for a JSON file without images or annotations.
    """
    document = _read_json_document(path)
    if not isinstance(document, dict) or "images" not in document or not document.get("annotations"):
        return None

    categories = _index_by_id(document, "categories", "name")
    images = _index_by_id(document, "images", "file_name")
    name_by_id = {category_id: str(category["name"]).strip() for category_id, category in categories.items()}
    boxes_by_image: dict[str, list[Box]] = {image_id: [] for image_id in images}
    for index, annotation in enumerate(
        _get_records(document, "annotations", "image_id", "category_id", "bbox")
    ):
        try:
            image_id = _normalize_id(annotation["image_id"])
            category_id = _normalize_id(annotation["category_id"])
            if image_id not in images:
                raise BrokenFileError(f"unknown image_id {image_id}")
            if category_id not in categories:
                raise BrokenFileError(f"unknown category_id {category_id}")
            boxes_by_image[image_id].append(_parse_box(annotation, name_by_id[category_id]))
        except BrokenFileError as error:
            raise BrokenFileError(f"annotations[{index}] (id {annotation.get('id')}): {error}") from error

    if "ignored_regions" in document:
        for index, region in enumerate(_get_records(document, "ignored_regions", "image_id", "bbox")):
            if (image_id := _normalize_id(region["image_id"])) not in images:
                raise BrokenFileError(f"ignored_regions[{index}]: unknown image_id {image_id}")
            boxes_by_image[image_id].append(_parse_box(region, IGNORED_REGION_CLASS))

    # Roboflow adds a category without boxes, as the supercategory of the others.
    used_names = {box[1] for boxes in boxes_by_image.values() for box in boxes}
    supercategories = {
        str(category.get("supercategory"))
        for category in categories.values()
        if category.get("supercategory") != category["name"]
    }
    names = [name_by_id[key] for key in sorted(categories, key=lambda key: (len(key), key))]
    return {
        "classes": [name for name in names if name in used_names or name not in supercategories],
        "images": [
            (
                str(image["file_name"]).strip().replace("\\", "/"),
                parse_declared_size(image.get("width"), image.get("height")),
                boxes_by_image[image_id],
            )
            for image_id, image in images.items()
        ],
    }


def _list_label_files(tree: FileTree, annotations: Path | None) -> list[str]:
    files = tree.list_files(".json")
    if annotations is None:
        return _prefer_instance_files(files)
    matches = [file for file in files if fnmatchcase(f"/{file}", f"*/{annotations.as_posix()}")]
    if "*" in annotations.name and matches:
        return matches
    return [tree.resolve_file(annotations, "data.annotations")]


def _prefer_instance_files(files: list[str]) -> list[str]:
    """Return instances*.json if there are any, with files such as test.json that add a split or a subset.

    COCO's own release also has captions and keypoints in JSON files.
    """
    instance_files = {file for file in files if get_basename(file).lower().startswith("instances")}
    instance_splits = {None, *map(infer_split, instance_files)}

    def adds_split_or_subset(file: str) -> bool:
        qualifiers = set(list_qualifiers(get_stem(file))) - {"coco"}
        return qualifiers <= SCENE_SUBSETS if qualifiers else infer_split(file) not in instance_splits

    if not instance_files:
        return files
    return [file for file in files if file in instance_files or adds_split_or_subset(file)]


def _infer_file_splits(files: Iterable[str]) -> dict[str, str | None]:
    """Return each file's split, omitting those such as all.json and trainval.json that others supersede."""
    splits = {file: infer_split(file) for file in files}
    names = set(splits.values())
    superseded: set[str | None] = {"trainval"} if {"train", "val"} <= names else set()
    if names & {"train", "trainval"} and names & set(SCORED_SPLITS):
        superseded |= {None, "holdout"}
    return {file: split for file, split in splits.items() if split not in superseded}


def _find_subset_files(documents: Mapping[str, dict[str, Any]]) -> dict[str, str]:
    """Return the subset name of each file such as inshore.json, or test_night.json beside test.json."""
    image_names = {
        file: {get_basename(file_name) for file_name, *_ in document["images"]}
        for file, document in documents.items()
        if infer_split(file) in SCORED_SPLITS
    }
    names = {
        file: derive_subset_name(file, other)
        for file in image_names
        for other in image_names
        if infer_split(file) == infer_split(other) and image_names[file] < image_names[other]
    }
    names |= {
        file: name for file in documents if (name := derive_subset_name(get_stem(file), "")) in SCENE_SUBSETS
    }
    return {file: name for file, name in names.items() if name}


def _reject_conflicting_labels(entries: Iterable[ImageEntry]) -> None:
    """Raise `UserError` if an image has two labellings. A split's own file supersedes the other files."""
    first_by_image: dict[tuple[str, bool], ImageEntry] = {}
    for entry in entries:
        first = first_by_image.setdefault((entry.image, entry.split in SPLITS), entry)
        if first is not entry and not have_same_boxes(first, entry):
            raise UserError(
                f"{entry.image} is labelled differently in {first.label_file} and {entry.label_file}. "
                "Remove one entry, or select files with data.annotations=FILE or a pattern such as v2_*.json."
            )


def _read_json_document(path: Path) -> Any:
    check_file_size(path, MAX_JSON_BYTES)
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise BrokenFileError(
            f"is not valid JSON ({error.msg}, column {error.colno})", error.lineno
        ) from error
    except (ValueError, RecursionError) as error:
        raise BrokenFileError(f"cannot be read as JSON in UTF-8 ({error})") from error


def _get_records(document: dict[str, Any], section: str, *required_keys: str) -> list[dict[str, Any]]:
    records = document.get(section)
    if not isinstance(records, list):
        raise BrokenFileError(f"has no list of '{section}'")
    for index, record in enumerate(records):
        for key in required_keys:
            if not isinstance(record, dict) or record.get(key) in (None, ""):
                raise BrokenFileError(f"{section}[{index}] has no '{key}'")
    return records


def _index_by_id(document: dict[str, Any], section: str, name_key: str) -> dict[str, dict[str, Any]]:
    records: dict[str, dict[str, Any]] = {}
    for record in _get_records(document, section, "id", name_key):
        if records.setdefault(_normalize_id(record["id"]), record)[name_key] != record[name_key]:
            raise BrokenFileError(f"two of the {section} have the id {record['id']}")
    return records


def _normalize_id(value: Any) -> str:
    """Exporters write the same id as 7, 7.0 or "7"."""
    return str(value).removesuffix(".0")


def _parse_box(annotation: dict[str, Any], class_name: str) -> Box:
    bbox = annotation["bbox"]
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise BrokenFileError(f"'bbox' must be [x, y, width, height], got {bbox!r:.80}")
    x, y, width, height = parse_numbers(map(str, bbox), None)
    corners = [x, y, x + width, y + height]
    attributes = annotation.get("attributes")  # CVAT
    fields = attributes | annotation if isinstance(attributes, dict) else annotation
    # The bbox of a mask, whose segmentation is a mapping, encloses the already rotated shape.
    if fields.get("rotation") and not isinstance(annotation.get("segmentation"), dict):
        corners = rotate_box(corners, math.radians(*parse_numbers([str(fields["rotation"])], None)))
    difficult, ignore, crowd = (
        bool(value := fields.get(key)) and parse_flag(value, None)
        for key in ("difficult", "ignore", "iscrowd")
    )
    return [0, class_name, *corners, difficult, ignore or crowd]
