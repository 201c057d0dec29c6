"""Forward hooks that track the active slot and enforce each slot's output shape contract."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from rsablate.errors import UserError
from rsablate.losses.criterion import Criterion
from rsablate.models.builder import BuildRecord
from rsablate.models.detector import Detector
from rsablate.models.slots import SLOTS, Slot, SlotKind

NO_SLOT = "the detector or its loss"


class SlotMonitor:
    """Monitors every module that a slot option built. Pass copies: the hooks are never removed.

    Attributes:
        records: the monitored modules, each before any module that contains it.
        slots: the slot of each record.
        call_stack: the modules whose `forward` is running, with their expected output shapes.
        inputs: the latest positional arguments of each module.
        outputs: the latest output of each module.
    """

    def __init__(self, detector: Detector, criterion: Criterion) -> None:
        slots = {record: record.option.slot for record in detector.build_records if record.option}
        for name, slot in SLOTS.items():
            if slot.kind is SlotKind.LOSS and isinstance(module := getattr(criterion, name, None), nn.Module):
                slots[BuildRecord(name, "loss", module, (), None)] = slot
        self.slots, self.records = slots, list(slots)
        self.call_stack: list[tuple[BuildRecord, Any]] = []
        self.inputs: dict[BuildRecord, tuple[Any, ...]] = {}
        self.outputs: dict[BuildRecord, Any] = {}
        for record, slot in slots.items():
            record.module.register_forward_pre_hook(partial(self._enter_module, record, slot))
            record.module.register_forward_hook(self._exit_module)

    @property
    def active_slot(self) -> str:
        """The label of the innermost running slot."""
        return str(self.call_stack[-1][0]) if self.call_stack else NO_SLOT

    def find_owner(self, item: nn.Module | Tensor) -> str:
        """Return the label of the innermost slot that contains the module or parameter `item`."""
        for record in self.records:
            if any(item is member for member in (*record.module.modules(), *record.module.parameters())):
                return str(record)
        return NO_SLOT

    def _enter_module(
        self, record: BuildRecord, slot: Slot, module: nn.Module, inputs: tuple[Any, ...]
    ) -> None:
        expected = slot.output_shape and slot.output_shape(_get_shapes(inputs[0]), module, record.context)
        self.inputs[record] = inputs
        self.call_stack.append((record, expected))

    def _exit_module(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        record, expected = self.call_stack.pop()
        self.outputs[record] = output
        if expected is not None and (actual := _get_shapes(output)) != expected:
            raise UserError(
                f"{record} returned {actual}. For this input it must return the shape {expected}."
            )


def _get_shapes(value: Any) -> Any:
    """Return a tensor's shape, a list of shapes for a list or tuple, or any other value's type name."""
    if isinstance(value, list | tuple):
        return [_get_shapes(item) for item in value]
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
