"""How a detector is trained: optimiser, schedule, averaging and augmentation."""

from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from rsablate.data.settings import AugmentationSettings, Fraction


class Recipe(BaseModel):
    """The keys are explained in `conf/recipe/fast.yaml`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    optimizer: Literal["muon", "adamw", "sgd"]
    lr: PositiveFloat
    momentum: float = Field(ge=0, lt=1)
    squares_momentum: float = Field(ge=0, lt=1)
    weight_decay: NonNegativeFloat
    clip_norm: PositiveFloat | None
    nominal_batch: PositiveInt | None

    schedule: Literal["linear", "cosine"]
    schedule_unit: Literal["step", "epoch"]
    final_lr_factor: Fraction
    warmup_epochs: NonNegativeFloat
    warmup_steps: NonNegativeInt
    warmup_bias_lr: NonNegativeFloat
    warmup_momentum: float | None = Field(ge=0, lt=1)
    mosaic_off_epochs: NonNegativeInt
    max_phase_share: Fraction

    average_decay: Fraction
    average_ramp: PositiveFloat
    small_box_side: NonNegativeFloat
    start_box_cells: PositiveFloat | None
    augment: AugmentationSettings

    def get_accumulation_steps(self, batch_size: int) -> int:
        """Return the number of batches in one optimiser step."""
        return max(1, round((self.nominal_batch or batch_size) / batch_size))

    def scale_weight_decay(self, batch_size: int) -> float:
        images_per_update = batch_size * self.get_accumulation_steps(batch_size)
        return self.weight_decay * images_per_update / (self.nominal_batch or batch_size)

    def get_augmentation(self, epoch: int, epochs: int) -> AugmentationSettings:
        no_mosaic_epochs = min(self.mosaic_off_epochs, int(epochs * self.max_phase_share))
        return (
            self.augment
            if epoch < epochs - no_mosaic_epochs
            else self.augment.model_copy(update={"mosaic": 0})
        )
