"""The command line, parsed by Hydra's parser and passed to `@hydra.main`."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override
from omegaconf import DictConfig, open_dict

from rsablate.config.command import ArgumentParser, report_user_errors
from rsablate.config.composition import HYDRA_OVERRIDES, ConfigComposer, use_config_directories
from rsablate.config.help import CONFIG_ROOT
from rsablate.config.limits import check_interpolations
from rsablate.errors import UserError

COMPLETION_REQUEST = re.compile(r"(install|uninstall|query)=(bash|fish|zsh)")


@dataclass(frozen=True)
class CommandLine:
    argv: Sequence[str]  # as typed
    flags: dict[str, Any]  # Hydra's flags that are set, by argparse destination
    overrides: list[Override]
    composer: ConfigComposer

    def select_data_format(self) -> "CommandLine":
        """Return a copy with the overrides of `ConfigComposer.select_data_format`."""
        return replace(self, overrides=self.composer.select_data_format(self.overrides))


# The command line of the running command, for Hydra plugins.
active_command_line: ContextVar[CommandLine] = ContextVar("command_line")


def parse_command_line(config_name: str, argv: Sequence[str]) -> CommandLine:
    """Parse the arguments `argv` of the command `config_name`."""
    flags = vars(ArgumentParser(parents=[get_args_parser()]).parse_intermixed_args(argv))
    composer = ConfigComposer(config_name, flags.pop("config_dir"))
    overrides = composer.parse_arguments(flags.pop("overrides"))
    flags = {name: value for name, value in flags.items() if value}
    if flags.pop("resolve", False) | ("cfg" in flags):
        flags.setdefault("cfg", "job")
        flags["resolve"] = True
    if len(flags.keys() & {"run", "cfg", "info", "shell_completion"}) > 1:
        raise UserError("Give only one of --run, --cfg, --info and --shell-completion.")
    lines = " ".join(str(override.input_line) for override in overrides)
    if "shell_completion" in flags and not COMPLETION_REQUEST.fullmatch(lines):
        raise UserError(f"--shell-completion takes install=bash, install=zsh or install=fish, not '{lines}'.")
    if any(override.key_or_group == "hydra.run.dir" for override in overrides):
        raise UserError("hydra.run.dir is not used. Set runs_dir or reports_dir.")
    return CommandLine(argv, flags, overrides, composer)


def reject_sweeps(overrides: Sequence[Override], hint: str) -> None:
    """Raise a UserError that ends with `hint` if one of `overrides` has several values."""
    for override in overrides:
        if override.is_sweep_override():
            raise UserError(f"{override.input_line} has several values. {hint}")


def call_hydra_main(command_line: CommandLine, task: Callable[[DictConfig], Any]) -> None:
    """Run `task` under `@hydra.main` with the flags and overrides of `command_line`.

    `task` receives the composed config including its `hydra` node. A sweeper receives its return value.
    """
    composer, overrides = command_line.composer, command_line.overrides

    @hydra.main(config_path=str(CONFIG_ROOT), config_name=composer.config_name)
    def run_task(config: DictConfig) -> Any:
        with open_dict(config):
            config.hydra = HydraConfig.get()
        with report_user_errors():  # Hydra would print the job's overrides before the message
            return task(config)

    argv = [] if "shell_completion" in command_line.flags else list(HYDRA_OVERRIDES)
    argv += [str(override.input_line) for override in overrides]
    for name, value in command_line.flags.items():
        argv.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    with (
        use_config_directories(composer.config_directories),
        _isolate_hydra_main(argv),
        composer.explain_errors(overrides),
    ):
        composer.check_preset(overrides)
        if "cfg" in command_line.flags:  # Hydra resolves the config itself
            check_interpolations(composer.compose_config(overrides))
        run_task()


@contextmanager
def _isolate_hydra_main(argv: Sequence[str]) -> Iterator[None]:
    """Give Hydra `argv`, make it raise its errors, and restore the root logger that `--info` changes."""
    root_logger = logging.getLogger()
    saved_argv, saved_handlers, saved_level = sys.argv, list(root_logger.handlers), root_logger.level
    sys.argv = ["rsablate", *argv]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):
            yield
    finally:
        sys.argv, root_logger.handlers = saved_argv, saved_handlers
        root_logger.setLevel(saved_level)
