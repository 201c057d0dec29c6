"""The rows and seeds that a train command requests, from its overrides and its study file."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rsablate.config.command import format_command, format_validation_error
from rsablate.config.command_line import CommandLine, active_command_line, reject_sweeps
from rsablate.config.composition import ConfigComposer, resolve_config
from rsablate.config.overrides import CLASS_LIST_KEY, LITERAL_KEY, format_value, get_key, get_value
from rsablate.config.settings import ONE_DEVICE_PER_RUN, Settings
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError, make_unknown_name_error
from rsablate.mappings import flatten_mapping
from rsablate.runs.study import TableKind
from rsablate.yaml_files import load_yaml

if TYPE_CHECKING:
    from rsablate.data.dataset import Dataset

MULTI_DEVICE_KEY = re.compile(r"\+*(trainer\.)?(devices|gpus|num_nodes|strategy)")
# Keys that have one value for all runs of a command.
COMMAND_KEY = re.compile(
    r"\+*(hydra|launcher|logger|runs_dir|reports_dir|baseline|device|threads|cuda_graphs)([./].+)?"
)
MAX_RUN_COUNT = 10_000
# The keys of a study file whose values keep their text, even if it looks like a number or a boolean.
TEXT_KEY = re.compile(
    rf"name|title|published|(settings|grid|rows\..+?)\.({LITERAL_KEY.pattern}|{CLASS_LIST_KEY.pattern})"
)


@BeforeValidator
def _flatten_keys(node: Any) -> Any:
    """Convert `recipe: {lr: 1}` to `recipe.lr: 1`, so that the command line can override it."""
    if not isinstance(node, dict):
        return {} if node is None else node
    items = [item for key, value in node.items() for item in flatten_mapping({key: value}).items()]
    if duplicates := [key for key, count in Counter(key for key, _ in items).items() if count > 1]:
        raise ValueError(f"{duplicates[0]} is set twice")
    return dict(items)


class StudyFile(BaseModel):
    """The content of a study's YAML file."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str | None = None
    title: str | None = None
    table: TableKind | None = None
    published: str | None = None
    settings: Annotated[dict[str, Any], _flatten_keys] = {}  # for every run
    rows: dict[str, Annotated[dict[str, Any], _flatten_keys]] = {}  # the values of each labelled row
    # The Cartesian product of these values and the rows is trained.
    grid: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], _flatten_keys] = {}


@dataclass(frozen=True)
class RowRequest:
    label: str | None
    values: dict[str, Any]  # the value of each axis that the row sets
    runs: list[Settings]  # one for each seed


@dataclass(frozen=True)
class Request:
    command_line: CommandLine
    study: StudyFile
    is_sweep: bool  # whether a report is written
    axes: list[str]  # the keys that differ between rows; never the seed
    rows: list[RowRequest]
    config: DictConfig  # the first row's, for its `hydra.launcher` node
    _datasets: dict[DataSettings, "Dataset"] = field(default_factory=dict, init=False, repr=False)

    @property
    def common(self) -> Settings:
        """The first run's settings, for the keys that match `COMMAND_KEY`."""
        return self.rows[0].runs[0]

    def load_datasets(self) -> dict[DataSettings, "Dataset"]:
        """Return the dataset of each row, by `resolve_data_root`. Each is read once, and without torch."""
        from rsablate.data.dataset import load_dataset

        for data in (resolve_data_root(row.runs[0].data) for row in self.rows):
            if data not in self._datasets:
                self._datasets[data] = load_dataset(data)
        return self._datasets

    @property
    def command(self) -> str:
        return format_command("train", self.command_line.argv)


@dataclass(frozen=True)
class _Expansion:
    study: StudyFile
    axes: list[str]
    rows: list[tuple[str | None, list[Override]]]  # the label and overrides of each row
    seeds: list[Any] | None  # None unless the seed is swept


def build_request(command_line: CommandLine, params: Sequence[str] = ()) -> Request:
    """Expand the sweep of `command_line`, and compose and validate each row.

    Args:
        command_line: The parsed arguments of `train`.
        params: `key=value` arguments that those of `command_line` override.
    """
    composer = command_line.composer
    expansion = _expand_sweep(composer, [*composer.parse_arguments(params), *command_line.overrides])
    rows, configs = [], []
    for label, overrides in expansion.rows:
        config, runs = composer.compose_config(composer.select_data_format(overrides)), []
        for seed in expansion.seeds or [config.get("seed")]:
            OmegaConf.update(config, "seed", seed, force_add=True)
            runs.append(Settings.model_validate(resolve_config(config)))
        values = {get_key(override): get_value(override) for override in overrides}
        rows.append(RowRequest(label, {key: values[key] for key in expansion.axes if key in values}, runs))
        configs.append(config)
    return Request(command_line, expansion.study, True, expansion.axes, rows, configs[0])


