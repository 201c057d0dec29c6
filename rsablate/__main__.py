"""The `rsablate` console script."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

COMMANDS = {
    "train": "train one run, a grid or a study, and write its table",
    "report": "rebuild reports from stored runs",
    "describe": "show a variant's layers, parameters and GFLOPs",
    "audit": "check a dataset, and write its table and figure",
    "convert": "write a dataset's split and labels in YOLO or COCO format, for another detector",
    "score": "score a stored run on other data, or under fog, rain, low light and occlusion",
    "predict": "detect objects in images or large scenes with a stored run",
    "export": "write a stored run's detector as ONNX",
    "doctor": "check the installation and the GPU, and print what a bug report needs",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="rsablate",
        description="Ablation studies for remote-sensing object detectors.\n\n"
        + "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()),
        epilog='Tab completion in bash: eval "$(rsablate -sc install=bash)"',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see rsablate COMMAND --help")
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in ("-sc", "--shell-completion"):
        _run_shell_completion(argv)
    else:
        parsed = parser.parse_args(argv)
        _run_subcommand(parsed.command, parsed.arguments)


def _run_subcommand(name: str, argv: Sequence[str]) -> None:
    import_module(f"rsablate.{name}").main(argv)


def _run_shell_completion(argv: Sequence[str]) -> None:
    """Complete the subcommand here and its arguments with Hydra, whose scripts have no subcommands."""
    if not argv[-1].startswith("query="):
        _run_subcommand("train", argv)
        return
    line = os.environ.get("COMP_LINE", "")
    _, name, arguments = (*re.split(r"\s+", line.lstrip(), maxsplit=2), None, None)[:3]
    if arguments is None:
        print("\n".join(command for command in COMMANDS if command.startswith(name or "")))
    elif name in COMMANDS:
        from hydra.core.utils import env_override

        directories = re.findall(r"(?:--config-dir|-cd)[ =](\S+)", arguments)
        flags = [f"--config-dir={directory}" for directory in directories if Path(directory).is_dir()]
        with env_override({"COMP_LINE": f"rsablate {arguments}"}):
            _run_subcommand(name, [*argv, *flags])


if __name__ == "__main__":
    main()
