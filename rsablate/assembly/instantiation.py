"""Instantiate a slot's option with Hydra, and restrict what a stored run may instantiate."""

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_type_hints

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn

from rsablate.assembly.adaptation import build_adapted_module
from rsablate.assembly.arguments import bind_arguments, is_adapted
from rsablate.errors import UserError
from rsablate.models.blueprint import Blueprint
from rsablate.models.slots import SlotKind, SlotOption
from rsablate.targets import find_targets, import_target

# Prefixes of the `_target_` paths, and of the defining modules, that a stored run may use by default.
LIBRARY_TARGETS = ("rsablate.", "torch.nn.", "torchvision.", "timm.layers.", "timm.models.")
LIBRARY_MODULES = ("rsablate.", "torch.nn.modules.", "torchvision.", "timm.layers.", "timm.models.")


def instantiate_option(
    option: SlotOption,
    *context: Any,
    hints: Mapping[str, Any] | None = None,
    trusted_directories: Sequence[Path] | None = None,
) -> Any:
    """Return `option.target(*context, **option.arguments)`: a module, or a Blueprint for the base model.

    Args:
        option: the option to build. Nested `_target_` arguments are instantiated too.
        context: positional arguments, such as channel counts.
        hints: keyword arguments for a constructor that names them; see `bind_arguments`.
        trusted_directories: None if the user composed the option. For an option read from a stored run,
            the only directories whose code it may instantiate, besides the module classes of LIBRARY_MODULES.
    """
    label = f"{option.name} {option.target}"
    whitelist = make_whitelist(option, trusted_directories)
    try:
        config = OmegaConf.create(option.config, flags={"allow_objects": True})
        factory = instantiate(config, _partial_=True, _convert_="all", _execution_whitelist_=whitelist)

        def build_instance(**extra_hints: Any) -> Any:
            positional, keywords = bind_arguments(
                option, factory.func, context, {**(hints or {}), **extra_hints}
            )
            return factory(*positional, **keywords)

        if is_adapted(option, factory.func):
            instance = build_adapted_module(
                lambda stride: build_instance(stride=stride), option.part, context[0]
            )
        else:
            instance = build_instance()
    except UserError:
        raise
    except InstantiationException as error:
        raise UserError(f"Cannot build the {label}: {error.__cause__ or error}") from error
    except Exception as error:
        raise UserError(f"Cannot build the {label}: {error}") from error
    expected_type = Blueprint if option.slot.kind is SlotKind.BASE else nn.Module
    if not isinstance(instance, expected_type):
        raise UserError(f"The {label} must derive from {expected_type.__module__}.{expected_type.__name__}.")
    return instance


def make_whitelist(option: SlotOption, trusted_directories: Sequence[Path] | None) -> list[str]:
    """Import the targets of `option` and return Hydra's execution whitelist. See `instantiate_option`.

    Raises:
        UserError: a target cannot be imported or is not trusted. An untrusted package is never imported.
    """
    targets = list(find_targets(option.config))
    if trusted_directories is None:
        packages = {"rsablate", "torch"}
        for target in targets:
            definition = _import_option_target(option, target)
            if option.slot.affects_inference:
                _check_loadable_later(option, target, definition)
            packages |= _get_packages(target, definition)
        return [f"{package}.*" for package in packages - sys.stdlib_module_names]
    # An interpolation can create a `_target_` after this check. Stored settings are resolved and have none.
    if "${" in repr(option.config):
        raise UserError(f"The stored {option.name} contains an interpolation, `${{...}}`.")
    packages = {"rsablate", "torch"}
    for target in targets:
        packages |= _get_packages(target, _import_trusted_target(option, target, trusted_directories))
    return [f"{package}.*" for package in packages]


def _import_option_target(option: SlotOption, target: str) -> Any:
    try:
        return import_target(target)
    except Exception as error:  # importing a user's module can raise anything
        raise UserError(
            f"Cannot import the {option.name} {target}: {type(error).__name__}: {error}"
        ) from error


