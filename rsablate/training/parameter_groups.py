"""How each parameter is optimised: its role, from the module that owns it, and its learning-rate factor.

A module can change both, for itself and every module below it, with these optional members:

- `get_weight_names()`: the names of its bare parameters that are convolution kernels or matrices.
- `no_weight_decay()`: names of parameters or submodules that are not decayed, as in timm.
- `learning_rate_factor`: multiplies the learning rate. The innermost module that declares one decides.
"""

from collections.abc import Iterable
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torchvision.ops import DeformConv2d

from rsablate.losses.validation import check_number

# The layers whose parameters named `weight` or `*_weight` multiply their input.
WEIGHT_LAYER_TYPES = (nn.modules.conv._ConvNd, nn.Linear, nn.Bilinear, nn.MultiheadAttention, DeformConv2d)
# A kernel with so few input or output channels per group is a stem, a depthwise filter or a gate.
MAX_NARROW_CHANNELS = 3


class Role(IntEnum):
    """Parameter groups, in their order in the flat vector. Only the first two are decayed."""

    MATRIX = 0  # hidden convolutions and linear layers
    OTHER_WEIGHT = 1  # the stem, depthwise filters and class outputs, which orthogonal updates do not suit
    SCALE = 2  # normalisation scales, layer scales, position tables and all other parameters
    BIAS = 3


class ParameterGroup(NamedTuple):
    role: Role
    learning_rate_factor: float


def group_parameters(
    root: nn.Module, output_layers: Iterable[nn.Module]
) -> dict[nn.Parameter, ParameterGroup]:
    """Return the group of each trainable parameter of `root`, in the order of `root.parameters()`.

    Args:
        root: The detector.
        output_layers: Its layers that output class or objectness logits.
    """
    weights: set[nn.Parameter] = set()
    undecayed: set[nn.Parameter] = set()
    factors: dict[nn.Parameter, float] = {}
    for module in root.modules():  # parents precede their children
        if isinstance(module, WEIGHT_LAYER_TYPES):
            named_parameters = module.named_parameters(recurse=False)
            weights.update(value for name, value in named_parameters if name.rpartition("_")[2] == "weight")
        weights.update(_find_declared_parameters(module, "get_weight_names"))
        undecayed.update(_find_declared_parameters(module, "no_weight_decay"))
        if (factor := getattr(module, "learning_rate_factor", None)) is not None:
            check_number(f"The learning_rate_factor of {type(module).__name__}", factor)
            factors |= dict.fromkeys(module.parameters(), factor)
    outputs = {parameter for layer in output_layers for parameter in layer.parameters()}

    def select_role(name: str, parameter: nn.Parameter) -> Role:
        if parameter not in weights or parameter in undecayed or parameter.ndim < 2:
            return Role.BIAS if name.endswith("bias") else Role.SCALE
        is_narrow = min(parameter.shape[:2]) <= MAX_NARROW_CHANNELS
        return Role.OTHER_WEIGHT if is_narrow or parameter in outputs else Role.MATRIX

    return {
        parameter: ParameterGroup(select_role(name, parameter), factors.get(parameter, 1.0))
        for name, parameter in root.named_parameters()
        if parameter.requires_grad
    }


def _find_declared_parameters(module: nn.Module, method_name: str) -> list[nn.Parameter]:
    """Return the parameters that `module`'s optional method names, directly, by a submodule or by a glob."""
    if not callable(method := getattr(module, method_name, None)):
        return []
    patterns = [pattern + suffix for pattern in method() for suffix in ("", ".*")]
    return [
        parameter
        for name, parameter in module.named_parameters()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
