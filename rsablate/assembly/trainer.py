"""Instantiate the Lightning callbacks and logger that the `callbacks` and `logger` groups configure."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import Logger

from rsablate.errors import UserError
from rsablate.targets import find_targets


def check_lightning_config(callbacks: Mapping[str, Any], logger: Mapping[str, Any], runs_dir: Path) -> None:
    """Raise a UserError if `callbacks` or `logger` cannot be built. Lightning's loggers write nothing yet."""
    instantiate_callbacks(callbacks)
    instantiate_loggers(logger, runs_dir)


def instantiate_callbacks(configs: Mapping[str, Any]) -> list[Callback]:
    """Return the callback of each entry of `configs` that is not null."""
    callbacks = []
    for name, config in configs.items():
        if config is None:
            continue
        callbacks.append(_instantiate(f"callbacks.{name}", config, Callback))
        if isinstance(callbacks[-1], EarlyStopping):
            raise UserError(
                f"callbacks.{name}: early stopping selects an epoch on scored data and gives rows different "
                "lengths. Set epochs instead."
            )
    return callbacks


def instantiate_loggers(config: Mapping[str, Any], run_directory: Path) -> list[Logger]:
    """Return the logger that `config` names by `_target_`, if any, saving to `run_directory` by default."""
    if "_target_" not in config and config.get("name") in ("csv", "wandb"):
        return []
    return [_instantiate("logger", config, Logger, save_dir=str(run_directory))]  # type: ignore[type-abstract]


def _instantiate[T](key: str, config: Any, base_class: type[T], **defaults: Any) -> T:
    """`defaults` are passed if the constructor names them and `config` does not."""
    if not isinstance(config, Mapping) or "_target_" not in config:
        raise UserError(
            f"{key} needs a `_target_: module.Class` line that names a Lightning {base_class.__name__}."
        )
    config = {name: value for name, value in config.items() if name != "affects_result"}
    try:
        # These configs come from the user's command line and YAML files, never from a stored run.
        factory = instantiate(
            config, _partial_=True, _convert_="all", _execution_whitelist_=list(find_targets(config))
        )
        if not (inspect.isclass(factory.func) and issubclass(factory.func, base_class)):
            raise TypeError(f"it must derive from Lightning's {base_class.__name__}")
        names = inspect.signature(factory.func).parameters.keys() - config.keys()
        return factory(**{name: value for name, value in defaults.items() if name in names})
    except Exception as error:  # a user's constructor can raise anything
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        raise UserError(f"Cannot build {key} ({config['_target_']}): {cause}") from error
