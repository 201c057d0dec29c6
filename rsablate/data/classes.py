"""Class names: normalization, matching across spellings, and class ids."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from rsablate.data.problems import MAX_CLASSES, Problem, ProblemKind
from rsablate.errors import UserError

# Alternative names for classes of the public releases. An exact match takes precedence.
SYNONYMS = {"golfcourse": "golffield", "harbour": "harbor", "baseballdiamond": "baseballfield"}
# In every format, a box of this class is a region in which nothing is labelled.
IGNORED_REGION_CLASS = "ignored region"
IGNORED_REGION_PATTERN = re.compile(r"ignored?(regions?|areas?)?|dontcare")


def is_ignored_region(class_name: str) -> bool:
    """Return whether `class_name` is a spelling of `IGNORED_REGION_CLASS`, such as "ignored_regions"."""
    return bool(IGNORED_REGION_PATTERN.fullmatch(_fold_to_alphanumeric(class_name)))


def resolve_kept_classes(requested_names: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Return the entry of `class_names` for each name of `data.keep_classes`, or raise `UserError`."""
    kept_names = []
    for name in requested_names:
        match = find_matching_class_name(name, class_names)
        if match is None:
            raise UserError(
                f"data.keep_classes: unknown class '{name}'. The classes are: {', '.join(class_names)}."
            )
        kept_names.append(match)
    return list(dict.fromkeys(kept_names))


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC (macOS decomposes accents), with whitespace collapsed to single spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def find_matching_class_name(name: str, candidates: Sequence[str]) -> str | None:
    """Return the entry of `candidates` that equals `name`, ignoring case, punctuation and synonyms.

    An exact match takes precedence. Returns None if there is no match, or several inexact ones.
    """

    def get_key(text: str) -> str:
        key = _fold_to_alphanumeric(normalize_class_name(text)) or text
        return SYNONYMS.get(key, key)

    if name in candidates:
        return name
    matches = [candidate for candidate in candidates if get_key(candidate) == get_key(name)]
    return matches[0] if len(matches) == 1 else None


def assign_class_ids(
    boxes: pd.DataFrame,
    label_files: Sequence[str],
    declared_names: Sequence[str] | None,
    problems: list[Problem],
) -> tuple[list[str], pd.DataFrame]:
    """Resolve each box's `class_name` to a `class_id`.

    Args:
        boxes: A table with the columns `image_index`, `line` and `class_name`.
        label_files: The label file of each image.
        declared_names: The class names in id order. If None, the names in `boxes` are used, sorted.
        problems: Receives unknown classes and merged spellings.

    Returns:
        The class names, and the boxes of known classes with a `class_id` column.
    """
    normalized = {name: normalize_class_name(name) for name in boxes["class_name"].unique()}
    if any(name != normalized_name for name, normalized_name in normalized.items()):
        boxes = boxes.assign(class_name=boxes["class_name"].map(normalized))
    counts = boxes["class_name"].value_counts()
    spellings = pd.Index(
        sorted(counts.index[counts > 0], key=lambda name: (-counts[name], name)), dtype=object
    )
    # Among spellings that differ only in case, the most frequent one is canonical.
    canonical = declared_names or sorted(spellings[~spellings.map(str.casefold).duplicated()])
    names = list(dict.fromkeys(map(normalize_class_name, canonical)))
    if len(names) > MAX_CLASSES:
        raise UserError(f"The labels name {len(names):,} classes, over the limit of {MAX_CLASSES:,}.")

    get_key = _fold_to_alphanumeric if declared_names else str.casefold
    id_by_name = {name: class_id for class_id, name in enumerate(names)}
    id_by_key = {get_key(name): class_id for name, class_id in id_by_name.items()}

    def find_class_id(name: str) -> int:
        key = get_key(name)
        return id_by_name.get(name, id_by_key.get(key, id_by_key.get(SYNONYMS.get(key, "?"), -1)))

    def add_problem(kind: ProblemKind, box: pd.Series, detail: str) -> None:
        problems.append(Problem(kind, label_files[box.image_index], int(box.line) or None, detail))

    class_ids = {name: find_class_id(name) for name in spellings}
    boxes = boxes.assign(class_id=boxes["class_name"].map(class_ids).astype("int64"))
    is_unknown = boxes["class_id"] < 0
    for box in boxes[is_unknown].drop_duplicates(["image_index", "class_name"]).itertuples():
        hint = f"correct it or set data.class_names (currently: {', '.join(names[:30])})"
        add_problem(ProblemKind.broken, box, f"unknown class '{box.class_name}'; {hint}")
    if not declared_names:
        for box in boxes[~boxes["class_name"].isin(names)].drop_duplicates("class_name").itertuples():
            add_problem(ProblemKind.respelled, box, f"'{box.class_name}' is read as '{names[box.class_id]}'")
    return names, boxes[~is_unknown]


def _fold_to_alphanumeric(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
