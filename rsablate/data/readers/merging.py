"""Reduce a reader's entries to one per image, although releases list and copy an image several times."""

from collections import Counter
from collections.abc import Mapping

from rsablate.data.problems import MAX_BOXES_PER_IMAGE, Problem, ProblemKind
from rsablate.data.readers.listing import ImageEntry, Listing, have_same_boxes
from rsablate.data.readers.split_names import (
    SCORED_SPLITS,
    SPLIT_PRECEDENCE,
    SPLITS,
    derive_subset_name,
    infer_split,
    list_qualifiers,
)
from rsablate.data.readers.tree import get_basename, get_directory, normalize_path


def merge_repeated_paths(listing: Listing) -> list[ImageEntry]:
    """Return one entry per path, sorted by it. An image listed for training is never also scored."""
    has_scored_split = any(entry.split in SCORED_SPLITS and entry.boxes for entry in listing.entries)
    holdout_split = None if has_scored_split else "val"
    entries = [
        entry._replace(split=holdout_split) if entry.split == "holdout" else entry
        for entry in listing.entries
    ]
    unique: list[ImageEntry] = []
    for entry in sorted(entries, key=lambda entry: (entry.image, SPLIT_PRECEDENCE[entry.split])):
        if len(entry.boxes) > MAX_BOXES_PER_IMAGE:
            detail = (
                f"has {len(entry.boxes):,} boxes for one image, over the limit of {MAX_BOXES_PER_IMAGE:,}"
            )
            listing.problems.append(Problem(ProblemKind.broken, entry.label_file, detail=detail))
        elif not unique or unique[-1].image != entry.image:
            unique.append(entry)
        elif unique[-1].split != entry.split and entry.split in SPLITS:
            detail = f"{unique[-1].split} and {entry.split}"
            listing.problems.append(Problem(ProblemKind.listed_twice, entry.image, detail=detail))
    return unique


def merge_copies(
    entries: list[ImageEntry], digests: Mapping[str, str], listing: Listing
) -> tuple[list[ImageEntry], dict[str, str]]:
    """Drop the copies that a subset or superset directory holds, such as test/inshore or trainval.

    A copy has the name and the bytes of another image. Copies in two of train, val and test are both kept,
    and reported as leakage. A subset directory of val or test is added to `listing.subsets`.

    Args:
        entries: One entry per path.
        digests: The digest of each image's bytes.
        listing: Receives the problems and the subsets.

    Returns:
        The remaining entries, with "trainval" resolved, and the remaining image for each dropped one.
    """
    groups: dict[tuple[str, str], list[ImageEntry]] = {}
    for entry in entries:
        groups.setdefault((normalize_path(get_basename(entry.image)), digests[entry.image]), []).append(entry)
    image_counts = Counter(get_directory(entry.image) for entry in entries)
    # Two such directories are distinct even if they share an image, such as a blank tile.
    with_unique_images = {get_directory(group[0].image) for group in groups.values() if len(group) == 1}

    def get_rank(entry: ImageEntry) -> tuple[int, bool, bool, int, int]:
        directory = get_directory(entry.image)
        return (
            SPLIT_PRECEDENCE[entry.split],
            entry.label_file == entry.image,  # it has no label file
            directory not in with_unique_images,
            -image_counts[directory],
            len(list_qualifiers(directory)),
        )

    originals: dict[str, str] = {}
    for group in groups.values():
        if len(group) == 1:
            continue
        group.sort(key=get_rank)
        for entry in group[1:]:
            original = next(other for other in group if other.split == entry.split)
            if entry.split not in SPLITS and entry.split != group[0].split:
                original = group[0]
            elif original is entry or get_directory(entry.image) in with_unique_images:
                continue
            elif entry.label_file != entry.image and not have_same_boxes(entry, original):
                detail = (
                    f"labels a copy of {original.image} differently from {original.label_file}; remove one"
                )
                listing.problems.append(Problem(ProblemKind.broken, entry.label_file, detail=detail))
            originals[entry.image] = original.image
            _record_copy(entry.image, original, listing)
    return [
        entry._replace(split=listing.trainval_split) if entry.split == "trainval" else entry
        for entry in entries
        if entry.image not in originals
    ], originals


def _record_copy(image: str, original: ImageEntry, listing: Listing) -> None:
    listing.problems.append(Problem(ProblemKind.copied, image, detail=f"repeats {original.image}"))
    directory = get_directory(image)
    name = derive_subset_name(directory, get_directory(original.image))
    if name and original.split in SCORED_SPLITS and infer_split(directory) == original.split:
        listing.subsets.setdefault(name, []).append(original.image)
