"""`Dataset`, a table of images and a table of boxes, and `load_dataset`, which builds it from settings."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from rsablate.data.images import read_image
from rsablate.data.inventory import Inventory, create_empty_regions, read_valid_inventory
from rsablate.data.overlap.search import find_overlaps, load_cached_overlaps
from rsablate.data.problems import Problem, ProblemKind, summarize_problems
from rsablate.data.readers.split_names import SPLITS
from rsablate.data.settings import DataSettings
from rsablate.data.splits import compute_cached_split
from rsablate.errors import UserError
from rsablate.files import compute_digest

log = logging.getLogger(__name__)

# Runs store this value as `split_description`.
PREDEFINED_SPLIT_DESCRIPTION = "the dataset's own split"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A validated dataset in which every image belongs to a split."""

    settings: DataSettings
    root: Path
    class_names: list[str]
    # image (path relative to root), width, height, digest (of its bytes), pixel_key (of its pixels), split
    images: pd.DataFrame
    boxes: pd.DataFrame  # image_index (ascending), class_id, x1, y1, x2, y2 in pixels, difficult, crowd
    problems: list[Problem]
    split_description: str
    overlaps: np.ndarray | None = None  # (P, 2) indices of spatially overlapping images; None if not searched
    # Regions of no class, neither targets nor background: image_index (ascending), x1, y1, x2, y2 in pixels
    ignored_regions: pd.DataFrame = field(default_factory=create_empty_regions)
    # Ascending image indices by subset name, such as "inshore". They may belong to any split.
    subsets: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_inventory(
        cls,
        inventory: Inventory,
        settings: DataSettings,
        split_description: str = PREDEFINED_SPLIT_DESCRIPTION,
        overlaps: np.ndarray | None = None,
    ) -> Self:
        """Return the kept classes of `inventory`, with the splits that it has, which are not validated."""
        if settings.keep_classes:
            inventory = inventory.filter_classes(settings.keep_classes)
        return cls(
            settings=settings, split_description=split_description, overlaps=overlaps, **vars(inventory)
        )

    @property
    def name(self) -> str:
        return self.settings.kind

    @property
    def scored_split(self) -> str:
        """The split on which results are reported: `test` if it has images, else `val`.

        VisDrone's papers report its predefined `val`, even though the labels of test-dev are public.
        """
        splits = self.images["split"]
        prefers_val = self.name == "visdrone" and self.split_description == PREDEFINED_SPLIT_DESCRIPTION
        if prefers_val and (splits == "val").any():
            return "val"
        return "test" if (splits == "test").any() else "val"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything in the dataset that can change a result. It does not depend on `root`."""
        settings, regions = self.settings, self.ignored_regions
        return compute_digest(
            {
                "images": [self.images[column].tolist() for column in ("image", "pixel_key", "split")],
                "boxes": _hash_table(self.boxes),
                "class_names": self.class_names,
                "scaling": [settings.bands, settings.value_range],
                "tiles": settings.tile_size and [settings.tile_size, settings.tile_overlap],
            }
            | ({} if regions.empty else {"ignored_regions": _hash_table(regions)})
        )

    @property
    def has_training_crowds(self) -> bool:
        """Whether the training split has a crowd box, in which training ignores predictions."""
        return bool(self.get_split_boxes("train")["crowd"].any())

    @cached_property
    def subsets_fingerprint(self) -> str | None:
        """A hash of `subsets`, which change an evaluation and no training; None if there is no subset."""
        subsets = {name: indices.tolist() for name, indices in self.subsets.items()}
        return compute_digest(subsets) if subsets else None

    def read_image(self, image_index: int) -> np.ndarray:
        """Decode one image to (H, W, 3) uint8 RGB, with the dataset's `bands` and `value_range`."""
        path = self.root / self.images["image"].iat[image_index]
        return read_image(path, self.settings.bands, self.settings.value_range)

    def get_split_boxes(self, split: str) -> pd.DataFrame:
        """Return the rows of `boxes` whose image is in `split`."""
        return self.boxes[(self.images["split"] == split).to_numpy()[self.boxes["image_index"].to_numpy()]]

    def get_ground_truth(self, split: str) -> pd.DataFrame:
        """Return the boxes of `split`, with columns image, class_name, x1, y1, x2, y2, difficult, crowd."""
        boxes = self.get_split_boxes(split).reset_index(drop=True)
        boxes.insert(0, "image", self.images["image"].to_numpy()[boxes.pop("image_index")])
        boxes.insert(1, "class_name", np.array(self.class_names, dtype=object)[boxes.pop("class_id")])
        return boxes

    def count_boxes_per_class(self) -> pd.DataFrame:
        """Return box counts, with a row per class and a column per non-empty split."""
        counts = {
            split: np.bincount(self.get_split_boxes(split)["class_id"], minlength=len(self.class_names))
            for split in SPLITS
            if (self.images["split"] == split).any()
        }
        return pd.DataFrame(counts, index=self.class_names)

    def find_leaked_images(self) -> np.ndarray:
        """Return the indices of the scored images that are known to overlap a training image."""
        splits, digests = self.images["split"], self.images["digest"]
        # Byte-identical files are detected without an overlap search.
        duplicates = np.flatnonzero((splits == self.scored_split) & digests.isin(digests[splits == "train"]))
        if self.overlaps is None:
            return duplicates
        pair_splits = splits.to_numpy()[self.overlaps]
        is_leaked = (pair_splits == self.scored_split) & (pair_splits[:, ::-1] == "train")
        return np.union1d(duplicates, self.overlaps[is_leaked])

    def format_summary(self) -> list[str]:
        """Return log lines with the counts, the problems, the absent classes and the leaked images."""
        image_counts, class_count = self.images["split"].value_counts(), len(self.class_names)
        sizes = ", ".join(f"{image_counts[split]:,} {split}" for split in SPLITS if split in image_counts)
        return [
            f"Data {self.name}: {len(self.images):,} images ({sizes}), {len(self.boxes):,} boxes, "
            f"{class_count} {'class' if class_count == 1 else 'classes'}; {self.split_description}",
            *self._summarize_regions_and_subsets(),
            *summarize_problems(self.problems),
            *(
                f"Classes with no box in {split}: {', '.join(box_counts.index[box_counts == 0])}"
                for split, box_counts in self.count_boxes_per_class().items()
                if not box_counts.all()
            ),
            *self._summarize_leakage(),
        ]

    def _summarize_regions_and_subsets(self) -> list[str]:
        lines = [] if self.ignored_regions.empty else [f"Ignored regions: {len(self.ignored_regions):,}"]
        is_scored = (self.images["split"] == self.scored_split).to_numpy()
        if sizes := [f"{is_scored[indices].sum():,} {name}" for name, indices in self.subsets.items()]:
            lines.append(f"Subsets of {self.scored_split}: {', '.join(sizes)}")
        return lines

    def _summarize_leakage(self) -> list[str]:
        leaked_count = len(self.find_leaked_images())
        scored_count = (self.images["split"] == self.scored_split).sum()
        line = f"{leaked_count:,} of {scored_count:,} {self.scored_split} images overlap a training image"
        if leaked_count:
            line += ", which biases scores upward; data.split=grouped keeps such images in one split"
        if self.overlaps is not None:
            return [line]
        if leaked_count:
            return [
                f"{line}. These are duplicate files; python -m rsablate.audit searches for other overlaps"
            ]
        hint = "Whether the splits overlap spatially is unknown; python -m rsablate.audit checks it"
        return [] if self.name == "demo" else [hint]


