"""Match images to their label files and predefined splits by file name, in any directory layout."""

import posixpath
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from rsablate.data.cache import compute_cached_per_file
from rsablate.data.images import IMAGE_SUFFIXES
from rsablate.data.problems import BrokenFileError, Problem, ProblemKind
from rsablate.data.readers.listing import ImageEntry, Listing, ParsedLabels, read_numbered_lines
from rsablate.data.readers.split_names import (
    SCORED_SPLITS,
    SPLIT_PRECEDENCE,
    compare_splits,
    infer_split,
    list_qualifiers,
    match_split,
)
from rsablate.data.readers.tree import (
    IMAGE_DIRECTORIES,
    FileTree,
    get_basename,
    get_directory,
    get_stem,
    normalize_path,
)

SplitsByImage = dict[str, list[str | None]]


def read_paired_listing(
    tree: FileTree,
    label_files: Sequence[str],
    parse_label_file: Callable[[Path], ParsedLabels],
    class_names: Sequence[str] | None = None,
) -> Listing:
    """Read a format that has one label file per image, with the image's stem.

    An image without a label file is excluded, because background has an empty label file in these formats.

    Args:
        tree: The dataset's files.
        label_files: The label files among them.
        parse_label_file: The format's parser.
        class_names: The format's class names in id order, if it defines them.
    """
    listing = Listing(class_names=class_names)
    label_by_image = pair_images_with_labels(tree, tree.list_images(), label_files, listing.problems)
    parsed = compute_cached_per_file(
        tree.root, list(label_by_image.values()), parse_label_file, listing.problems
    )
    splits = read_predefined_splits(tree, label_by_image, listing.problems)
    listing.entries = [
        ImageEntry(image, split, label_file, *parsed[label_file])
        for image, label_file in label_by_image.items()
        if label_file in parsed
        for split in splits[image]
    ]
    return listing


def pair_images_with_labels(
    tree: FileTree, images: Sequence[str], label_files: Sequence[str], problems: list[Problem]
) -> dict[str, str]:
    """Return the label file of each image. Unmatched and ambiguous files are added to `problems`."""
    images_by_stem = group_files(images, get_stem)
    labels_by_image: dict[str, list[str]] = {}
    for label_file in label_files:
        directory = get_directory(label_file)
        candidates = [
            image
            for image in images_by_stem.get(normalize_path(get_stem(label_file)), [])
            if not _have_different_splits(directory, get_directory(image))
        ]
        closest = collapse_copies(tree, find_closest_images(directory, candidates))
        if len(closest) > 1:
            detail = f"matches both {closest[0]} and {closest[1]}; keep one of them in data.root"
            problems.append(Problem(ProblemKind.broken, label_file, detail=detail))
        elif closest:
            labels_by_image.setdefault(closest[0], []).append(label_file)
        else:
            problems.append(Problem(ProblemKind.no_image, label_file))
    problems += [Problem(ProblemKind.unlabelled, image) for image in images if image not in labels_by_image]

    for image, matches in labels_by_image.items():
        if len(matches) > 1:
            scores = [_score_path_similarity(get_directory(file), get_directory(image)) for file in matches]
            best = _select_best(matches, scores)
            problems += [Problem(ProblemKind.no_image, file) for file in matches if file not in best]
            matches[:] = collapse_copies(tree, best)
        if len(matches) > 1:
            detail = f"has the labels {matches[0]} and {matches[1]}; select one with data.label_folder=NAME"
            problems.append(Problem(ProblemKind.broken, image, detail=detail))
    return {image: matches[0] for image, matches in labels_by_image.items()}


def read_predefined_splits(
    tree: FileTree, label_by_image: Mapping[str, str], problems: list[Problem]
) -> SplitsByImage:
    """Read the dataset's predefined split from list files, as in Pascal VOC, or else from directory names.

    If those give no training split or no scored split, the other sources complete them: lists with longer
    names, such as ships_test.txt, and the directories of an image's label file and of its copies.

    Returns:
        The splits of each image of `label_by_image`: usually one, and `[None]` for an image in no split.
    """
    images_by_stem = group_files(tree.list_images(), get_stem)
    list_files = find_list_files(tree, images_by_stem)

    def read_lists(files: list[str], problems: list[Problem]) -> SplitsByImage:
        splits: SplitsByImage = {}
        for file in files:
            for image in read_image_list(tree, file, images_by_stem, label_by_image, problems):
                splits.setdefault(image, []).append(infer_split(get_basename(file)))
        return splits

    listed = read_lists([file for file in list_files if is_split_list(file)], problems)
    splits = {
        image: listed.get(image, [None]) if listed else [infer_split(get_directory(image))]
        for image in label_by_image
    }
    names = {name for image_splits in splits.values() for name in image_splits}
    if names & {"train", "trainval"} and names & set(SCORED_SPLITS):
        return splits

    # Such a name does not prove that the file is a list, so its unmatched lines are no problems.
    listed = read_lists([file for file in list_files if not is_split_list(file)], []) | listed
    for image, label_file in label_by_image.items():
        if image in listed:
            splits[image] = listed[image]
        elif splits[image] == [None]:
            copies = [
                other
                for other in images_by_stem[normalize_path(get_stem(image))]
                if infer_split(get_directory(other)) and tree.have_same_content(image, other)
            ]
            candidates = [infer_split(get_directory(file)) for file in (label_file, *copies)]
            splits[image] = [min(candidates, key=SPLIT_PRECEDENCE.__getitem__)]
    return splits


