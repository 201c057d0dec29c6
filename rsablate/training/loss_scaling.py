"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018, "Mixed Precision Training").

torch's GradScaler reads its overflow flag on the host. Here every decision is a tensor operation, so that
it can be captured in a CUDA graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# The loss is a sum over the batch, so its gradients overflow at GradScaler's initial 2**16.
INITIAL_SCALE = 2.0**9
MAX_SCALE = 2.0**24
# Below this, the gradients are non-finite for a reason that no scale removes.
MIN_SCALE = 2.0**-8
GROWTH_INTERVAL = 500


class LossScaler:
    """Halves the scale after an overflow, and doubles it after GROWTH_INTERVAL updates without one."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), INITIAL_SCALE, device=device)
        self.updates_since_change = torch.zeros((), device=device)
        self.skipped_update_count = torch.zeros((), device=device)
        self.skipped_batch_count = torch.zeros((), device=device)

    def get_state(self) -> list[Tensor]:
        return [self.scale, self.updates_since_change, self.skipped_update_count, self.skipped_batch_count]

    def close_epoch(self) -> dict[str, float]:
        """Return the scaler's columns of the learning curve, and reset the epoch's counters."""
        columns = {"gradient_scale": float(self.scale), "skipped_updates": int(self.skipped_update_count)}
        self.skipped_update_count.zero_()
        self.skipped_batch_count.zero_()
        return columns

    def unscale_gradient(self, gradient: Tensor) -> Tensor:
        """Divide `gradient` by the scale in place, or zero it if it overflowed, and adapt the scale.

        Returns a boolean scalar: whether the gradient was finite.
        """
        is_finite = gradient.div_(self.scale).isfinite().all()
        gradient.masked_fill_(~is_finite, 0)
        should_grow = self.updates_since_change.add_(1) >= GROWTH_INTERVAL
        self.scale.mul_((should_grow + 1.0).where(is_finite, 0.5)).clamp_max_(MAX_SCALE)
        self.updates_since_change.mul_(is_finite & ~should_grow)
        self.skipped_update_count += ~is_finite
        return is_finite

    @contextmanager
    def discard_overflowed_batch(self, statistics: Sequence[Tensor]) -> Iterator[None]:
        """Undo the block's changes to `statistics` if the forward pass made any of them non-finite."""
        backups = [tensor.clone() for tensor in statistics]
        yield
        is_finite = torch.stack([tensor.isfinite().all() for tensor in statistics]).all()
        restore_unless(is_finite, statistics, backups)
        self.skipped_batch_count += ~is_finite


def restore_unless(condition: Tensor, tensors: Sequence[Tensor], backups: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with `backups` if the boolean scalar `condition` is false."""
    for tensor, backup in zip(tensors, backups, strict=True):
        torch.where(condition, tensor, backup, out=tensor)
