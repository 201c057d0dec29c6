"""Ablation studies for remote-sensing object detectors."""

from importlib import import_module
from typing import Any

from rsablate.config_directories import hide_bottleneck_from_pandas

# The working directory, or the path that a worker process inherits, can already hold a config group.
hide_bottleneck_from_pandas()

_MODULE_OF = {"load_results": "rsablate.reporting.results", "Predictor": "rsablate.deployment.predictor"}


def __getattr__(name: str) -> Any:
    """Offer these names without making every command import pandas and torch."""
    if name in _MODULE_OF:
        return getattr(import_module(_MODULE_OF[name]), name)
    raise AttributeError(f"module 'rsablate' has no attribute '{name}'")