def _check_loadable_later(option: SlotOption, target: str, definition: Any) -> None:
    """Reject a target before training if no --config-dir would let the stored run be opened."""
    is_trustable = _is_constructor(definition) and all(
        map(_find_package_paths, _get_packages(target, definition))
    )
    if not (is_trustable or (target.startswith(LIBRARY_TARGETS) and _is_library_module(definition))):
        raise UserError(
            f"The {option.name} names `_target_: {target}`, with which the stored run could not be opened. "
            "Name a class outside the standard library, or a function annotated `-> nn.Module`."
        )


def _import_trusted_target(option: SlotOption, target: str, directories: Sequence[Path]) -> Any:
    package = target.partition(".")[0]
    is_library_target = target.startswith(LIBRARY_TARGETS) and "__main__" not in target
    if is_library_target or _is_trusted_package(package, directories):
        definition = _import_option_target(option, target)
        if _is_library_module(definition):
            return definition
        # The defining package decides, because a trusted module also exposes the names that it imports.
        package = _get_defining_module(definition).partition(".")[0] if _is_constructor(definition) else ""
        if _is_trusted_package(package, directories):
            return definition
    paths = _find_package_paths(package)
    directory = paths and (paths[0] if paths[0].is_dir() else paths[0].parent)
    hint = f" If you trust the run with the package {package}, pass --config-dir {directory}" if paths else ""
    raise UserError(
        f"The stored {option.name} names `_target_: {target}`, which is not a built-in module, a module "
        "class of torch.nn, torchvision or timm, or a class defined in a --config-dir or the working "
        f"directory.{hint}"
    )


def _is_library_module(definition: Any) -> bool:
    module = f"{_get_defining_module(definition)}."
    # The factory functions of torchvision and timm can download and unpickle weights.
    is_allowed_kind = inspect.isclass(definition) or module.startswith("rsablate.")
    return module.startswith(LIBRARY_MODULES) and is_allowed_kind and _is_module_factory(definition)


def _is_trusted_package(package: str, directories: Iterable[Path]) -> bool:
    """Return whether `package` is directly in one of `directories`, or is one of them."""
    trusted = {directory.resolve() for directory in directories}
    paths = _find_package_paths(package)
    return bool(paths) and all(
        not trusted.isdisjoint([path.resolve(), path.parent.resolve()]) for path in paths
    )


def _find_package_paths(package: str) -> list[Path]:
    """Return the directories or the file of `package` without importing it; none if it cannot be trusted."""
    # A working directory can contain rsablate itself, of which only the modules are trusted.
    if not package.isidentifier() or package in ("rsablate", "__main__") or not (spec := find_spec(package)):
        return []
    locations = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    paths = [Path(location) for location in locations]
    # The name alone is not sufficient: a user's module may have that of a standard module.
    is_standard = package in sys.stdlib_module_names and any(
        path.resolve().is_relative_to(Path(sys.base_prefix).resolve()) for path in paths
    )
    return [] if is_standard else paths


def _get_defining_module(definition: Any) -> str:
    return str(getattr(definition, "__module__", ""))


def _is_constructor(definition: Any) -> bool:
    return inspect.isclass(definition) or _is_module_factory(definition)


def _is_module_factory(definition: Any) -> bool:
    """Return whether `definition` is a module class, or a function annotated to return a module or model."""
    if inspect.isfunction(definition):
        with suppress(NameError):
            definition = get_type_hints(definition).get("return")
    return inspect.isclass(definition) and issubclass(definition, nn.Module | Blueprint)


def _get_packages(target: str, definition: Any) -> set[str]:
    """Return the top-level packages that export and define `target`. Hydra checks both."""
    return {name.partition(".")[0] for name in (target, getattr(definition, "__module__", None) or target)}
