"""The validated settings of one run, and the constrained types that all commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    create_model,
    field_validator,
)

from rsablate.data.settings import DataSettings
from rsablate.evaluation.settings import EvaluationSettings
from rsablate.models.slots import SLOTS, get_placement_defaults, get_stages_keys
from rsablate.training.recipe import Recipe
from rsablate.training.settings import TrainerSettings

LARGEST_STRIDE = 32
IMAGE_SIZES = range(64, 4096 + 1, LARGEST_STRIDE)
ONE_DEVICE_PER_RUN = (
    "One run uses one device. To use several, train several runs at once with launcher=local, "
    "launcher=slurm or launcher=ray (docs/clusters.md)"
)


def _validate_image_size(size: int) -> int:
    if size not in IMAGE_SIZES:
        low, high = sorted(sorted(IMAGE_SIZES, key=lambda valid: abs(valid - size))[:2])
        raise ValueError(
            f"must be a multiple of {LARGEST_STRIDE} from {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]}, "
            f"such as {low} or {high}"
        )
    return size


def _validate_device(device: Any) -> str:
    if isinstance(device, list):
        raise ValueError(ONE_DEVICE_PER_RUN)
    device = f"cuda:{device}" if isinstance(device, int) else str(device)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError("must be auto, cpu, cuda or cuda:N")
    return device


def _sort_stages(stages: Any) -> Any:
    stages = [stages] if isinstance(stages, int | str) else stages
    return sorted(stages, key=str) if isinstance(stages, list) else stages


Stages = Annotated[list[Any] | None, BeforeValidator(_sort_stages)]  # the slot table validates the entries
ImageSize = Annotated[int, Field(strict=True), AfterValidator(_validate_image_size)]
BatchSize = Annotated[int, Field(gt=0, le=4096, strict=True)]
ClassCount = Annotated[int, Field(gt=0, strict=True)]
Device = Annotated[str, BeforeValidator(_validate_device)]
# Workers may have another working directory.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class LauncherSettings(BaseModel):
    """The `launcher` group. `gpus` is None unless runs train on cluster nodes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Literal["serial", "local", "slurm", "ray"]
    runs_per_device: PositiveInt | None = None
    gpus: float | None = Field(default=None, ge=0)
    cpus: PositiveInt | None = None

    @field_validator("gpus")
    @classmethod
    def _validate_gpu_count(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1:
            raise ValueError(ONE_DEVICE_PER_RUN)
        return gpus


if TYPE_CHECKING:
    _SlotSettings = BaseModel
else:
    _SlotSettings = create_model(
        "_SlotSettings",
        **dict.fromkeys(SLOTS, dict[str, Any]),
        **dict.fromkeys(get_stages_keys(), Stages),
        **{key: (Any, value) for key, value in get_placement_defaults().items()},
    )


class Experiment(_SlotSettings):
    """The settings that define a run: one key for each slot and stages key of the slot table, and these.

    `conf/train.yaml` documents the keys.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    recipe: Recipe
    data: DataSettings
    evaluation: EvaluationSettings
    seed: int = Field(ge=0, lt=2**32, strict=True)
    epochs: int | Literal["auto"]
    batch_size: BatchSize
    image_size: ImageSize
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    weights: AbsolutePath | None

    @property
    def epoch_count(self) -> int:
        assert self.epochs != "auto", "make_plan resolves epochs=auto"
        return self.epochs

    @field_validator("epochs", mode="before")
    @classmethod
    def _validate_epochs(cls, epochs: Any) -> Any:
        if epochs != "auto" and (type(epochs) is not int or epochs < 1):
            raise ValueError("must be auto or an integer of at least 1")
        return epochs


class Settings(Experiment):
    """An experiment, and the settings that control where and how it executes."""

    choices: dict[str, str]
    trainer: TrainerSettings = TrainerSettings()
    callbacks: dict[str, Any] = Field(default_factory=dict)
    logger: dict[str, Any]
    launcher: LauncherSettings
    baseline: Any
    runs_dir: AbsolutePath
    reports_dir: AbsolutePath
    device: Device
    threads: PositiveInt | None
    cuda_graphs: bool
    roots: dict[str, Any]
