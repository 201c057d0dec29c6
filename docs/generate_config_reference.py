"""Rewrite the key reference in docs/config.md from the keys, defaults and comments in conf/.

Usage: python docs/generate_config_reference.py
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import yaml

from rsablate.__main__ import COMMANDS
from rsablate.config.help import CONFIG_ROOT, list_option_names, read_group_defaults

PAGE_PATH = Path(__file__).with_name("config.md")
MARKER = "<!-- The rest of this page is written by docs/generate_config_reference.py. -->\n"
TRAILING_COMMENT = re.compile(r"\s# (.*)")


def read_description(path: Path) -> str:
    """Return the comment at the top of the YAML file `path`."""
    comments = takewhile(lambda line: line.startswith("#"), path.read_text(encoding="utf-8").splitlines())
    return " ".join(line.lstrip("# ") for line in comments if "@package" not in line)


def read_keys(path: Path, package: str = "") -> list[tuple[str, str, str]]:
    """Return the dotted key, default and comment of each public key in the YAML file `path`.

    A comment follows its key on the same line, or precedes it. Keys get the prefix `package` unless the
    file has an `@package _global_` header.
    """
    text = path.read_text(encoding="utf-8")
    lines = text.splitlines()

    def walk_mapping(mapping: yaml.Node, prefix: str) -> Iterator[tuple[str, str, str]]:
        for key, value in mapping.value:
            if key.value.startswith("_") or (mapping is root and key.value == "defaults"):
                continue
            index = key.start_mark.line
            leading = [*takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[:index]))]
            comments = [line.lstrip("# ") for line in reversed(leading) if len(leading) < index]
            comment = " ".join(comments + TRAILING_COMMENT.findall(lines[index]))
            if isinstance(value, yaml.MappingNode) and value.value and not value.flow_style:
                if comment:
                    yield prefix + key.value, "", comment
                yield from walk_mapping(value, f"{prefix}{key.value}.")
            elif getattr(value, "flow_style", True):
                yield prefix + key.value, text[value.start_mark.index : value.end_mark.index], comment
            else:
                yield prefix + key.value, str(yaml.safe_load(yaml.serialize(value))), comment

    root = yaml.compose(text)
    return list(walk_mapping(root, "" if "@package _global_" in text else package)) if root else []


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose cells are code, except in the last column."""
    lines = [header, ["---"] * len(header)]
    for *code_cells, text in rows:
        lines.append([*(f"`{cell}`" if cell else "" for cell in code_cells), text.replace("|", r"\|")])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_command_section(name: str) -> str:
    path = CONFIG_ROOT / f"{name}.yaml"
    pattern = r"^ +- (\w+): (\w+)(?: +# (.*))?$"
    groups = re.findall(pattern, path.read_text(encoding="utf-8"), re.MULTILINE)
    rows = [(group, option, f"{comment} ([options](#{group}))".strip()) for group, option, comment in groups]
    rows += [row for row in read_keys(path) if not row[0].startswith("hydra.")]
    parts = [f"## {name}\n", read_description(path) + "\n", format_table(["Key", "Default", "Meaning"], rows)]
    return "\n".join(part for part in parts if part.strip())


def format_group_section(group: str) -> str:
    directory, rows = CONFIG_ROOT / group, []
    names = [path.stem for path in sorted(directory.glob("_*.yaml"))] + list_option_names(
        group, [CONFIG_ROOT]
    )
    for name in names:
        path = directory / f"{name}.yaml"
        parents = (yaml.safe_load(path.read_bytes()) or {}).get("defaults", [])
        description = read_description(path) + "".join(
            f" Sets `{key.rpartition('/')[2]}={option}`."
            for entry in parents
            if isinstance(entry, dict)
            for key, option in entry.items()
            if "hydra/" not in key
        )
        description += "".join(f" Extends `{entry}`." for entry in parents if str(entry)[0].isalpha())
        rows.append(("*" if name.startswith("_") else name, "", "", description.strip()))
        rows += [("", *row) for row in read_keys(path, f"{group}.")]
    return f"### {group}\n\n" + format_table(["Option", "Key", "Default", "Meaning"], rows)


def render_page(page: str) -> str:
    """Return `page` with everything after `MARKER` generated anew."""
    groups = [group.lstrip("+") for group in read_group_defaults("train")]
    sections = [*map(format_command_section, COMMANDS), "## Groups\n", *map(format_group_section, groups)]
    return "\n".join([page.partition(MARKER)[0] + MARKER, *sections])


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
