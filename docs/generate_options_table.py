"""Rewrite the table of options in docs/slots.md from the files in conf/ and the networks that they build.

Usage: python docs/generate_options_table.py
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml

from rsablate.assembly.detector import assemble_detector
from rsablate.config.composition import compose_config
from rsablate.config.help import CONFIG_ROOT
from rsablate.evaluation.cost import count_gflops, count_parameters
from rsablate.mappings import flatten_mapping
from rsablate.models.slots import SLOTS

PAGE_PATH = Path(__file__).with_name("slots.md")
MARKER = "<!-- The rest of this page is written by docs/generate_options_table.py. -->\n"
HEADER = "| Option | Module | Source | Keys | Parameters | GFLOPs |\n|---|---|---|---|--:|--:|\n"
CITATION = re.compile(r" ?\(([A-Z][^()]*?, \d{4})[^)]*\)+")
CLASS_COUNT, IMAGE_SIZE = 4, 640


def read_title(path: Path) -> tuple[str, str]:
    """Return an option's description and source, from the comment in the first line of its file."""
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    title = first_line.removeprefix("# ") if first_line.startswith("# ") else ""
    citation = CITATION.search(title)
    return CITATION.sub("", title).rstrip("."), citation[1] if citation else ""


def measure_size(settings: Mapping[str, Any]) -> tuple[int, float]:
    """Return the parameter count and the GFLOPs of the detector of `settings`."""
    with torch.device("meta"):
        detector = assemble_detector(settings, CLASS_COUNT)
    return count_parameters(detector), count_gflops(detector, IMAGE_SIZE)


def generate_rows() -> Iterator[list[str]]:
    """Yield the cells of each option, other than the base models and `model_default`."""
    settings = compose_config("describe")
    base_count, base_gflops = measure_size(settings)
    for group, slot in SLOTS.items():
        for path in sorted((CONFIG_ROOT / group).glob("[!_]*.yaml")):
            if group == "model" or path.stem == "model_default":
                continue
            config, sizes = yaml.safe_load(path.read_bytes()), ["", ""]
            if slot.affects_inference:
                count, gflops = measure_size(settings | {group: config})
                sizes = [f"{count - base_count:+,}", f"{round(gflops - base_gflops, 2):+z.2f}"]
            keys = [key for key in flatten_mapping(config) if "_target_" not in key and key != "defaults"]
            key_list = ", ".join(f"`{key}`" for key in keys)
            sizes = [size.replace("-", "−") for size in sizes]
            yield [f"`{group}={path.stem}`", *read_title(path), key_list, *sizes]


def render_page(page: str) -> str:
    """Return `page` with everything after `MARKER` generated anew."""
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in generate_rows())
    return f"{page.partition(MARKER)[0]}{MARKER}\n{HEADER}{''.join(lines)}"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
