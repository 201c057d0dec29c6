"""The `_target_` paths in resolved settings: finding, rewriting and importing them."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

BUILT_IN_PACKAGES = ("rsablate.models.", "rsablate.losses.")


def find_targets(node: Any) -> Iterator[str]:
    """Yield every `_target_` value in `node`, at any depth."""
    if isinstance(node, dict):
        if "_target_" in node:
            yield str(node["_target_"])
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from find_targets(child)


def replace_targets(node: Any, replace: Callable[[str], str]) -> Any:
    """Return a copy of `node` with `replace` applied to every `_target_` path, at any depth."""
    if isinstance(node, dict):
        return {
            key: replace(value)
            if key == "_target_" and isinstance(value, str)
            else replace_targets(value, replace)
            for key, value in node.items()
        }
    return [replace_targets(child, replace) for child in node] if isinstance(node, list) else node


def import_target(target: str) -> Any:
    """Return the object at the dotted path `target`.

    Unlike `pkgutil.resolve_name`, this propagates an `ImportError` raised inside a submodule.
    """
    parent_path, _, name = target.rpartition(".")
    if not parent_path:
        return import_module(target)
    parent = import_target(parent_path)
    if hasattr(parent, "__path__") and not hasattr(parent, name):
        return import_module(target)
    return getattr(parent, name)
