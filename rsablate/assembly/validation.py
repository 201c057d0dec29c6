"""Validate a variant with trial passes before training. Each error names the slot at fault."""

import copy
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rsablate.assembly.capture_blockers import find_capture_blockers
from rsablate.assembly.sample_independence import check_sample_independence
from rsablate.assembly.slot_monitor import SlotMonitor
from rsablate.errors import UserError
from rsablate.losses import Targets
from rsablate.losses.criterion import Criterion
from rsablate.models.builder import use_seed
from rsablate.models.detector import Detector
from rsablate.models.slots import get_revision

TRIAL_IMAGE_SIZE = 96
# An exception is attributed to the last traceback frame outside these directories.
LIBRARY_DIRECTORIES = {Path(torch.__file__).parent, Path(__file__).parents[1]}


def check_variant(detector: Detector, criterion: Criterion, image_size: int) -> list[str]:
    """Reject a slot that raises, returns a wrong shape or has parameters that would not be trained.

    A user's module is also rejected if it is random or mixes samples in evaluation mode.

    Runs on copies of `detector` and `criterion`, at `image_size` pixels.

    Returns:
        The reasons why the training step cannot be captured as a CUDA graph; empty if it can.
    """
    trial = Trial(copy.deepcopy(detector), copy.deepcopy(criterion))
    with use_seed(0), torch.enable_grad():
        trial.check_registration()
        trial.detector.to(memory_format=torch.channels_last)
        trial.run_inference(image_size)
        stride = max(detector.head.strides)
        trial_size = min(image_size, math.ceil(TRIAL_IMAGE_SIZE / stride) * stride)
        try:
            trial.run_training_step(*trial.make_batch(trial_size))
        except UserError:
            # A module may support only the configured image_size.
            trial_size = image_size
            trial.run_training_step(*trial.make_batch(trial_size))
        trial.check_gradients()
        # A second pass, since a module may fill a cache in its first.
        batch = trial.make_batch(trial_size)
        with find_capture_blockers(trial.monitor) as reasons:
            trial.run_training_step(*batch)
        trial.check_evaluation_mode()
    return reasons


class UnregisteredParameterGuard(TorchFunctionMode):
    """Rejects a parameter that the forward pass uses but that is not registered with the detector."""

    def __init__(self, detector: Detector, monitor: SlotMonitor) -> None:
        super().__init__()
        self.registered, self.monitor = set(detector.parameters()), monitor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, nn.Parameter) and x.requires_grad and x not in self.registered for x in args):
            raise UserError(
                f"{self.monitor.active_slot} uses a weight that would never be trained. Create layers in "
                "__init__, and keep them as attributes or in an nn.ModuleList, not in a plain list."
            )
        return func(*args, **(kwargs or {}))


class Trial:
    """Runs channels-last passes through `detector` and `criterion`, which modifies both."""

    def __init__(self, detector: Detector, criterion: Criterion) -> None:
        self.detector, self.criterion = detector, criterion
        self.device = next(detector.parameters()).device
        self.monitor = SlotMonitor(detector, criterion)

    def check_registration(self) -> None:
        for record in self.monitor.records:
            if any(nn.parameter.is_lazy(weight) for weight in record.module.parameters()):
                raise UserError(
                    f"{record} has a lazy layer, whose weights do not exist when the optimiser is created. "
                    "Give the layer its input channels."
                )
        for weight in self.criterion.parameters():
            if weight.requires_grad:
                raise UserError(
                    f"{self.monitor.find_owner(weight)} has parameters, and only the detector's are trained. "
                    "Keep its state in buffers."
                )

    def make_batch(self, size: int) -> tuple[Tensor, Targets]:
        """Return two random images, with targets of a small box, a large box and one padding row."""
        boxes = torch.tensor(
            [[5.0, 7, 19, 24], [0.2 * size, 0.3 * size, 0.9 * size, 0.8 * size], [0, 0, 0, 0]]
        )
        fields = boxes, torch.tensor([0, 0, 0]), torch.tensor([0, 1, 0]), torch.tensor([True, True, False])
        return self._make_images(2, size), Targets(*(field.to(self.device) for field in fields))

    def run_inference(self, size: int) -> None:
        with (
            self._attribute_exceptions(),
            torch.no_grad(),
            UnregisteredParameterGuard(self.detector, self.monitor),
        ):
            self.detector.eval()(self._make_images(1, size))

    def run_training_step(self, images: Tensor, targets: Targets) -> None:
        self.detector.train().zero_grad()
        with self._attribute_exceptions():
            self.criterion.train()(self.detector(images), targets).sum().backward()

    def check_gradients(self) -> None:
        for record in self.monitor.records:
            if record not in self.monitor.outputs:
                raise UserError(f"{record} is built but never called, so it would be ignored.")
        for record, output in self.monitor.outputs.items():
            if not self.monitor.slots[record].is_differentiable:
                continue
            tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise UserError(
                    f"{record} returned NaN or infinity. Guard its divisions, roots and logarithms."
                )
            if not all(tensor.requires_grad for tensor in tensors):
                raise UserError(f"{record} passes no gradient back. Remove its detach() or no_grad().")
        weights = {name: weight for name, weight in self.detector.named_parameters() if weight.requires_grad}
        # From the head backwards: a detached output also leaves every earlier parameter without a gradient.
        for name, weight in reversed(weights.items()):
            if weight.grad is None:
                raise UserError(
                    f"{self.monitor.find_owner(weight)}: the weight {name} gets no gradient. "
                    "Use it in forward(), or remove it."
                )
            if not weight.grad.isfinite().all():
                raise UserError(
                    f"The gradient of {name} is NaN or infinite. Guard the divisions, roots and logarithms "
                    "in the slots after it."
                )

    def check_evaluation_mode(self) -> None:
        """Check each of the user's modules on the shapes of the last pass. Tests check the built-in ones."""
        inputs = dict(self.monitor.inputs)
        for record in self.monitor.records:
            if record.target and get_revision(record.target) is None:
                with self._attribute_exceptions():
                    check_sample_independence(record.module, str(record), inputs[record])

    def _make_images(self, count: int, size: int) -> Tensor:
        return torch.rand(count, 3, size, size).to(self.device, memory_format=torch.channels_last)

    @contextmanager
    def _attribute_exceptions(self) -> Iterator[None]:
        self.monitor.call_stack.clear()
        self.monitor.outputs.clear()
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            user_frames = [
                frame for frame in frames if LIBRARY_DIRECTORIES.isdisjoint(Path(frame.filename).parents)
            ]
            frame = (user_frames or frames)[-1]
            raise UserError(
                f"{self.monitor.active_slot} failed at {frame.filename}, line {frame.lineno}: "
                f"{type(error).__name__}: {error}"
            ) from error
