"""Limits on config values (docs/limits.md). They are checked before torch is imported or data is read."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rsablate.data.problems import MAX_CLASSES
from rsablate.errors import UserError, make_unknown_name_error
from rsablate.yaml_files import MAX_YAML_NODES

# The greatest magnitude of a number, by the first pattern that matches its dotted key.
KEY_LIMITS = {
    r"epochs|evaluation\.max_detections": 100_000,
    r"batch_size": 4096,
    r"threads|launcher\.cpus": 1024,
    r"launcher\.runs_per_device": 64,
    r"num_classes": MAX_CLASSES,
    r"(data\.)?tile_size|recipe\.nominal_batch": 65_536,
    r"recipe\.augment\.scale_max": 16,
}
# The same for the arguments of a built-in module. Those of a user's module have no known meaning.
ARGUMENT_LIMITS = {
    r".*(widths?|channels|\.hidden)": 2048,
    r".*depths?": 32,
    r".*\.window": 15,
    r".*(kernels?|\.strips)": 63,
}
MAX_INTEGER_ARGUMENT = 100_000
MAX_INTEGER = 2**63 - 1
# The keyword arguments of the criteria that `model.loss` sets.
LOSS_KEYS = ("assigner", "box", "cls", "dfl", "obj")

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)")


def check_config_values(config: Mapping[str, Any]) -> None:
    """Raise a UserError that names the first key of the resolved `config` that is past its limit."""
    for key, value in config.items():
        _check_numbers(key, value, KEY_LIMITS)
    model = config.get("model")
    loss = model.get("loss") if isinstance(model, dict) else None
    for name in loss if isinstance(loss, dict) else ():
        if name not in LOSS_KEYS:
            raise make_unknown_name_error("key", f"model.loss.{name}", [f"model.loss.{k}" for k in LOSS_KEYS])


def _check_numbers(key: str, value: Any, limits: Mapping[str, int]) -> None:
    if isinstance(value, dict):
        if "_target_" in value:
            limits = ARGUMENT_LIMITS if str(value["_target_"]).startswith("rsablate.") else {}
        for name, item in value.items():
            _check_numbers(f"{key}.{name}", item, limits)
    elif isinstance(value, list):
        for item in value:
            _check_numbers(key, item, limits)
    elif isinstance(value, str) and any(re.fullmatch(pattern, key) for pattern in limits):
        with suppress(ValueError):  # pydantic accepts a quoted number
            _check_numbers(key, float(value), limits)
    elif isinstance(value, int | float):
        is_built_in_argument = limits is ARGUMENT_LIMITS
        if is_built_in_argument and isinstance(value, float) and math.isnan(value):
            raise UserError(f"{key}: {value} is not a number.")
        max_integer = MAX_INTEGER_ARGUMENT if is_built_in_argument else MAX_INTEGER
        default = max_integer if isinstance(value, int) else math.inf
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, key)), default)
        if abs(value) > limit:
            raise UserError(f"{key}: {value} exceeds the limit of {limit:,} (docs/limits.md).")


def check_interpolations(config: DictConfig) -> None:
    """Reject a `config` whose `${...}` references would expand exponentially, without resolving them."""
    root = OmegaConf.to_container(config)
    open_paths: set[tuple[str, ...]] = set()

    @cache
    def count_values(path: tuple[str, ...]) -> int:
        node: Any = root
        for index, name in enumerate(path):
            if not isinstance(node, dict | list):
                return count_values(path[:index])
            node = node.get(name) if isinstance(node, dict) else _get_children(node).get(name)
        if path in open_paths:  # OmegaConf reports the cycle
            return 0
        open_paths.add(path)
        paths = [(*path, name) for name in _get_children(node)] + [
            (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key))
            for dots, key in _REFERENCE.findall(node if isinstance(node, str) else "")
        ]
        count = 1 + (len(node) // 100 if isinstance(node, str) else 0) + sum(map(count_values, paths))
        if count > MAX_YAML_NODES:
            raise UserError(
                f"{'.'.join(path) or 'The config'}: with its interpolations resolved, it exceeds the limit "
                f"of {MAX_YAML_NODES:,} values."
            )
        return count

    try:
        count_values(())
    except RecursionError as error:
        raise UserError(f"{'.'.join(max(open_paths))}: its chain of interpolations is too long.") from error


def _get_children(node: Any) -> dict[str, Any]:
    items = node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ())
    return {str(name): child for name, child in items}