def _hash_table(table: pd.DataFrame) -> str:
    return hashlib.sha256(table.to_numpy(dtype="<f8").tobytes()).hexdigest()


def load_dataset(settings: DataSettings) -> Dataset:
    """Read, validate and split the dataset that `settings` describes. Raises `UserError` if it is invalid."""
    return split_dataset(read_valid_inventory(settings), settings)


def split_dataset(inventory: Inventory, settings: DataSettings) -> Dataset:
    """Return `inventory` as a `Dataset`, with its predefined split or a generated one.

    Raises:
        UserError: If the training split or the scored split has no usable box.
    """
    predefined = inventory.images["split"]
    if settings.split == "auto" and (predefined == "train").any() and predefined.isin(["val", "test"]).any():
        hint = "data.split=grouped generates a new split."
        for key in ("ratios", "split_seed"):
            if getattr(settings, key) != DataSettings.model_fields[key].default:
                log.warning("data.%s is not used, because the dataset has a predefined split. %s", key, hint)
        inventory, overlaps = _exclude_unlisted_images(inventory, settings)
        splits, description = inventory.images["split"], PREDEFINED_SPLIT_DESCRIPTION
    else:
        if settings.split == "auto":
            _reject_incomplete_split(inventory)
        is_grouped = settings.split != "random"
        hint = "Add images, or change data.ratios."
        if is_grouped:
            hint += " Overlapping images stay in one split; an audit with data.split=random shows them."
        overlaps = (find_overlaps if is_grouped else load_cached_overlaps)(inventory, settings)
        splits = pd.Series(compute_cached_split(inventory, overlaps if is_grouped else None, settings))
        ratios = ":".join(f"{ratio:g}" for ratio in settings.ratios)
        method = "grouped by ground" if is_grouped else "random by image"  # stored, like the description
        description = (
            f"a stratified {ratios} train:val:test split, {method}, split seed {settings.split_seed}"
        )
        scored_split = "test" if settings.ratios[2] else "val"
        if not (splits == scored_split).any():
            raise UserError(
                f"Splitting {len(splits):,} images {ratios} leaves none for {scored_split}. {hint}"
            )

    if settings.train_on_val:
        if not (splits == "test").any():
            raise UserError(
                f"data.train_on_val=true needs labelled test images, and {inventory.root} has none."
            )
        splits, description = splits.replace("val", "train"), f"{description}, trained on train + val"

    inventory = replace(inventory, images=inventory.images.assign(split=splits))
    dataset = Dataset.from_inventory(inventory, settings, description, overlaps)
    _check_splits_have_boxes(dataset, hint)
    return dataset


