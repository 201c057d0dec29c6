"""The entry point that all commands share: `--help`, Hydra, error messages and exit statuses."""

import argparse
import io
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import yaml

from rsablate.config.help import format_help
from rsablate.errors import UserError

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from pydantic import ValidationError

    from rsablate.config.command_line import CommandLine

EXIT_FAILURE, EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 1, 2, 130


class RunFailedError(Exception):
    """A run failed. Unless a sweeper tolerates it, the command exits with `EXIT_FAILURE`."""


class ArgumentParser(argparse.ArgumentParser):
    """Adds a repeatable `--config-dir` to the flags of `parents`, and raises UserError."""

    def __init__(self, parents: Sequence[argparse.ArgumentParser] = ()) -> None:
        super().__init__(parents=parents, add_help=False, conflict_handler="resolve")
        self.add_argument("--config-dir", "-cd", action="append", default=[], type=_parse_directory)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _parse_directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise UserError(f"--config-dir {text} is not a directory.")
    return Path(text)


def run_command(
    config_name: str,
    usage: str,
    action: Callable[[dict[str, Any]], int | None],
    argv: Sequence[str] | None = None,
) -> None:
    """Run a command that takes one config, under `@hydra.main`.

    Args:
        config_name: The command's name. Its primary config is `conf/<config_name>.yaml`.
        usage: The first part of its `--help`.
        action: Receives the result of `resolve_config`, and returns the exit status or None.
        argv: The arguments; `sys.argv[1:]` by default.
    """
    with open_command_line(config_name, usage, argv) as command_line:
        from rsablate.config.command_line import call_hydra_main, reject_sweeps
        from rsablate.config.composition import resolve_config

        def run_action(config: "DictConfig") -> None:
            if exit_status := action(resolve_config(config)):
                sys.exit(exit_status)

        reject_sweeps(command_line.overrides, "Only `train -m` takes several.")
        if "multirun" in command_line.flags:
            raise UserError(f"{config_name} does not take -m. Only train does.")
        call_hydra_main(command_line.select_data_format(), run_action)


@contextmanager
def open_command_line(config_name: str, usage: str, argv: Sequence[str] | None) -> Iterator["CommandLine"]:
    """Handle `--help`, or yield the parsed `argv` under `report_user_errors`. See `run_command`."""
    argv = sys.argv[1:] if argv is None else argv
    with report_user_errors():
        if {"--help", "-h"} & set(argv):
            print(format_help(config_name, usage, ArgumentParser().parse_known_args(argv)[0].config_dir))
            sys.exit(0)
        from rsablate.config.command_line import active_command_line, parse_command_line

        command_line = parse_command_line(config_name, argv)
        token = active_command_line.set(command_line)
        try:
            yield command_line
        except RunFailedError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(EXIT_FAILURE)
        finally:
            active_command_line.reset(token)


@contextmanager
def report_user_errors() -> Iterator[None]:
    """Convert invalid input and Ctrl-C into one message and an exit status, without a traceback."""
    from pydantic import ValidationError

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # On Windows, a pipe's code page may lack Chinese. An undecodable path contains surrogates.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    except (UserError, OSError, ValidationError) as error:
        message = format_validation_error(error) if isinstance(error, ValidationError) else error
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def format_validation_error(error: "ValidationError") -> str:
    """Return the first problem in pydantic's `error`, with its key as on the command line."""
    problem = error.errors()[0]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part.isidentifier())
    reason = problem["msg"].removeprefix("Value error, ")
    if not key or isinstance(problem["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key}={problem['input']}: {reason[0].lower()}{reason[1:]}."


def format_yaml(config: dict[str, Any]) -> str:
    """Return `config` as YAML, in its own key order."""
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False)


def format_command(command_name: str, argv: Sequence[str]) -> str:
    """Return the command line, quoted for this platform's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"python -m rsablate.{command_name} {join(argv)}".rstrip()
