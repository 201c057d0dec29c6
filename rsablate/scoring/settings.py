"""The validated config keys of the score command."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rsablate.config.settings import AbsolutePath, BatchSize, Device, ImageSize
from rsablate.data.settings import DataSettings
from rsablate.evaluation.settings import ProtocolName
from rsablate.scoring.corruptions import Condition

Strength = Annotated[float, Field(gt=0, le=20)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]


class Strengths(BaseModel):
    """The strengths at which each corruption is scored."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    fog: list[Strength]
    low_light: list[Strength]
    rain: list[OpenFraction]
    occlusion: list[OpenFraction]

    @field_validator("*", mode="before")
    @classmethod
    def _wrap_single_strength(cls, strengths: Any) -> Any:
        return strengths if isinstance(strengths, list) else [strengths]


class ScoreSettings(BaseModel):
    """conf/score.yaml explains each key."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    run: Path | None
    report: AbsolutePath | None
    data: dict[str, Any]
    split: Literal["auto", "train", "val", "test", "all"]
    classes: list[str] | Literal["shared"] | None
    rename: dict[str, str]
    training_root: AbsolutePath | None
    protocol: Literal["auto", ProtocolName] | None
    image_size: ImageSize | None
    batch_size: BatchSize | None
    robustness: bool
    strengths: Strengths
    runs_dir: AbsolutePath
    reports_dir: AbsolutePath
    device: Device
    as_json: bool = Field(alias="json")

    @field_validator("classes", mode="before")
    @classmethod
    def _wrap_single_class(cls, classes: Any) -> Any:
        return classes if classes in (None, "shared") or isinstance(classes, list) else [classes]

    @field_validator("rename", mode="before")
    @classmethod
    def _parse_rename_pairs(cls, rename: Any) -> Any:
        pairs = [str(pair).split(":") for pair in (rename if isinstance(rename, list) else [rename])]
        if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
            raise ValueError(
                "must be RUN_CLASS:DATASET_CLASS pairs that name each class of the run at most once, "
                "such as [airplane:aircraft,car:vehicle]"
            )
        return {old.strip(): new.strip() for old, new in pairs}

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if (self.run is None) == (self.report is None):
            raise ValueError("Set either run=DIR, a run directory, or report=DIR, a report directory")
        if self.robustness and not self.conditions:
            raise ValueError("robustness=true needs at least one strength, such as strengths.fog=[0.3]")
        return self

    @property
    def other_data(self) -> DataSettings | None:
        """The dataset that `data=` selects, or None to score each run on its training dataset."""
        return DataSettings.model_validate(self.data) if "kind" in self.data else None

    @property
    def conditions(self) -> list[Condition]:
        """The simulated conditions, by corruption and ascending strength; empty unless `robustness`."""
        if not self.robustness:
            return []
        return [Condition(name, value) for name, values in self.strengths for value in sorted(set(values))]