def _reject_incomplete_split(inventory: Inventory) -> None:
    """Raise `UserError` if only some labelled images have a split, which a generated one would replace."""
    labelled = inventory.images.iloc[inventory.boxes["image_index"].unique()]
    has_split = labelled["split"].notna()
    if has_split.any() and not has_split.all():
        listed, unlisted = labelled[has_split].iloc[0], labelled[~has_split]
        raise UserError(
            f"In {inventory.root}, {listed['image']} is in {listed['split']}, but {len(unlisted):,} labelled "
            f"images are in no split, such as {unlisted['image'].iloc[0]}. Name their directory, list or key "
            "train, val or test, or set data.split=grouped to generate a split of all images."
        )


def _exclude_unlisted_images(
    inventory: Inventory, settings: DataSettings
) -> tuple[Inventory, np.ndarray | None]:
    """Return the images that have a predefined split, and the cached overlaps among them."""
    is_listed = inventory.images["split"].notna()
    # The cache key covers all images, so that one search serves every split of them.
    overlaps = load_cached_overlaps(inventory, settings)
    if overlaps is not None:
        mask = is_listed.to_numpy()
        overlaps = (mask.cumsum() - 1)[overlaps[mask[overlaps].all(axis=1)]]
    problems = [Problem(ProblemKind.unlisted, image) for image in inventory.images["image"][~is_listed]]
    return inventory.filter_images(is_listed, problems), overlaps


def _check_splits_have_boxes(dataset: Dataset, hint: str) -> None:
    for split in ("train", dataset.scored_split):
        if dataset.get_split_boxes(split).empty:
            raise UserError(f"The {split} split of {dataset.root} has no box. {hint}")
    scored_boxes = dataset.get_split_boxes(dataset.scored_split)
    if (scored_boxes["difficult"] | scored_boxes["crowd"]).all():
        raise UserError(
            f"Every box in the {dataset.scored_split} split of {dataset.root} is marked difficult or crowd, "
            "so there is nothing to score."
        )
