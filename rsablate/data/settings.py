"""Validated settings of a dataset, its augmentation and its audit. Imports only pydantic."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, PositiveInt, model_validator

Fraction = Annotated[float, Field(ge=0, le=1)]
SplitRatio = Annotated[FiniteFloat, Field(ge=0)]
# The `evaluation.protocol` of each dataset's own toolkit.
OFFICIAL_PROTOCOLS = {"visdrone": "visdrone", "aitod": "aitod"}


def _is_none(value: object) -> bool:
    return value is None


class DataSettings(BaseModel):
    """The `data` config group. conf/data/ documents each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    kind: Literal[
        "demo",
        "nwpu",
        "rsod",
        "dior",
        "yolo",
        "voc",
        "coco",
        "dota",
        "visdrone",
        "ssdd",
        "hrsid",
        "aitod",
        "hrsc",
    ]
    root: Path | None = None
    split: Literal["auto", "grouped", "random"] = "auto"
    ratios: tuple[SplitRatio, ...] = (8, 2, 0)
    split_seed: int = Field(default=0, ge=0)
    train_on_val: bool = False
    class_names: tuple[str, ...] | None = None
    bands: tuple[PositiveInt, ...] | None = None
    value_range: tuple[FiniteFloat, ...] | None = None
    tile_size: int | None = Field(default=None, ge=32)
    tile_overlap: float = Field(default=0.2, ge=0, le=0.75)
    annotations: Path | None = None
    label_folder: str | None = None
    download: bool = False
    # Omitted from a dump while None, so that the settings of stored runs compare equal.
    keep_classes: tuple[str, ...] | None = Field(default=None, exclude_if=_is_none)
    subsets: dict[str, str] | None = Field(default=None, exclude_if=_is_none)

    def __hash__(self) -> int:
        return hash(tuple(value for key, value in self if key != "subsets"))

    @property
    def protocol(self) -> str | None:
        """The name of the dataset's official evaluation protocol, or None if it has none."""
        return OFFICIAL_PROTOCOLS.get(self.kind)

    @model_validator(mode="after")
    def _validate_sequences(self) -> Self:
        if len(self.ratios) != 3 or not self.ratios[0] or not any(self.ratios[1:]):
            raise ValueError(
                "data.ratios must be [train,val,test] with train > 0 and val or test > 0, such as [8,2,0]; "
                f"got {list(self.ratios)}"
            )
        if self.bands is not None and len(self.bands) not in (1, 3):
            raise ValueError(
                f"data.bands must list 1 or 3 band numbers (1-based), such as [3,2,1]; got {list(self.bands)}"
            )
        bounds = self.value_range
        if bounds is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise ValueError(
                f"data.value_range must be [low,high] with low < high, such as [0,2047]; got {list(bounds)}"
            )
        for key, names in (("class_names", self.class_names), ("keep_classes", self.keep_classes)):
            if names is not None and not 0 < len(set(names)) == len(names):
                raise ValueError(
                    f"data.{key} must name each class once, such as [ship,plane]; got {list(names)}"
                )
        return self


class AugmentationSettings(BaseModel):
    """The `recipe.augment` keys: the probability or magnitude of each augmentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    mosaic: Fraction
    mixup: Fraction
    rare_classes: Fraction
    scale_min: PositiveFloat
    scale_max: PositiveFloat
    translate: Fraction
    flip_horizontal: Fraction
    flip_vertical: Fraction
    transpose: Fraction
    hue: Fraction
    saturation: Fraction
    value: Fraction
    max_aspect: float = Field(gt=1)

    @model_validator(mode="after")
    def _validate_scale_range(self) -> Self:
        if self.scale_min > self.scale_max:
            raise ValueError(f"scale_min={self.scale_min:g} must not exceed scale_max={self.scale_max:g}")
        return self


class AuditSettings(BaseModel):
    """The keys of the audit command. conf/audit.yaml documents them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    data: DataSettings
    reports_dir: str
    quick: bool
    as_json: bool = Field(alias="json")
