"""Print a variant's layers, slots, parameters and GFLOPs."""

import json
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

from rsablate.config.command import run_command
from rsablate.errors import UserError
from rsablate.models.slots import SECOND_KEY, get_stages_keys
from rsablate.output_directories import create_output_directory

KEY_WIDTH, LINE_WIDTH = 20, 110
USAGE = """\
Print a variant's layers, slots, parameters and GFLOPs, and check it as training would. No data is needed.

  python -m rsablate.describe model=yolov7_tiny attention=se num_classes=4
  python -m rsablate.describe preset=ema_slim_yolo image_size=800 json=true
  python -m rsablate.describe --config-dir my_modules attention=mine

It takes the keys of the train command, and:
  num_classes   80 by default; it is not read from the data
  image_size    640 by default
  out=DIR       also draw the network, as network.svg and network.pdf in that directory
  json=true     print one JSON object and nothing else
"""


def print_description(config: dict[str, Any]) -> None:
    settings = _validate_config(config)
    from rsablate.assembly.description import describe_variant

    description = describe_variant(settings)
    if config["out"] is not None:
        description["figures"] = _save_figures(description, Path(str(config["out"])).expanduser())
    print(json.dumps(description) if config["json"] else _format_description(description))


def _save_figures(description: dict[str, Any], directory: Path) -> list[str]:
    from rsablate.reporting.figures.network import save_network_figure

    try:
        return list(map(str, save_network_figure(description, create_output_directory(directory))))
    except OSError as error:
        raise UserError(f"out={directory}: the figure cannot be written: {error}") from error


def _validate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` validated and normalised as by the train command, except for the unused `data`."""
    from pydantic import ConfigDict, Field

    from rsablate.config.settings import Experiment

    class DescribeSettings(Experiment):
        model_config = ConfigDict(extra="ignore")

        data: Any
        num_classes: int = Field(gt=0, strict=True)

    return config | DescribeSettings.model_validate(config).model_dump()


def _format_description(description: dict[str, Any]) -> str:
    rows = [("", "stage", "slot", "layer", "type", "params", "output")]
    for layer in description["layers"]:
        outputs = " ".join("x".join(map(str, shape)) for shape in layer["outputs"])
        type_name = " + ".join([layer["type"], *(option for _, option in layer["contains"])])
        has_other_levels = layer["slot"] == "head" and layer["levels"] != description["base_levels"]
        labels = (
            "*" * (layer["changed"] or has_other_levels),
            layer["stage"],
            layer["slot"],
            layer["name"],
            type_name,
        )
        rows.append((*labels, f"{layer['params']:,}", outputs))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([*map(str.ljust, labels, widths), params.rjust(widths[-2]), outputs])
        for *labels, params, outputs in rows
    ]
    if widths[0]:
        table.append("* differs from the base model")
    stage_names = [
        fill(
            ", ".join(names) or "none",
            LINE_WIDTH,
            initial_indent=f"{key:{KEY_WIDTH}}",
            subsequent_indent=" " * KEY_WIDTH,
        )
        for key, names in description["stage_names"].items()
    ]
    placement_keys = (*get_stages_keys(), "attention_in_block")
    second = description[SECOND_KEY]
    summary = {
        **{name: option for name, option in description["slots"].items() if option != "model_default"},
        **{key: description[key] for key in placement_keys if description[key]},
        **{f"{SECOND_KEY}.{key}": second[key] for key in placement_keys if second.get(key)},
        **{key: description[key] for key in ("levels", "num_classes", "image_size")},
        "params": f"{description['params']:,} ({description['fused_params']:,} fused)",
        "gflops": f"{description['gflops']:.3f}",
        "CUDA graph": "; ".join(description["capture_blockers"]) or "nothing found that prevents capture",
        **({"figures": ", ".join(description["figures"])} if "figures" in description else {}),
    }
    settings = [f"{key:{KEY_WIDTH - 1}} {value}" for key, value in summary.items()]
    return "\n".join([*table, "", "Stage names that each key accepts:", *stage_names, "", *settings])


def main(argv: Sequence[str] | None = None) -> None:
    run_command("describe", USAGE, print_description, argv)


if __name__ == "__main__":
    main()