def find_list_files(tree: FileTree, image_stems: Container[str]) -> list[str]:
    """Return the text files whose name contains a split, given the normalized stems of the images."""
    # ImageSets also contains lists for other tasks, and test.txt may be the label file of test.jpg.
    return [
        file
        for file in tree.list_files(".txt")
        if normalize_path(get_stem(file)) not in image_stems
        and infer_split(get_basename(file))
        and not re.search("segmentation|layout|action", get_basename(get_directory(file)).lower())
    ]


def read_image_list(
    tree: FileTree,
    file: str,
    images_by_stem: Mapping[str, list[str]],
    preferred_images: Container[str],
    problems: list[Problem],
) -> list[str]:
    """Return the images that the lines of `file` name by path or stem.

    Args:
        tree: The dataset's files.
        file: The list file.
        images_by_stem: The candidates, by normalized stem.
        preferred_images: These take precedence over images of the same stem, such as unlabelled copies.
        problems: Receives the lines that match no image, or the error if `file` cannot be read.
    """
    try:
        lines = read_numbered_lines(tree.root / file)
    except (BrokenFileError, OSError) as error:
        problems.append(Problem.from_error(file, error))
        return []
    images, split = [], infer_split(get_basename(file))
    for line_number, line in lines:
        directory, _, name = normalize_path(line.strip('"')).replace("\\", "/").rpartition("/")
        stem = get_stem(name) if name.endswith((*IMAGE_SUFFIXES, ".xml", ".txt")) else name
        candidates = images_by_stem.get(stem, [])
        if not candidates:
            problems.append(Problem(ProblemKind.no_image, file, line_number, line[:80]))
        elif len(candidates) > 1:
            # A line with a directory denotes the image in it, even if that image is unlabelled.
            narrowed = [
                image for image in candidates if directory and _is_same_directory(directory, image)
            ] or [
                image
                for image in candidates
                if image in preferred_images and compare_splits(split, infer_split(get_directory(image))) >= 0
            ]
            candidates = find_closest_images(directory or file, narrowed or candidates)
        images += candidates
    return images


def is_split_list(file: str) -> bool:
    """Return whether `file` is named like a list of a split's images, such as train.txt."""
    return file.lower().endswith(".txt") and match_split(get_stem(file)) not in (None, "holdout")


def group_files(files: Iterable[str], get_key: Callable[[str], str]) -> dict[str, list[str]]:
    """Group `files` by `normalize_path(get_key(file))`."""
    groups: dict[str, list[str]] = {}
    for file in files:
        groups.setdefault(normalize_path(get_key(file)), []).append(file)
    return groups


def find_closest_images(label_path: str, images: Sequence[str]) -> list[str]:
    """Return those of the same-named `images` whose directory best matches `label_path`."""
    if len(images) < 2:
        return list(images)
    return _select_best(
        images, [_score_path_similarity(label_path, get_directory(image)) for image in images]
    )


def collapse_copies(tree: FileTree, files: list[str]) -> list[str]:
    """Return one of `files` if all have the same bytes, preferring one in a split; otherwise all of them."""
    if len(files) < 2 or not all(tree.have_same_content(files[0], file) for file in files[1:]):
        return files
    return [min(files, key=lambda file: SPLIT_PRECEDENCE[infer_split(get_directory(file))])]


def _select_best(files: Sequence[str], scores: Sequence[tuple[int, ...]]) -> list[str]:
    best_score = max(scores)
    return [file for file, score in zip(files, scores, strict=True) if score == best_score]


def _is_same_directory(listed_directory: str, image: str) -> bool:
    """Return whether the normalized `listed_directory` ends with the entire directory of `image`."""
    return f"/{listed_directory}".endswith(f"/{normalize_path(get_directory(image))}")


@lru_cache(maxsize=4096)
def _score_path_similarity(label_path: str, image_directory: str) -> tuple[int, int, bool, int]:
    """Return a sort key: split agreement, common components, a conventional name and common qualifiers."""
    components = set(image_directory.lower().split("/"))
    qualifiers = set(list_qualifiers(image_directory))
    return (
        compare_splits(infer_split(label_path), infer_split(image_directory)),
        len(components & set(label_path.lower().split("/"))),
        bool(components & IMAGE_DIRECTORIES),
        len(qualifiers) if qualifiers <= set(list_qualifiers(label_path)) else -1,
    )


@lru_cache(maxsize=4096)
def _have_different_splits(label_directory: str, image_directory: str) -> bool:
    """Each split often numbers its files from 1, so train/1.xml must not label test/1.jpg."""
    prefix_length = len(posixpath.commonpath([label_directory, image_directory]))
    splits = infer_split(label_directory[prefix_length:]), infer_split(image_directory[prefix_length:])
    return compare_splits(*splits) < 0 and "trainval" not in splits
