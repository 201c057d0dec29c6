"""The options of `activation`, and the replacement of a detector's activation functions by one of them."""

import copy
from collections.abc import Iterator

from torch import nn

from rsablate.models.builder import ModuleBuilder

# The attributes that hold a model's activation function, and their types. `act` is Ultralytics' name.
REPLACEABLE_TYPES = {"activation": (nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.Mish), "act": (nn.SiLU,)}
# The options of these slots keep the functions that their papers specify.
EXCLUDED_SLOTS = ("backbone", "attention", "upsampler", "upsampler.refine")


class SiLU(nn.SiLU):
    """x · sigmoid(x) (Elfwing et al., 2018)."""

    revision = 1


class ReLU(nn.ReLU):
    """max(x, 0) (Nair and Hinton, 2010)."""

    revision = 1


class LeakyReLU(nn.LeakyReLU):
    """max(x, negative_slope · x) (Maas et al., 2013)."""

    revision = 1


class Mish(nn.Mish):
    """x · tanh(softplus(x)) (Misra, 2019)."""

    revision = 1


class Hardswish(nn.Hardswish):
    """x · ReLU6(x + 3) / 6 (Howard et al., 2019)."""

    revision = 1


class GELU(nn.GELU):
    """x · Φ(x), in its exact form (Hendrycks and Gimpel, 2016)."""

    revision = 1


def replace_activations(detector: nn.Module, builder: ModuleBuilder) -> None:
    """Replace the activation functions in `detector` by copies of the `activation` option, if any."""
    if not (option := builder.options.get("activation")):
        return
    excluded = {record.module for record in builder.records if record.slot in EXCLUDED_SLOTS}
    activation = None
    for parent, name in list(_find_activations(detector, excluded)):
        with builder.enter_stage("activation", "activation"):
            activation = builder.build_option(option) if activation is None else copy.deepcopy(activation)
        parent.add_module(name, activation)


def _find_activations(module: nn.Module, excluded: set[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    for name, child in module.named_children():
        if isinstance(child, REPLACEABLE_TYPES.get(name, ())):
            yield module, name
        elif child not in excluded:
            yield from _find_activations(child, excluded)
