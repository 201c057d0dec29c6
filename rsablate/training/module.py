"""The LightningModule: a detector, its criterion and the capturable step."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule

from rsablate.errors import UserError
from rsablate.losses.criterion import Criterion
from rsablate.models.detector import Detector
from rsablate.training.batches import Batch, Batches
from rsablate.training.cuda_graphs import CapturedStep, Recorder
from rsablate.training.loss_scaling import MIN_SCALE
from rsablate.training.schedule import build_schedule
from rsablate.training.step import Step


class DetectorModule(LightningModule):
    """Trains `detector` with manual optimisation, because the optimiser is part of the captured step.

    Args:
        detector, criterion: already on the training device.
        batches: the training batches, with the recipe, seed and epoch count.
        dtype: of the autocast forward pass.
        recorder: records the step as CUDA graphs; None runs it eagerly.
    """

    def __init__(
        self,
        detector: Detector,
        criterion: Criterion,
        batches: Batches,
        dtype: torch.dtype,
        recorder: Recorder | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.detector, self.criterion, self.batches = detector, criterion, batches
        self.step = Step(detector, criterion, batches.recipe, batches.batch_size, dtype)
        self.captured = CapturedStep(self.step, recorder)
        self.schedule = build_schedule(batches.recipe, batches.epochs, len(batches), batches.batch_size)
        self.rates = torch.from_numpy(self.schedule.rates).to(self.step.gradient.device)
        self.curve: list[dict[str, Any]] = []  # one row for each finished epoch
        # Scores a detector on the validation split; None if the dataset has none.
        self.validate_detector: Callable[[Detector], Mapping[str, float | None]] | None = None

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self.detector(images)

    def configure_optimizers(self) -> None:
        """Leave Lightning its placeholder optimiser."""

    def train_dataloader(self) -> Batches:
        return self.batches

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch

    def on_train_start(self) -> None:
        if self.rates.is_cuda:
            self.warm_up()

    def warm_up(self) -> None:
        """Run one step and undo it, so that cuDNN's search and the captures precede the timed epochs."""
        initial_state, next_epoch = self.step.copy_state_to_host(), self.batches.next_epoch
        batch = next(iter(self.batches))
        self.captured.run(self.step.accumulate_gradient, batch.images, *batch.targets)
        # The first row of rates can be 0, which would leave the replay check nothing to compare.
        self.captured.run(self.step.update_weights, self.rates[-1])
        self.step.load_state(initial_state)
        self.batches.next_epoch = next_epoch
        if self.rates.is_cuda:  # the search's workspaces grow with the free memory, and are not needed again
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def on_train_epoch_start(self) -> None:
        # Keeps resuming exact for a user's module that draws random numbers, as dropout does.
        torch.manual_seed(self.batches.seed << 20 | len(self.curve))
        self.criterion.start_epoch(len(self.curve), self.batches.epochs)

    def training_step(self, batch: Batch, batch_index: int) -> None:
        step_index = len(self.curve) * len(self.batches) + batch_index
        if not step_index:
            self.step.initialize_running_statistics(batch.images)
        self.captured.run(self.step.accumulate_gradient, batch.images, *batch.targets)
        if self.schedule.updates[step_index]:
            self.captured.run(self.step.update_weights, self.rates[step_index])
            if self._trainer:  # advances `global_step`, which Lightning's callbacks and loggers count by
                self.optimizers().step()  # type: ignore[union-attr]

    def close_epoch(self) -> dict[str, float]:
        """Append the epoch's row to `curve` and return it. Training waits for the device only here."""
        epoch, scaler = len(self.curve) + 1, self.step.loss_scaler
        batch_count = len(self.batches) - (int(scaler.skipped_batch_count) if scaler else 0)
        means = (self.step.loss_sums / batch_count).tolist()
        self.step.loss_sums.zero_()
        terms = {f"loss_{name}": mean for name, mean in zip(self.criterion.term_names, means, strict=True)}
        non_finite = [name for name, mean in terms.items() if not math.isfinite(mean)]
        if scaler and not non_finite and scaler.scale < MIN_SCALE:
            non_finite = ["gradients"]
        if non_finite or not self.step.weights.trainable.isfinite().all():
            raise UserError(
                f"Non-finite {', '.join(non_finite) or 'weights'} in epoch {epoch}. "
                "Try a lower recipe.lr, or precision=fp32."
            )
        lr = float(self.schedule.rates[epoch * len(self.batches) - 1, 0])
        self.curve.append({"epoch": epoch, "loss": sum(means), **terms, "lr": lr})
        if scaler:
            self.curve[-1] |= scaler.close_epoch()
        return self.curve[-1]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the step's flat state, with the names of the tensors in the order in which it holds them."""
        checkpoint["step_state"] = self.step.get_state()
        checkpoint["tensor_names"] = self.step.weights.names
        checkpoint["curve"] = self.curve

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored_names, names = checkpoint.get("tensor_names", []), self.step.weights.names
        if stored_names != names:
            difference = ", ".join(sorted(set(stored_names) ^ set(names))[:3]) or "their order differs"
            raise UserError(
                f"The run's checkpoint.pt has other parameters than the detector ({difference}). "
                "Delete it to start the run again."
            )
        self.step.load_state(checkpoint["step_state"])
        self.curve = checkpoint["curve"]
        self.batches.next_epoch = len(self.curve)

    def release_training_memory(self) -> None:
        """Free the CUDA graphs and the GPU's copy of the pixel cache, which scoring does not use."""
        self.batches.release_pixels()
        self.captured.release_recordings()
