"""The validated config keys of the predict and export commands. Their YAML files explain them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from rsablate.config.settings import Device, ImageSize
from rsablate.data.settings import Fraction
from rsablate.errors import UserError

MIN_WINDOW_SIZE = 32
REQUIRED_KEY_HINTS = {
    "run": "Set run=DIR to the directory of a finished run. run=runs lists them, best first.",
    "source": "Set source=PATH to an image, a large scene or a directory.",
}

ExpandedPath = Annotated[Path, AfterValidator(Path.expanduser)]


class PredictOptions(BaseModel):
    """The keyword arguments of `Predictor`. None selects the value stored with the run."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    pictures: bool = True
    confidence: Fraction | None = None
    window: Literal["auto", "whole"] | int = "auto"
    overlap: float | None = Field(default=None, ge=0, le=0.75)
    data: dict[Literal["bands", "value_range"], Any] = {}
    batch_size: int = Field(default=4, gt=0, le=4096)
    device: Device = "auto"
    threads: int | None = Field(default=None, gt=0, le=1024)

    @field_validator("window", mode="before")
    @classmethod
    def _check_window(cls, window: Any) -> Any:
        if window not in ("auto", "whole") and not (isinstance(window, int) and window >= MIN_WINDOW_SIZE):
            raise ValueError(f"must be auto, whole, or a side of at least {MIN_WINDOW_SIZE} pixels")
        return window


class RunCommandSettings(BaseModel):
    """The keys that predict and export have in common."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    run: ExpandedPath
    out: ExpandedPath | None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Validate the composed `config`, with a hint for a required key that is null."""
        for key, hint in REQUIRED_KEY_HINTS.items():
            if key in config and config[key] is None:
                raise UserError(hint)
        return cls.model_validate({key: value for key, value in config.items() if key != "choices"})


class PredictSettings(RunCommandSettings, PredictOptions):
    source: ExpandedPath

    @property
    def predictor_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(PredictOptions.model_fields))


class ExportSettings(RunCommandSettings):
    image_size: ImageSize | None
