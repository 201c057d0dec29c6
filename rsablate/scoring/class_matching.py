"""Map the classes of a run to those of a dataset, by name and never by index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rsablate.data.classes import find_matching_class_name
from rsablate.data.dataset import Dataset
from rsablate.errors import UserError, make_unknown_name_error


@dataclass(frozen=True)
class ClassMapping:
    # Each scored class of the dataset, in the dataset's order, with the run's classes that predict it.
    sources: dict[str, list[str]]
    unscored_dataset_classes: list[str]
    unused_run_classes: list[str]

    @property
    def notes(self) -> list[str]:
        """One sentence each for the renamed, unscored and unused classes, where there are any."""
        renamed = [f"{old} as {new}" for new, names in self.sources.items() for old in names if old != new]
        names_by_heading = {
            "The run's classes are scored under other names": renamed,
            "Classes of the dataset that are not scored": self.unscored_dataset_classes,
            "Classes of the run whose detections are dropped": self.unused_run_classes,
        }
        return [f"{heading}: {', '.join(names)}." for heading, names in names_by_heading.items() if names]

    def filter_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the scored classes only. Objects of other classes become background."""
        new_ids = {dataset.class_names.index(name): index for index, name in enumerate(self.sources)}
        boxes = dataset.boxes[dataset.boxes["class_id"].isin(new_ids)].reset_index(drop=True)
        boxes = boxes.assign(class_id=boxes["class_id"].map(new_ids).astype("int64"))
        return replace(dataset, class_names=list(self.sources), boxes=boxes)


def match_classes(
    run_classes: Sequence[str],
    dataset_classes: Sequence[str],
    rename: Mapping[str, str],
    subset: Literal["shared"] | Sequence[str] | None,
) -> ClassMapping:
    """Match class names, ignoring case, spaces and punctuation.

    Args:
        run_classes: the classes that the detector was trained on.
        dataset_classes: the classes of the dataset to score on.
        rename: the `rename` key, from a class of the run to a class of the dataset.
        subset: the `classes` key. None requires every name on both sides to match, "shared" scores those
            that match, and a list scores only the named classes.

    Raises:
        UserError: if no class is scored, a name is unknown, or `subset` is None and a name is unmatched.
    """
    destinations = {name: find_matching_class_name(name, dataset_classes) for name in run_classes}
    for old, new in rename.items():
        run_class = _resolve_name(old, run_classes, "class of the run in rename")
        destinations[run_class] = _resolve_name(new, dataset_classes, "dataset class in rename")
    scored = shared = [name for name in dataset_classes if name in destinations.values()]
    if subset is not None and subset != "shared":
        requested = {_resolve_name(name, shared, "shared class in classes") for name in subset}
        scored = [name for name in shared if name in requested]
    unscored = [name for name in dataset_classes if name not in scored]
    unused = [name for name in run_classes if destinations[name] not in scored]
    if not scored or (subset is None and (unscored or unused)):
        listing = {"Only in the run": unused, "Only in the dataset": unscored, "In both": shared}
        raise UserError(
            "The run's classes do not match the dataset's.\n"
            + "".join(f"  {heading}: {', '.join(names) or 'none'}\n" for heading, names in listing.items())
            + 'Map names with "rename=[RUN_CLASS:DATASET_CLASS,...]". '
            "To score only the classes that both have, add classes=shared."
        )
    sources = {name: [old for old in run_classes if destinations[old] == name] for name in scored}
    return ClassMapping(sources, unscored, unused)


def _resolve_name(requested: str, valid_names: Sequence[str], description: str) -> str:
    if (name := find_matching_class_name(requested, valid_names)) is None:
        raise make_unknown_name_error(description, requested, valid_names)
    return name
