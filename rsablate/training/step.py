"""The training step. It changes tensors in place and never waits for the device, so it can be captured."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy

import torch
from torch import Tensor, nn

from rsablate.losses import Targets
from rsablate.losses.criterion import Criterion
from rsablate.models.detector import Detector
from rsablate.training.cpu_kernels import DenseSlices, EmulatedHalfConvolution, speed_up_weight_gradients
from rsablate.training.flat_weights import FlatWeights
from rsablate.training.hardware import enable_cudnn_search
from rsablate.training.loss_scaling import LossScaler, restore_unless
from rsablate.training.optimizers import OPTIMIZERS
from rsablate.training.recipe import Recipe
from rsablate.training.schedule import Rates

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Step:
    """The weights, their running average and the optimiser, with the two methods that change them."""

    def __init__(
        self, detector: Detector, criterion: Criterion, recipe: Recipe, batch_size: int, dtype: torch.dtype
    ) -> None:
        self.detector, self.criterion, self.dtype = detector, criterion, dtype
        self.clip_norm = recipe.clip_norm
        self.averaged_detector = deepcopy(detector).eval()
        self.weights, self.average = FlatWeights(detector), FlatWeights(self.averaged_detector)
        self.gradient = torch.zeros_like(self.weights.trainable)
        if self.gradient.is_cpu and dtype == torch.float32:
            speed_up_weight_gradients(detector)
        self.gradient_views = self.weights.split_by_parameter(self.gradient)
        # Most CPUs have no fp16 matrix kernel.
        matmul_dtype = torch.float32 if self.gradient.is_cpu and dtype == torch.float16 else dtype
        self.optimizer = OPTIMIZERS[recipe.optimizer](
            self.weights, recipe.scale_weight_decay(batch_size), matmul_dtype
        )
        self.loss_sums = self.gradient.new_zeros(len(criterion.term_names))
        self.loss_scaler = LossScaler(self.gradient.device) if dtype == torch.float16 else None

    def accumulate_gradient(self, images: Tensor, *targets: Tensor) -> None:
        """Add one batch's gradient and loss terms to the running sums."""
        with enable_cudnn_search(), self._discard_overflowed_batch():
            terms = self.criterion(self._forward(images), Targets(*targets))
            loss = terms.sum() * len(images)
            if self.loss_scaler:
                loss = loss * self.loss_scaler.scale
            gradients = torch.autograd.grad(loss, self.weights.parameters, materialize_grads=True)
            torch._foreach_add_(self.gradient_views, gradients)
            self.loss_sums += terms.detach()

    def update_weights(self, rate_row: Tensor) -> None:
        """Step the optimiser and the running average. In fp16, an overflowed gradient changes neither."""
        rates = Rates(*rate_row.unbind())
        if not self.loss_scaler:
            self._apply_gradient(rates)
            return
        is_finite = self.loss_scaler.unscale_gradient(self.gradient)
        step_sizes = {name: getattr(rates, name) * is_finite for name in ("lr", "bias_lr", "average_step")}
        backups = [tensor.clone() for tensor in self.optimizer.get_state()]
        self._apply_gradient(rates._replace(**step_sizes))
        restore_unless(is_finite, self.optimizer.get_state(), backups)

    def _apply_gradient(self, rates: Rates) -> None:
        if self.clip_norm is not None:
            self.gradient *= (self.clip_norm / (self.gradient.norm() + 1e-6)).clamp_max(1)
        self.optimizer.step(self.gradient, rates)
        self.gradient.zero_()
        self.average.values.lerp_(self.weights.values, rates.average_step)

    def _discard_overflowed_batch(self) -> AbstractContextManager[None]:
        if not self.loss_scaler:
            return nullcontext()
        running_statistics = self.weights.values[len(self.weights.trainable) :]
        return self.loss_scaler.discard_overflowed_batch(
            [self.loss_sums, running_statistics, *self.criterion.buffers()]
        )

    @torch.no_grad()
    def initialize_running_statistics(self, images: Tensor) -> None:
        """Start untrained running statistics from a real batch. Runs once, outside any capture.

        The default variance of 1 is far too large and takes 200 steps to fade: a short run would score 0.
        """
        norms = [layer for layer in self.detector.modules() if isinstance(layer, BATCH_NORM_TYPES)]
        untrained_norms = {
            norm: norm.momentum
            for norm in norms
            if norm.running_mean is not None and not norm.running_mean.any()
        }
        for norm in untrained_norms:
            norm.momentum = 1.0
        with self._discard_overflowed_batch():
            self._forward(images)
        if self.loss_scaler:
            self.loss_scaler.skipped_batch_count.zero_()  # this was not a training batch
        for norm, momentum in untrained_norms.items():
            norm.momentum = momentum

    def _forward(self, images: Tensor) -> list[Tensor]:
        with ExitStack() as modes:
            if self.dtype != torch.float32:
                modes.enter_context(torch.autocast(images.device.type, self.dtype, cache_enabled=False))
            if images.is_cpu:
                modes.enter_context(DenseSlices())
            if images.is_cpu and self.dtype == torch.float16:
                modes.enter_context(EmulatedHalfConvolution())
            return self.detector(images)

    def get_state(self) -> list[Tensor]:
        """Return every tensor that the step changes."""
        counters = [buffer for buffer in self.detector.buffers() if not buffer.is_floating_point()]
        return [
            self.loss_sums,
            self.gradient,
            self.weights.values,
            self.average.values,
            *self.optimizer.get_state(),
            *self.criterion.buffers(),
            *counters,
            *(self.loss_scaler.get_state() if self.loss_scaler else []),
        ]

    def copy_state_to_host(self) -> list[Tensor]:
        """Copy `get_state()` to the host, since a GPU that just fits the step has no memory for a copy."""
        return [tensor.to("cpu", copy=True) for tensor in self.get_state()]

    def load_state(self, saved: list[Tensor]) -> None:
        for tensor, value in zip(self.get_state(), saved, strict=True):
            tensor.copy_(value)
