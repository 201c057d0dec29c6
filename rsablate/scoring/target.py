"""The images and classes on which runs with the same training data are scored. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rsablate.data.dataset import Dataset, load_dataset, split_dataset
from rsablate.data.inventory import read_valid_inventory
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.evaluation.matching import is_counted
from rsablate.runs.lookup import find_finished_run, restore_data_settings
from rsablate.runs.result import RunResult
from rsablate.runs.store import RunDirectory, RunStore
from rsablate.runs.training_images import TrainingImages, find_training_dataset, load_training_images
from rsablate.scoring.class_matching import ClassMapping, match_classes
from rsablate.scoring.corruptions import Condition
from rsablate.scoring.settings import ScoreSettings

# A run's `metrics`, `per_class` and `protocol` under each condition. The key None is the clean images.
Scores = dict[Condition | None, dict[str, Any]]


@dataclass(frozen=True)
class Target:
    dataset: Dataset  # has the scored classes only, and the scored images as its test split
    split: str  # the split of those images in the source dataset
    fingerprint: str  # of the source dataset
    is_training_dataset: bool  # whether the source dataset is exactly the one that the runs trained on
    classes: ClassMapping
    trained_on_images: list[str]  # of the split; they are left out, unless `held_out` is False
    held_out: bool | None  # whether no scored image was trained on; None if that is unknown
    notes: list[str]  # caveats to print beside the table


def resolve_target(run_paths: Sequence[Path], settings: ScoreSettings) -> Target:
    """Load the split and classes that `settings` select, without the images that any of the runs trained on.

    Args:
        run_paths: Runs with the same training data. Their starting weights may differ.
        settings: The keys of the command.

    Raises:
        UserError: if the data are missing, the classes do not match, or the split has no counted box.
    """
    run_directory, result = find_finished_run(run_paths[0])
    training_fingerprint = result.provenance.data_fingerprint
    source = _load_source_dataset(run_directory, result, settings)
    classes = match_classes(result.class_names, source.class_names, settings.rename, settings.classes)
    split = source.scored_split if settings.split == "auto" else settings.split
    indices = np.flatnonzero(_select_images(source, split))

    training_images = _load_all_training_images(run_paths, source, settings)
    is_trained_on = training_images.match_images(source, indices)
    trained_on_images = list(source.images["image"].iloc[indices[is_trained_on]])
    notes, held_out = [], True if training_images.is_complete else None
    if is_trained_on.all():
        if split != "train":
            raise UserError(
                f"split={split}: all {len(indices):,} images in {source.root} were trained on, so none is "
                "left to score. split=train scores a run on its training images."
            )
        held_out = False
        notes.append(f"Not a held-out score: all {len(indices):,} images were trained on.")
    elif trained_on_images:
        notes.append(
            f"{len(trained_on_images):,} of the {len(indices):,} images are left out, such as "
            f"{trained_on_images[0]}: a run or its starting weights were trained on them or on a copy."
        )
        indices = indices[~is_trained_on]
    if held_out is None:
        notes.append(
            "Whether these images were held out is unknown: a run of format 1 does not record its training "
            "images, and its data or starting weights are missing or changed. Set training_root=DIR to a "
            "copy of its data."
        )
    is_scored = np.isin(np.arange(len(source.images)), indices)
    dataset = classes.filter_dataset(
        replace(source, images=source.images.assign(split=np.where(is_scored, "test", "unused")))
    )
    if not is_counted(dataset.get_ground_truth("test")).any():
        images = "held-out box" if trained_on_images else "box"
        raise UserError(
            f"split={split} of {source.root} has no {images} of {', '.join(dataset.class_names)}."
        )

    notes += classes.notes
    is_training_dataset = source.fingerprint == training_fingerprint
    if settings.other_data and split == "all" and trained_on_images and not is_training_dataset:
        is_training_dataset = _is_training_dataset_unsplit(source, result)
    fingerprint = training_fingerprint if is_training_dataset else source.fingerprint
    if not settings.other_data and not is_training_dataset:
        notes.append(
            f"The images, labels or split in {source.root} have changed since training (fingerprint "
            f"{fingerprint[:8]}, was {training_fingerprint[:8]}), so stored scores are not comparable."
        )
    if is_training_dataset and (leaked_count := np.isin(source.find_leaked_images(), indices).sum()):
        notes.append(
            f"{leaked_count:,} of the scored images overlap spatially with a training image, which biases "
            "scores upward."
        )
    return Target(
        dataset, split, fingerprint, is_training_dataset, classes, trained_on_images, held_out, notes
    )


def _load_source_dataset(run_directory: RunDirectory, result: RunResult, settings: ScoreSettings) -> Dataset:
    """Load the dataset that `data=` selects, or else the run's dataset."""
    if data := settings.other_data:
        # Unlike a dataset to train on, this one may have only a test split, or a single image.
        inventory = read_valid_inventory(data)
        splits = inventory.images["split"]
        is_evaluation_only = data.split == "auto" and splits.notna().any() and not (splits == "train").any()
        if settings.split != "all" and not is_evaluation_only:
            return split_dataset(inventory, data)
        return Dataset.from_inventory(inventory, data)
    root = settings.data["root"]
    data = restore_data_settings(run_directory, result, root, settings.data["annotations"])
    if root and data.kind == "demo":
        raise UserError(
            f"data.root={root} is not read, because the run was trained on the generated demo data. Add the "
            "directory's format, such as data=yolo."
        )
    if not root and data.root and not data.root.is_dir():
        raise UserError(f"The run's data are no longer in {data.root}. Set data.root=DIR to their location.")
    return load_dataset(data)


def _is_training_dataset_unsplit(source: Dataset, result: RunResult) -> bool:
    """Return whether `source`, split by the run's settings, is the dataset that the run was trained on."""
    stored_settings = DataSettings.model_validate(result.settings["data"])
    split_settings = stored_settings.model_dump(include={"split", "ratios", "split_seed", "train_on_val"})
    try:
        dataset = load_dataset(source.settings.model_copy(update=split_settings))
    except UserError:
        return False
    return dataset.fingerprint == result.provenance.data_fingerprint


def _load_all_training_images(
    run_paths: Sequence[Path], source: Dataset, settings: ScoreSettings
) -> TrainingImages:
    root, parts = settings.training_root, {}
    for run_path in run_paths:
        directory, result = find_finished_run(run_path)
        weights_file = directory.verify_file(directory.weights_file)
        lineage = result.settings.get("weights")  # the runs differ in nothing else that matters here
        if lineage not in parts and weights_file.is_file():  # `open_run` reports a missing file
            data_roots = [*filter(None, [root]), source.root]
            parts[lineage] = load_training_images(weights_file, RunStore(settings.runs_dir), data_roots)
    images = TrainingImages.from_union([*filter(None, parts.values())])
    if root and not images.is_complete and not find_training_dataset(directory, result, [root]):
        raise UserError(f"training_root={root} does not hold the data that {directory.path} was trained on.")
    return images


def _select_images(dataset: Dataset, split: str) -> np.ndarray:
    """Return an (N,) mask of the rows of `dataset.images` in `split`, which may be "all"."""
    splits = dataset.images["split"]
    is_selected = np.ones(len(splits), bool) if split == "all" else (splits == split).to_numpy(bool)
    if not is_selected.any():
        choices = ", ".join([*splits.dropna().unique(), "all"])
        raise UserError(f"split={split}: {dataset.root} has no such images. Valid choices: {choices}.")
    return is_selected
