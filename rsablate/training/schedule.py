"""Everything that changes from step to step, computed before the run as one table."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rsablate.training.recipe import Recipe


class Rates(NamedTuple):
    """One row of the table. They are tensors because a captured step would freeze Python numbers."""

    lr: Tensor
    bias_lr: Tensor
    momentum: Tensor
    beta2: Tensor
    bias_correction1: Tensor  # Adam's 1 - beta1^t, for a beta1 that varies
    bias_correction2: Tensor  # 1 - beta2^t
    average_step: Tensor


@dataclass(frozen=True)
class Schedule:
    rates: np.ndarray  # (batches, fields of Rates) float32
    updates: np.ndarray  # (batches,) whether the optimiser steps after this batch


def build_schedule(recipe: Recipe, epochs: int, batches_per_epoch: int, batch_size: int) -> Schedule:
    """Compute the rates of every batch of a run of `epochs` epochs."""
    batch = np.arange(epochs * batches_per_epoch)
    progress = batch / len(batch) if recipe.schedule_unit == "step" else batch // batches_per_epoch / epochs
    remaining = 1 - progress if recipe.schedule == "linear" else (1 + np.cos(np.pi * progress)) / 2
    lr = recipe.lr * (recipe.final_lr_factor + (1 - recipe.final_lr_factor) * remaining)

    warmup = max(round(recipe.warmup_epochs * batches_per_epoch), recipe.warmup_steps)
    warmup = min(warmup, int(len(batch) * recipe.max_phase_share))
    warmup_progress = np.minimum(batch / warmup, 1) if warmup else np.ones(len(batch))

    def apply_warmup(start: float, end: float | np.ndarray) -> np.ndarray:
        return start + (end - start) * warmup_progress

    updates = _find_update_steps(np.rint(apply_warmup(1, recipe.get_accumulation_steps(batch_size))))
    update_count = updates.cumsum()
    first_momentum = recipe.momentum if recipe.warmup_momentum is None else recipe.warmup_momentum
    momentum = apply_warmup(first_momentum, recipe.momentum)
    columns = {
        "lr": apply_warmup(0, lr),
        "bias_lr": apply_warmup(recipe.warmup_bias_lr, lr),
        "momentum": momentum,
        "beta2": np.full(len(batch), recipe.squares_momentum),
        "bias_correction1": 1 - np.where(updates, momentum, 1).cumprod(),
        "bias_correction2": 1 - recipe.squares_momentum**update_count,
        "average_step": 1 - recipe.average_decay * (1 - np.exp(-update_count / recipe.average_ramp)),
    }
    return Schedule(np.column_stack([columns[name] for name in Rates._fields]).astype(np.float32), updates)


def _find_update_steps(accumulation: np.ndarray) -> np.ndarray:
    updates = np.zeros(len(accumulation), bool)
    last = -1
    for batch, step_count in enumerate(accumulation.tolist()):
        if batch - last >= step_count:
            updates[batch], last = True, batch
    updates[-1] = True  # the run's last batches count too
    return updates
