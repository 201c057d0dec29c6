"""Hydra composition, with short error messages for an invalid key, option or file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import GroupDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Sweep
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rsablate.config.help import CONFIG_ROOT
from rsablate.config.limits import check_config_values, check_interpolations
from rsablate.config.option_files import UserConfigSource
from rsablate.config.overrides import format_value, get_key, get_value, quote_override
from rsablate.config_directories import register_config_directories
from rsablate.errors import UserError, make_missing_extra_error, make_unknown_name_error
from rsablate.mappings import flatten_mapping
from rsablate.yaml_files import MAX_YAML_DEPTH

if TYPE_CHECKING:
    from rsablate.config.settings import Settings

# Applied to every command. Hydra then creates no output directory and leaves `logging` unconfigured.
HYDRA_OVERRIDES = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.run.dir=.",
    "hydra.sweep.subdir=.",
    "hydra.job.name=rsablate",
)
# An override that needs an extra, to the config group and option that the extra's plugin registers.
OPTIONAL_PLUGINS = {
    ("launcher", "slurm"): ("hydra/launcher", "submitit_slurm"),
    ("launcher", "ray"): ("hydra/launcher", "ray"),
    ("hydra/sweeper", "optuna"): ("hydra/sweeper", "optuna"),
}
HYDRA_ERRORS = (HydraException, MissingConfigException, OmegaConfBaseException)
COMPOSITION_ERRORS = (*HYDRA_ERRORS, yaml.YAMLError, UnicodeDecodeError)

_active_config_directories: ContextVar[Sequence[Path]] = ContextVar("config_directories", default=())


def compose_config(
    config_name: str, overrides: Iterable[str] = (), config_directories: Sequence[Path] = ()
) -> dict[str, Any]:
    """Compose `conf/<config_name>.yaml` and return it as `resolve_config` does.

    Args:
        config_name: The name of a command, such as "describe".
        overrides: `key=value` arguments, as on the command line.
        config_directories: The `--config-dir` directories, in order of precedence.
    """
    composer = ConfigComposer(config_name, config_directories)
    return resolve_config(
        composer.compose_config(composer.select_data_format(composer.parse_arguments(overrides)))
    )


def compose_settings(overrides: Iterable[str] = (), config_directories: Sequence[Path] = ()) -> "Settings":
    """Return the validated settings of one training run. The arguments are those of `compose_config`."""
    from rsablate.config.settings import Settings

    return Settings.model_validate(compose_config("train", overrides, config_directories))


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return a composed `config` as dicts and lists, with the selected option of each group under `choices`.

    Hydra's own node and top-level keys that start with an underscore are omitted.
    """
    keys = [str(key) for key in config if key != "hydra"]
    job_config = OmegaConf.masked_copy(config, keys)
    check_interpolations(job_config)
    try:
        resolved: Any = OmegaConf.to_container(job_config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise _make_composition_error(error) from error
    if "sweep" in resolved and "seed" in resolved:
        raise UserError(
            f"A config file cannot select a study. Put sweep={resolved['sweep']} on the command line."
        )
    check_config_values(resolved)
    _reject_unused_directory(resolved)
    choices = {
        group: option if isinstance(option, str) else ",".join(option)
        for group, option in config.hydra.runtime.choices.items()
        if option is not None and not group.startswith("hydra/")
    }
    return {key: value for key, value in resolved.items() if not key.startswith("_")} | {"choices": choices}


def _reject_unused_directory(config: dict[str, Any]) -> None:
    """Reject a dataset directory beside the demo data, which would be used in its place."""
    data, roots = config.get("data"), config.get("roots")
    if not isinstance(data, dict) or data.get("kind") != "demo":
        return
    for key, root in flatten_mapping({"data.root": data.get("root"), "roots": roots}).items():
        if root is not None:
            raise UserError(
                f"{key}={root} is not read by data=demo, which is generated. Add the directory's format, "
                "such as data=yolo or data=nwpu; --help lists the formats."
            )


class ConfigDirectoriesPlugin(SearchPathPlugin):
    """Searches the `--config-dir` directories before `conf/`. Hydra's own flag takes one, and appends it."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for directory in _active_config_directories.get():
            search_path.prepend("command-line", f"{UserConfigSource.scheme()}://{directory}", anchor="main")


@contextmanager
def use_config_directories(directories: Sequence[Path]) -> Iterator[None]:
    """Add `directories` to each Hydra search path that is created in this context."""
    Plugins.instance().register(ConfigDirectoriesPlugin)
    SourcesRegistry.instance().register(UserConfigSource)
    token = _active_config_directories.set(directories)
    try:
        yield
    finally:
        _active_config_directories.reset(token)


class ConfigComposer:
    """Parses overrides and composes `conf/<config_name>.yaml`. Invalid input raises UserError."""

    def __init__(self, config_name: str, config_directories: Sequence[Path] = ()) -> None:
        self.config_name = config_name
        self.config_directories = [Path(directory).resolve() for directory in config_directories]
        self.import_paths = [*self.config_directories, Path.cwd()]
        register_config_directories(self.import_paths)
        setup_globals()
        with use_config_directories(self.config_directories):
            self.loader = ConfigLoaderImpl(create_config_search_path(str(CONFIG_ROOT)))
        self._parser = OverridesParser.create()
        self._detect_format = cache(_detect_format)  # the rows of a sweep share their directories

    def parse_arguments(self, arguments: Iterable[str]) -> list[Override]:
        """Parse `key=value` arguments as they are typed on the command line."""
        return [self.parse_override(quote_override(argument)) for argument in arguments]

    def parse_override(self, line: str) -> Override:
        """Parse one `line` in Hydra's grammar. A glob is expanded, and `group=null` selects `none`."""
        if max(accumulate((c in "[{(") - (c in "]})") for c in line), default=0) > MAX_YAML_DEPTH:
            key = line.partition("=")[0]
            raise UserError(f"{key} exceeds the limit of {MAX_YAML_DEPTH} levels of nesting.")
        try:
            override = self._parser.parse_override(line)
        except HydraException as error:
            raise UserError(f"Cannot read {line}: {str(error).splitlines()[0]}") from error
        group, key, value = override.key_or_group, override.get_key_element(), override.value()
        if isinstance(value, Glob):
            if not (options := value.filter(self.list_options(group))):
                raise make_unknown_name_error(group, override.get_value_string(), self.list_options(group))
            return self._parser.parse_override(f"{key}={format_value(key, options)[1:-1]}")
        if not isinstance(value, str | list | dict | Sweep) and self._is_selection(override):
            return self._parser.parse_override(f"{key}='{'none' if value is None else value}'")
        return override

    def list_options(self, group: str) -> list[str]:
        """Return the public options of `group`, or an empty list if it is not a config group."""
        options = self.loader.repository.get_group_options(group)
        return [option for option in options if not option.startswith("_")]

    def select_data_format(self, overrides: Sequence[Override]) -> list[Override]:
        """Return `overrides`, after `data=FORMAT` if they set `data.root` and leave `data` at its default."""
        by_key = {get_key(override): override for override in overrides if not override.is_delete()}
        root = by_key.get("data.root")
        if "data" in by_key or root is None or root.is_sweep_override() or get_value(root) is None:
            return list(overrides)
        # An experiment can select the data, and the score command has no default.
        config = self.compose_config(
            [o for o in overrides if self._is_selection(o) and not o.is_sweep_override()]
        )
        if config.hydra.runtime.choices.get("data") != "demo":
            return list(overrides)
        return [self.parse_override(f"data={self._detect_format(Path(get_value(root)))}"), *overrides]

    def compose_config(self, overrides: Sequence[Override]) -> DictConfig:
        """Return the config of one job, including its `hydra` node."""
        with self.explain_errors(overrides):
            self.check_preset(overrides)
            return self._load_config(overrides)

    @contextmanager
    def explain_errors(self, overrides: Sequence[Override]) -> Iterator[None]:
        """Convert an error from composing `overrides` into a UserError with the nearest valid name."""
        try:
            yield
        except COMPOSITION_ERRORS as error:
            self._check_options(overrides)
            self._check_keys(overrides, str(error))
            if not isinstance(error, HYDRA_ERRORS):  # the config files are valid, so the task raised it
                raise
            raise _make_composition_error(error) from error

    def check_preset(self, overrides: Sequence[Override]) -> None:
        """Reject a `model` override that differs from the model of the `preset` override."""
        values = {override.get_key_element(): override.value() for override in overrides}
        model, preset = values.get("model"), values.get("preset")
        if not isinstance(model, str) or not isinstance(preset, str):
            return
        loaded = self.loader.repository.load_config(f"preset/{preset}")
        for default in (loaded and loaded.defaults_list) or []:
            if isinstance(default, GroupDefault) and default.group == "/model" and default.value != model:
                raise UserError(
                    f"preset={preset} is built on model={default.value}, which contradicts model={model}. "
                    "Remove one of them; slots can be set on any model."
                )

    def _load_config(self, overrides: Sequence[Override]) -> DictConfig:
        lines = [*HYDRA_OVERRIDES, *(str(override.input_line) for override in overrides)]
        return self.loader.load_configuration(self.config_name, lines, RunMode.RUN)

    def _is_selection(self, override: Override) -> bool:
        """Return whether `override` selects an option of a config group."""
        is_group = self.loader.repository.group_exists(override.key_or_group)
        return is_group and not override.is_delete() and not isinstance(override.value(), dict)

    def _check_options(self, overrides: Sequence[Override]) -> None:
        for override in filter(self._is_selection, overrides):
            group, value = override.key_or_group, override.value()
            if override.is_choice_sweep():
                value = list(override.sweep_iterator(Override._convert_value))
            for option in map(str, value if isinstance(value, list) else [value]):
                plugin = OPTIONAL_PLUGINS.get((group, option))
                if plugin and plugin[1] not in self.list_options(plugin[0]):
                    raise make_missing_extra_error(f"{group}={option}", option)
                if option not in self.list_options(group):
                    raise make_unknown_name_error(group, option, self.list_options(group))

    def _check_keys(self, overrides: Sequence[Override], error_message: str) -> None:
        """Compose the selected options alone, and look up each key that `error_message` names."""
        try:
            config = self._load_config(
                [o for o in overrides if self._is_selection(o) and not o.is_sweep_override()]
            )
        except COMPOSITION_ERRORS as error:
            raise _make_composition_error(error) from error
        for override in overrides:
            key = override.key_or_group
            if override.get_key_element().startswith("+") or f"'{key}'" not in error_message:
                continue
            if key.startswith("hydra.launcher.") and config.get("launcher", {}).get("name") == "serial":
                raise UserError(
                    f"{override.input_line} needs launcher=local, launcher=slurm or launcher=ray."
                )
            if not self._is_selection(override):
                _check_key_exists(config, key)


def _detect_format(root: Path) -> str:
    from rsablate.data.readers import detect_format  # the readers take a second to import

    return detect_format(root)


def _check_key_exists(config: DictConfig, key: str) -> None:
    node: Any = OmegaConf.to_container(config)
    prefix = ""
    for part in key.split("."):
        names = (
            [name for name in node if name[0] != "_" and name != "hydra"] if isinstance(node, dict) else []
        )
        if prefix and not names:
            raise UserError(f"Unknown key '{key}': with the selected options, {prefix[:-1]} has no keys.")
        if part not in node:
            raise make_unknown_name_error("key", key, [prefix + name for name in names])
        node, prefix = node[part], f"{prefix}{part}."


def _make_composition_error(error: Exception) -> UserError:
    message = (str(error) or str(error.__cause__)).partition("\nConfig search path:")[0]
    return UserError(f"The config cannot be composed: {message.strip()}")
