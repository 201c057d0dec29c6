"""Probe a user's module, and adapt it to the detector's stride and memory format."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rsablate.models.builder import use_seed
from rsablate.models.detector import convert_to_channels_last

PROBE_SIZE = 32
STRIDED_PARTS = ("stem", "downsampler")


def build_adapted_module(build: Callable[[int], Any], part: str, in_channels: int) -> Any:
    """Return the module of `build(stride)`, with contiguous input if it fails on channels-last input."""
    module = build(2)
    if not isinstance(module, nn.Module):
        return module
    if part in STRIDED_PARTS:
        # `Focus(c1, c2, k, s)`, for example, halves the size before its convolution of stride `s`.
        output = _probe_module(module, in_channels, torch.contiguous_format)
        if isinstance(output, Tensor) and output.shape[-1] == PROBE_SIZE // 4:
            module = build(1)
    if _probe_module(module, in_channels, torch.channels_last) is None:
        # Hooks, since a wrapper would rename the weights.
        vars(module)["needs_contiguous_format"] = True
        module.register_forward_pre_hook(_make_inputs_contiguous)
        module.register_forward_hook(_make_output_channels_last)
    return module


def _probe_module(module: nn.Module, channels: int, memory_format: torch.memory_format) -> Any:
    """Return the output of a copy of `module`, or None if it raises in training or evaluation mode."""
    try:
        with use_seed(0), torch.no_grad():
            probe = copy.deepcopy(module)
            if memory_format == torch.channels_last:
                convert_to_channels_last(probe)
            x = torch.rand(2, channels, PROBE_SIZE, PROBE_SIZE).contiguous(memory_format=memory_format)
            probe.train()(x.clone())
            return probe.eval()(x)
    except Exception:  # contiguous input is always valid, and validation reports any other error
        return None


def _make_inputs_contiguous(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in inputs)


def _make_output_channels_last(module: nn.Module, inputs: Any, output: Any) -> Any:
    is_map = isinstance(output, Tensor) and output.ndim == 4
    return output.contiguous(memory_format=torch.channels_last) if is_map else output
