"""Conversion of nested mappings to dotted keys."""

from collections.abc import Mapping
from typing import Any


def flatten_mapping(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `nested` under dotted keys: `{"recipe": {"lr": 1}}` gives `{"recipe.lr": 1}`.

    `prefix` is prepended to every key. Lists are leaves, and an empty dict produces no key.
    """
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        dotted_key = f"{prefix}{key}"
        flat |= flatten_mapping(value, f"{dotted_key}.") if isinstance(value, dict) else {dotted_key: value}
    return flat