def build_single_request(config: DictConfig) -> Request:
    """Return the request for the one run that Hydra composed as `config`."""
    settings = Settings.model_validate(resolve_config(config))
    command_line = active_command_line.get(None)
    if config.hydra.mode.name == "MULTIRUN":
        _check_search(command_line.overrides if command_line else [], settings.launcher.name)
    assert command_line is not None
    return Request(command_line, StudyFile(), False, [], [RowRequest(None, {}, [settings])], config)


def resolve_data_root(data: DataSettings) -> DataSettings:
    """Return `data` with an absolute `root`, because workers may have another working directory."""
    return data.model_copy(update={"root": data.root and data.root.expanduser().resolve()})


def prepare_command_line(command_line: CommandLine) -> CommandLine:
    """Return the flags and overrides of a train command as `@hydra.main` must receive them."""
    composer, overrides, flags = command_line.composer, command_line.overrides, dict(command_line.flags)
    _check_single_device(overrides)
    values = {get_key(override): override.value() for override in overrides}
    if "hydra/launcher" in values:
        raise UserError(
            "hydra/launcher is selected by the launcher group. Use launcher=local, launcher=slurm or "
            "launcher=ray; the plugin's keys are under hydra.launcher."
        )
    is_sweep = flags.pop("multirun", False) or values.get("sweep") or values.get("hydra.mode") == "MULTIRUN"
    overrides = [override for override in overrides if get_key(override) not in ("sweep", "hydra.mode")]
    is_search = values.get("hydra/sweeper", "study") != "study"
    if not is_sweep:
        reject_sweeps(overrides, "Add -m to train them all.")
    elif flags.keys() & {"cfg", "info", "shell_completion"}:  # Hydra inspects one job: the first
        if is_search:
            overrides = [override for override in overrides if not override.is_sweep_override()]
        else:
            expansion = _expand_sweep(composer, command_line.overrides)
            seeds = [f"seed={format_value('seed', seed)}" for seed in (expansion.seeds or [])[:1]]
            overrides = [*expansion.rows[0][1], *map(composer.parse_override, seeds)]
    else:
        if is_search:
            _check_search(command_line.overrides, str(values.get("launcher", "serial")))
            overrides = composer.select_data_format(overrides)
        if values.get("hydra/sweeper") == "basic":
            _check_run_count(_list_sweeps(_index_by_key(overrides)), 1)
        flags = {name: value for name, value in flags.items() if name != "run"} | {"multirun": True}
        overrides = [relaxed for override in overrides for relaxed in _relax_override(composer, override)]
        return replace(command_line, flags=flags, overrides=overrides)
    return replace(command_line, flags=flags, overrides=overrides).select_data_format()


def _relax_override(composer: ConfigComposer, override: Override) -> list[Override]:
    """Make a nested key valid under any option of its group.

    Before a sweep, Hydra composes a config in which swept groups, and those that a study sets, have their
    default options. `attention=se,ca attention.reduction=4` would fail there.
    """
    key = get_key(override)
    is_nested = "." in override.key_or_group and not re.match(r"hydra\.(?!launcher\.)", key)
    if not is_nested or override.is_sweep_override() or override.is_list_extend():
        return [override]
    if override.is_delete():
        return [composer.parse_override(f"++{key}=null"), composer.parse_override(f"~{key}")]
    return [composer.parse_override(f"++{key}={override.get_value_string()}")]


def _check_search(overrides: Sequence[Override], launcher_name: str) -> None:
    if launcher_name != "serial":
        raise UserError(
            f"launcher={launcher_name} needs the default hydra/sweeper. To run a search in parallel, start "
            "it several times with the same hydra.sweeper.storage and hydra.sweeper.study_name."
        )
    for override in overrides:
        if get_key(override) == "sweep" and override.value():
            raise UserError(f"sweep={get_value(override)} needs the default hydra/sweeper.")


def _check_single_device(overrides: Sequence[Override]) -> None:
    for override in overrides:
        key = override.get_key_element()
        if MULTI_DEVICE_KEY.fullmatch(key) or (key == "device" and override.is_sweep_override()):
            raise UserError(f"{key}: {ONE_DEVICE_PER_RUN}.")


