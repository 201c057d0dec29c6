"""Replacements for slow cases of torch's CPU kernels in channels-last layout.

- With AVX2 and no AVX-512, oneDNN computes weight gradients at about half the speed of the forward pass.
  `PatchConvolution` computes them as matrix products.
- A slice of few channels lies in runs too short for vector kernels; SiLU's gradient on one is ten times
  slower than copying it first. `DenseSlices` makes that copy.
- Most CPUs have no fp16 convolution kernel. `EmulatedHalfConvolution` gives a GPU's result at fp32 speed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

MIN_VECTORIZED_CHANNELS = 64
# Input values under one filter. With fewer, gathering the patches costs more than it saves.
MIN_FILTER_SIZE = 256
MAX_PATCH_CHUNK_SIZE = 2**20


def speed_up_weight_gradients(model: nn.Module) -> None:
    """Change how the standard convolutions of a float32 model on the CPU get their weights' gradient."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and _is_standard_convolution(layer)
            and layer.weight[0].numel() >= MIN_FILTER_SIZE
        ):
            layer.forward = partial(_apply_patch_convolution, layer)  # type: ignore[method-assign]


def _is_standard_convolution(layer: nn.Conv2d) -> bool:
    zero_padded = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return zero_padded and layer.bias is None and layer.groups == 1 and layer.dilation == (1, 1)


def _apply_patch_convolution(layer: nn.Conv2d, input: Tensor) -> Tensor:
    return PatchConvolution.apply(input, layer.weight, layer.stride, layer.padding)


class PatchConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return functional.conv2d(x, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        output_mask = [True, False, False]
        input_gradient, _, _ = torch.ops.aten.convolution_backward(
            gradient, x, weight, None, ctx.stride, ctx.padding, [1, 1], False, [0, 0], 1, output_mask
        )
        out_channels, in_channels, height, width = weight.shape
        rows, columns = ctx.padding
        pixels = x.permute(0, 2, 3, 1)
        if rows or columns:
            pixels = functional.pad(pixels, (0, 0, columns, columns, rows, rows))
        patches = pixels.unfold(1, height, ctx.stride[0]).unfold(2, width, ctx.stride[1]).movedim(3, 5)
        chunk_size = max(1, MAX_PATCH_CHUNK_SIZE // patches[0].numel())
        weight_gradient = weight.new_zeros(out_channels, height * width * in_channels)
        for output_chunk, patch_chunk in zip(
            gradient.movedim(1, 3).split(chunk_size), patches.split(chunk_size), strict=True
        ):
            weight_gradient.addmm_(
                output_chunk.flatten(0, 2).T, patch_chunk.reshape(-1, weight_gradient.shape[1])
            )
        return (
            input_gradient,
            weight_gradient.view(out_channels, height, width, in_channels).movedim(3, 1),
            None,
            None,
        )


class DenseSlices(TorchFunctionMode):
    """Copies the narrow slices that `cat` returns as gradients, in any module, a user's included."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.cat and result.grad_fn:
            result.grad_fn.register_hook(lambda gradients, _: tuple(map(_make_contiguous, gradients)))
        return result


def _make_contiguous(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.ndim != 4 or gradient.stride(1) != 1:
        return gradient
    is_narrow = gradient.shape[1] < MIN_VECTORIZED_CHANNELS
    return gradient.contiguous(memory_format=torch.channels_last) if is_narrow else gradient


class EmulatedHalfConvolution(TorchFunctionMode):
    """Rounds a convolution's operands, result and gradients to fp16 and accumulates in fp32, like a GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.conv2d or not torch.is_autocast_enabled("cpu"):
            return function(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.half().float(), (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs).half()
