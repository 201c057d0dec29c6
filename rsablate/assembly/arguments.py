"""Match a part's context, such as its channel counts, to the parameters of an option's constructor.

Classes written for Ultralytics have signatures such as `(c1, c2, n=1, shortcut=True)`, `(c1, c2, k, s)` and
`(channel, reduction=16)`. The tables below recognise their parameters by name.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch import nn

from rsablate.models.slots import SlotOption
from rsablate.targets import BUILT_IN_PACKAGES

INPUT_NAMES = (
    "c1", "c", "ch", "channel", "channels", "dim", "inc", "inp", "cin", "c_in", "in_c", "in_ch", "in_chans",
    "in_channel", "in_channels", "in_dim", "in_features", "in_planes", "inplanes", "input_channels",
    "gate_channels", "num_channels",
)  # fmt: skip
OUTPUT_NAMES = (
    "c2", "ouc", "outc", "oup", "cout", "c_out", "out_c", "out_ch", "out_chans", "out_channel",
    "out_channels", "out_dim", "out_features", "out_planes", "outplanes", "output_channels",
)  # fmt: skip
KERNEL_NAMES = ("k", "kernel", "kernel_size", "k_size", "ksize")
STRIDE_NAMES = ("s", "stride")
SCALE_NAMES = ("scale", "scale_factor", "up_factor")
# A parameter with one of these names is not a channel count: `SpatialAttention(kernel_size=7)`.
NON_CHANNEL_NAMES = (
    *KERNEL_NAMES, *STRIDE_NAMES, *SCALE_NAMES, "dimension", "factor", "gamma", "groups", "ratio",
    "reduction",
)  # fmt: skip


@dataclass(frozen=True)
class Binding:
    """Passes `value` to the parameters in `names`, or the hint `value` if that is a string.

    `replaced_defaults` lists the defaults that `value` replaces; any other default is kept.
    None replaces every default. A parameter without a default always receives `value`.
    """

    names: tuple[str, ...]
    value: Any
    replaced_defaults: tuple[Any, ...] | None = None


ACTIVATION = Binding(("activation",), "activation", (nn.SiLU,))
REQUIRED_ACTIVATION = Binding(("activation",), "activation", ())
SHORTCUT = Binding(("shortcut", "residual"), "residual")
UNIT_STRIDE = (Binding(STRIDE_NAMES, 1, ()), Binding(KERNEL_NAMES, 3, ()))
STRIDED = (Binding(STRIDE_NAMES, "stride", (1,)), Binding(KERNEL_NAMES, 3, (1,)), ACTIVATION)
# The slots whose context is channel counts, and what else their options receive.
BINDINGS = {
    "stem": STRIDED,
    "downsampler": STRIDED,
    "block": (Binding(("n", "depth"), "depth"), SHORTCUT, *UNIT_STRIDE, ACTIVATION),
    # Ultralytics' blocks override the default `e=0.5` of their bottlenecks in the same way.
    "bottleneck": (
        SHORTCUT,
        Binding(("e",), "expansion", (0.5,)),
        Binding(("hidden",), "hidden", ()),
        *UNIT_STRIDE,
        ACTIVATION,
    ),
    "pyramid_pooling": (Binding(KERNEL_NAMES, 5, ()), ACTIVATION),
    "attention": (REQUIRED_ACTIVATION,),
    "upsampler.refine": (REQUIRED_ACTIVATION,),
    "upsampler": (
        Binding((*STRIDE_NAMES, *KERNEL_NAMES), 2, ()),
        Binding(SCALE_NAMES, 2, (None,)),
        REQUIRED_ACTIVATION,
    ),
}


def is_built_in(option: SlotOption, constructor: Any) -> bool:
    """Return whether `constructor`, the target of `option`, is one of rsablate's options."""
    return option.target.startswith(BUILT_IN_PACKAGES) and "revision" in vars(constructor)


def is_adapted(option: SlotOption, constructor: Any) -> bool:
    """Return whether `option` is a user's module in a slot that takes classes written for Ultralytics."""
    return option.part in BINDINGS and not is_built_in(option, constructor)


def bind_arguments(
    option: SlotOption, constructor: Callable[..., Any], context: Sequence[Any], hints: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the positional and keyword arguments of `constructor`, besides the keys of `option`, which win.

    Args:
        option: the option to build.
        constructor: its target.
        context: the slot's positional arguments: `(channels)` or `(in_channels, out_channels)` in BINDINGS.
        hints: properties of the model's own part, such as `depth`.
    """
    if getattr(constructor, "__init__", None) is nn.Module.__init__:
        return (), {}
    signature = inspect.signature(constructor).parameters.values()
    parameters = {
        parameter.name: parameter
        for parameter in signature
        if parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        and parameter.name not in option.arguments
    }
    if not is_adapted(option, constructor):
        # A neck reads its hints from the plan, and an activation function has none.
        names = parameters.keys() & hints.keys() if option.part not in ("neck", "activation") else ()
        return context, {name: hints[name] for name in names}
    values = {**hints, "expansion": hints.get("hidden", 0) / context[0]}
    keywords = {
        name: values[binding.value] if isinstance(binding.value, str) else binding.value
        for binding in BINDINGS[option.part]
        for name in binding.names
        if name in parameters
        and (
            binding.replaced_defaults is None
            or parameters[name].default in (Parameter.empty, *binding.replaced_defaults)
        )
    }
    if any(
        parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL) for parameter in signature
    ):
        return context, keywords
    first_name = next((parameter.name for parameter in signature), None)
    free = {name: parameter for name, parameter in parameters.items() if name not in keywords}
    return (), keywords | _bind_channels(free, first_name, context)


def _bind_channels(
    parameters: Mapping[str, Parameter], first_name: str | None, context: Sequence[int]
) -> dict[str, int]:
    parameters = {
        name: parameter
        for name, parameter in parameters.items()
        if name not in NON_CHANNEL_NAMES and not name.endswith(("_ratio", "heads"))
    }
    required = [name for name, parameter in parameters.items() if parameter.default is Parameter.empty]
    input_names = [name for name in parameters if name in INPUT_NAMES]
    if first_name in parameters and (
        first_name in required or type(parameters[first_name].default) in (int, type(None))
    ):
        input_names.insert(0, first_name)
    if not input_names:
        return {}
    output_names = [name for name in parameters if name in OUTPUT_NAMES]
    output_names += [name for name in required if len(context) > 1 or name == "planes"]
    output_names = [name for name in output_names if name != input_names[0]]
    return {input_names[0]: context[0]} | dict.fromkeys(output_names[:1], context[-1])
