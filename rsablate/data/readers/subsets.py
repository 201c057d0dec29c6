"""Named groups of images that are also scored separately: a release's own, and those of `data.subsets`."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.problems import Problem, ProblemKind
from rsablate.data.readers import coco
from rsablate.data.readers.listing import Listing
from rsablate.data.readers.pairing import find_list_files, group_files, read_image_list
from rsablate.data.readers.split_names import (
    SCENE_SUBSETS,
    SCORED_SPLITS,
    infer_split,
    list_qualifiers,
    match_split,
)
from rsablate.data.readers.tree import FileTree, get_basename, get_directory, get_stem, normalize_path
from rsablate.errors import UserError


def resolve_subsets(
    tree: FileTree, listing: Listing, index_by_image: Mapping[str, int], selectors: Mapping[str, str]
) -> dict[str, np.ndarray]:
    """Return the ascending image indices of each non-empty subset, by name.

    Args:
        tree: The dataset's files.
        listing: Has the subsets that the reader found, and receives the problems.
        index_by_image: The index of each image, and of each dropped copy of it.
        selectors: The value of `data.subsets`. It replaces a subset of the release that has the same name.
    """
    images = list(index_by_image)
    subsets = {name: list(members) for name, members in listing.subsets.items()}
    for image in images:
        names = set(list_qualifiers(get_directory(image))) & SCENE_SUBSETS
        if len(names) == 1:
            subsets.setdefault(names.pop(), []).append(image)
    images_by_stem = group_files(images, get_stem)
    for file in find_list_files(tree, group_files(tree.list_images(), get_stem)):
        if name := infer_list_subset(file):
            problems: list[Problem] = []
            if members := read_image_list(tree, file, images_by_stem, (), problems):  # else it is no list
                subsets.setdefault(name, []).extend(members)
                listing.problems += problems
    for subset, selector in selectors.items():
        subsets[subset] = _select_images(tree, selector, images, listing.problems)
        if not subsets[subset]:
            raise UserError(
                f"data.subsets.{subset}={selector} matches no labelled image in {tree.root}. Give a list "
                f"file, a COCO file, a directory or a wildcard pattern for paths such as {images[0]}."
            )
    indices = {
        name: sorted({index_by_image[image] for image in subsets[name] if image in index_by_image})
        for name in sorted(subsets)
    }
    return {name: np.array(members, np.int64) for name, members in indices.items() if members}


def infer_list_subset(file: str) -> str | None:
    """Return the subset that a list file denotes: "night" for test_night.txt, None for test_2017.txt."""
    prefix, *name = re.split("[-_ ]", get_stem(file), maxsplit=1)
    if name and match_split(prefix) in SCORED_SPLITS and list_qualifiers(name[0]):
        return name[0] if infer_split(get_basename(file)) else None
    return None


def _select_images(
    tree: FileTree, selector: str, images: Sequence[str], problems: list[Problem]
) -> list[str]:
    """Return those of `images` that one value of `data.subsets` selects."""
    selector = selector.replace("\\", "/")
    if selector.lower().endswith((".txt", ".json")):
        file = tree.resolve_file(selector, "data.subsets")
        if file.lower().endswith(".txt"):
            return read_image_list(tree, file, group_files(images, get_stem), (), problems)
        document = compute_cached_per_file(tree.root, [file], coco.parse_label_file, problems).get(file)
        images_by_name, selected = group_files(images, get_basename), []
        for file_name, *_ in document["images"] if document else []:
            matches = coco.find_named_images(file, file_name, images_by_name)
            selected += matches
            if not matches:
                problems.append(Problem(ProblemKind.no_image, file, detail=file_name))
        return selected
    if (tree.root / selector).is_dir():
        directory = tree.get_relative_path(tree.root / selector)
        return [image for image in images if image.startswith(f"{directory}/")]
    pattern = normalize_path(selector)
    return [
        image
        for image in images
        if fnmatchcase(normalize_path(image if "/" in pattern else get_basename(image)), pattern)
    ]
