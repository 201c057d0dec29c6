"""The user's --config-dir directories: importable, and trusted when a stored run is opened."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

_registered_directories: list[Path] = []


def extend_import_path(directories: Iterable[Path]) -> None:
    """Append each of `directories` to `sys.path`, unless it is there. This grants no trust."""
    sys.path.extend(str(directory) for directory in directories if str(directory) not in sys.path)
    hide_bottleneck_from_pandas()


def hide_bottleneck_from_pandas() -> None:
    """Import pandas now if a user's `bottleneck` directory or file is importable, with that name blocked.

    pandas would import it as its optional dependency Bottleneck, and raise because it has no version.
    """
    if "pandas" in sys.modules or not (spec := find_spec("bottleneck")):
        return
    if not any(part.endswith("-packages") for part in Path(spec.origin or "").parts):
        user_module = sys.modules.get("bottleneck")
        sys.modules["bottleneck"] = None  # type: ignore[assignment]
        try:
            import_module("pandas")
        finally:
            del sys.modules["bottleneck"]
            sys.modules.update({"bottleneck": user_module} if user_module else {})


def register_config_directories(directories: Iterable[Path]) -> None:
    """Make `directories` importable, and the ones that `get_config_directories` returns from now on."""
    _registered_directories[:] = directories
    extend_import_path(_registered_directories)


def get_config_directories() -> list[Path]:
    """Return the directories that the current command registered."""
    return list(_registered_directories)
