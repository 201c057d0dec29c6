"""The `--help` text. It reads the config files directly, because importing Hydra would triple its time."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from textwrap import fill

import yaml

CONFIG_ROOT = Path(str(files("rsablate.conf")))
HELP_WIDTH = 100
FLAGS_HELP = """\
Flags:
  --config-dir DIR   search DIR first for options, modules and studies; repeatable
  --cfg job          print the resolved config and exit; add -p KEY for one part of it
  --info defaults    print the files that the config is composed from and exit
  --hydra-help       print all of Hydra's flags"""


def format_help(config_name: str, usage: str, config_directories: Sequence[Path]) -> str:
    """Return `usage`, the options of each config group of the command `config_name`, and the flags."""
    search_path = [*config_directories, CONFIG_ROOT]
    lines = []
    for group, default in read_group_defaults(config_name).items():
        options = [f"{name}*" if name == default else name for name in list_option_names(group, search_path)]
        lines.append(fill(f"  {group}: {', '.join(options)}", HELP_WIDTH, subsequent_indent="      "))
    groups = ["Config groups (group=option; * marks the default):\n" + "\n".join(lines)] if lines else []
    return "\n\n".join([usage.rstrip(), *groups, FLAGS_HELP])


def read_group_defaults(config_name: str) -> dict[str, str | None]:
    """Return the default option of each group of `conf/<config_name>.yaml`, in the file's order.

    A group that is not in the defaults list has the `+` prefix that selects it.
    """
    defaults: dict[str, str | None] = {}
    for entry in yaml.safe_load((CONFIG_ROOT / f"{config_name}.yaml").read_bytes()).get("defaults", []):
        if isinstance(entry, dict):
            defaults |= {group: option for group, option in entry.items() if "hydra/" not in group}
        elif entry != "_self_":
            defaults |= read_group_defaults(entry)
    return defaults | ({"+experiment": None} if config_name == "train" else {})


def list_option_names(group: str, search_path: Sequence[Path]) -> list[str]:
    """Return the sorted public options of `group` in the directories of `search_path`."""
    paths = (path for root in search_path for path in (root / group.lstrip("+")).glob("[!_]*.yaml"))
    return sorted({path.stem for path in paths})