def _expand_sweep(composer: ConfigComposer, arguments: Sequence[Override]) -> _Expansion:
    """The order of precedence is `arguments`, a study's row, its grid, and its settings."""

    def parse_values(values: dict[str, list[Any]]) -> dict[str, Override]:
        lines = (f"{key}={','.join(format_value(key, v) for v in values[key])}" for key in values)
        return _index_by_key([composer.parse_override(line) for line in lines])

    requested = _index_by_key(arguments)
    study_name = get_value(requested.pop("sweep")) if "sweep" in requested else None
    study = load_study_file(study_name, composer.config_directories) if study_name else StudyFile()
    grid = parse_values({key: [value] for key, value in study.settings.items()} | study.grid) | requested
    _check_grid(grid, study)
    is_seed_swept = "seed" in grid and grid["seed"].is_sweep_override()
    seeds = _list_sweep_values(grid.pop("seed")) if is_seed_swept else None

    labelled_rows: dict[str | None, dict[str, Override]] = {}
    for label, values in study.rows.items():
        row = parse_values({key: [value] for key, value in values.items()})
        labelled_rows[label] = {key: override for key, override in row.items() if key not in requested}
    swept = {key: override for key, override in grid.items() if override.is_sweep_override()}
    [points] = BasicSweeper.split_arguments(list(swept.values()), max_batch_size=None)
    rows = [
        (label, list((grid | _index_by_key([*map(composer.parse_override, point)]) | row).values()))
        for point, (label, row) in product(points, labelled_rows.items() or [(None, {})])
    ]
    row_keys = [key for row in labelled_rows.values() for key in row]
    swept_keys = [key for key, override in swept.items() if len(_list_sweep_values(override)) > 1]
    return _Expansion(study, list(dict.fromkeys(row_keys + swept_keys)), rows, seeds)


def _index_by_key(overrides: Sequence[Override]) -> dict[str, Override]:
    """The last override of a key replaces earlier ones. A deletion replaces none, so `~a +a=1` works."""
    return {("~" if override.is_delete() else "") + get_key(override): override for override in overrides}


def _list_sweep_values(override: Override) -> list[Any]:
    """Return at most one value more than `MAX_RUN_COUNT`, so that a huge range is rejected at once."""
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line} is not a list of values. It needs hydra/sweeper=optuna.")
    sweep = override.value()
    try:
        if isinstance(sweep, RangeSweep):  # `sweep_iterator` lists the whole of a shuffled range
            values = list(islice(sweep, MAX_RUN_COUNT + 1))
            if len(values) > MAX_RUN_COUNT:
                return values
        return list(override.sweep_iterator(Override._convert_value))
    except (ValueError, HydraException) as error:
        raise UserError(f"Cannot read {override.input_line}: {error}") from error


def _list_sweeps(grid: dict[str, Override]) -> dict[str, list[Any]]:
    return {key: _list_sweep_values(o) for key, o in grid.items() if o.is_sweep_override()}


def _check_run_count(sweeps: dict[str, list[Any]], row_count: int) -> None:
    if row_count * math.prod(map(len, sweeps.values())) > MAX_RUN_COUNT:
        axes = ", ".join(sweeps) or "the study's rows"
        raise UserError(f"The sweep over {axes} exceeds the limit of {MAX_RUN_COUNT:,} runs.")


def _check_grid(grid: dict[str, Override], study: StudyFile) -> None:
    _check_single_device(list(grid.values()))
    sweeps = _list_sweeps(grid)
    _check_run_count(sweeps, max(1, len(study.rows)))
    for key, values in sweeps.items():
        if not values:
            raise UserError(f"{grid[key].input_line} has no values.")
        if COMMAND_KEY.fullmatch(key) and len(values) > 1:
            raise UserError(f"{key} cannot be swept: it is the same for all runs of a command.")
        if duplicates := [value for index, value in enumerate(values) if value in values[:index]]:
            raise UserError(f"{key} lists {duplicates[0]} twice, which would be the same experiment.")
    for label, row in study.rows.items():
        for key in row:
            if key == "seed" or key in study.grid or COMMAND_KEY.fullmatch(key):
                raise UserError(
                    f"Study {study.name}: row '{label}' sets {key}, which belongs in `settings` or `grid`."
                )


def load_study_file(name: str, config_directories: Sequence[Path] = ()) -> StudyFile:
    """Read a study.

    Args:
        name: A file's path, or the stem of a file in `sweeps/` under one of `config_directories`,
            the working directory or the package.
        config_directories: The `--config-dir` directories, in order of precedence.
    """
    path = _find_study_file(name, config_directories)
    content = load_yaml(path, text_keys=TEXT_KEY)
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} is not a study: it needs `settings`, `grid` or `rows` (docs/studies.md).")
    try:
        return StudyFile.model_validate({"name": path.stem} | content)
    except ValidationError as error:
        keys = ", ".join(StudyFile.model_fields)
        raise UserError(f"{path}: {format_validation_error(error)} A study's keys are {keys}.") from error


def _find_study_file(name: str, config_directories: Sequence[Path]) -> Path:
    if Path(name).is_file():
        return Path(name)
    directories = [
        *(directory / "sweeps" for directory in (*config_directories, Path.cwd())),
        Path(str(files("rsablate.sweeps"))),
    ]
    paths = {path.stem: path for directory in reversed(directories) for path in directory.glob("*.yaml")}
    if name not in paths:
        raise make_unknown_name_error("sweep", name, paths)
    return paths[name]
