"""Find operations that prevent CUDA graph capture, by tracing one eager pass on any device.

A graph replays kernels only. It cannot synchronise with the host, and Python code runs only at capture.
"""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rsablate.assembly.slot_monitor import SlotMonitor

aten = torch.ops.aten
HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


class KernelTracer(TorchDispatchMode):
    """Reports kernels that synchronise with the host or have data-dependent shapes."""

    def __init__(self, report_blocker: Callable[[str], None]) -> None:
        super().__init__()
        self.report_blocker = report_blocker

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.report_blocker("indexes with a boolean mask")
        elif torch.Tag.data_dependent_output in func.tags:
            self.report_blocker("reads a tensor's value in Python, as .item() or `if tensor` does")
        elif torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None:
            self.report_blocker(f"calls {func.overloadpacket.__name__}, whose shape depends on the data")
        elif func is aten.lift_fresh.default and args[0].ndim:
            self.report_blocker("creates a tensor from a Python list or an array at every step")
        return func(*args, **kwargs)


class HostReadTracer(TorchFunctionMode):
    """Reports copies to the host. On a CPU they run no kernel, so `KernelTracer` misses them."""

    def __init__(self, report_blocker: Callable[[str], None]) -> None:
        super().__init__()
        self.report_blocker = report_blocker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in HOST_READS:
            self.report_blocker(f"copies a tensor to the host with .{func.__name__}()")
        return func(*args, **(kwargs or {}))


@contextmanager
def find_capture_blockers(monitor: SlotMonitor) -> Iterator[list[str]]:
    """Yield a list that, after the `with` block, holds each blocker with the slot responsible."""
    reasons: list[str] = []

    def report_blocker(action: str) -> None:
        # The backward pass runs outside any slot, and mostly repeats what the forward pass showed.
        if (reason := f"{monitor.active_slot} {action}") not in reasons and (
            monitor.call_stack or not reasons
        ):
            reasons.append(reason)

    modules = dict.fromkeys(module for record in monitor.records for module in record.module.modules())
    initial_states = {module: _get_python_state(module) for module in modules}
    generator_states = get_generator_states()
    with HostReadTracer(report_blocker), KernelTracer(report_blocker):
        yield reasons
    if get_generator_states() != generator_states:
        reasons.append("a module draws from Python's or NumPy's random generator, rather than torch's")
    for module, state in initial_states.items():
        reasons.extend(
            f"{monitor.find_owner(module)} reassigns self.{name} at every step instead of updating in place"
            for name, value in _get_python_state(module).items()
            if _has_changed(state.get(name), value)
        )


def _get_python_state(module: nn.Module) -> dict[str, Any]:
    """Return the number and tensor attributes of `module`, including its buffers and class attributes."""
    fields = {**vars(type(module)), **vars(module), **dict(module.named_buffers(recurse=False))}
    return {name: value for name, value in fields.items() if isinstance(value, int | float | Tensor)}


def _has_changed(old: Any, new: Any) -> bool:
    return old is not new if isinstance(new, Tensor) else old != new


def get_generator_states() -> bytes:
    """Return the states of the global random generators of Python and NumPy."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
