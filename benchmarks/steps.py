"""Where a training step's time goes, for each row of a train command:

python -m benchmarks.steps data=yolo data.root=DIR image_size=320
python -m benchmarks.steps --slots all sweep=benchmarks/sweeps/slots.yaml model=yolov7_tiny
python -m benchmarks.steps --slots bottleneck,downsampler sweep=benchmarks/sweeps/slots.yaml

`--slots` adds a row for each option of those config groups, including those of a `--config-dir`.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat

import pandas as pd
import torch

from rsablate.assembly.validation import check_variant
from rsablate.config.command import report_user_errors
from rsablate.config.command_line import parse_command_line
from rsablate.config.composition import ConfigComposer
from rsablate.config.settings import Settings
from rsablate.data.dataset import Dataset
from rsablate.data.views import load_views
from rsablate.errors import UserError, make_unknown_name_error
from rsablate.models.slots import get_slot_names
from rsablate.runs.job import Placement
from rsablate.runs.train import build_module
from rsablate.runs.variant import build_variant
from rsablate.studies.plan import make_plan
from rsablate.studies.request import build_request
from rsablate.training.hardware import configure_process, describe_device, find_device

WARM_UP_STEPS, TIMED_STEPS = 2, 5
# Overrides that keep an option from downloading weights.
OFFLINE_OVERRIDES = {"backbone=timm": ["backbone.pretrained=false"]}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slots", help="config groups, separated by commas, or all")
    flags, arguments = parser.parse_known_args(argv)
    command_line = parse_command_line("train", arguments)
    plan = make_plan(build_request(command_line))
    first_run = plan.rows[0][0].settings
    groups = get_slot_names() if flags.slots == "all" else flags.slots.split(",") if flags.slots else []
    options = list_other_options(command_line.composer, groups, first_run)
    device = find_device(first_run.device)
    configure_process(device, first_run.threads)
    print(f"{describe_device(device)}, {torch.get_num_threads()} threads, {first_run.precision}")
    rows = {}

    def time_rows(overrides: Sequence[str], prefix: str = "") -> None:
        plan = make_plan(build_request(parse_command_line("train", [*arguments, *overrides])))
        for name, (job, *_) in zip(plan.row_names, plan.rows, strict=True):
            label = prefix if prefix and len(plan.rows) == 1 else f"{prefix} {name}".strip()
            rows[label] = time_steps(job.settings, plan.datasets[job.settings.data], device)
            print(f"Timed {label}: {rows[label]['CPU ms']:.0f} ms of CPU", file=sys.stderr)

    time_rows([])
    for option in options:
        try:
            time_rows([option, *OFFLINE_OVERRIDES.get(option, [])], option)
        except UserError as error:
            print(f"Skipped {option}: {error}")
    table = pd.DataFrame.from_dict(rows, orient="index")
    table["CPU ratio"] = table["CPU ms"] / table["CPU ms"].iloc[0]
    print(table.round(dict.fromkeys(table, 1) | {"CPU ratio": 2}).to_string())


def list_other_options(composer: ConfigComposer, groups: Sequence[str], settings: Settings) -> list[str]:
    """Return an override for each option of `groups` that `settings` do not already select."""
    for group in groups:
        if group not in get_slot_names():
            raise make_unknown_name_error("slot", group, get_slot_names())
    return [
        f"{group}={option}"
        for group in groups
        for option in composer.list_options(group)
        if option != settings.choices[group]
    ]


def time_steps(settings: Settings, dataset: Dataset, device: torch.device) -> dict[str, float]:
    """Return the median wall time of each section of a step, and the step's CPU time in all threads.

    The CPU time excludes the time that other processes hold the core.
    """
    views = load_views(dataset, "train", settings.image_size)
    variant = build_variant(settings, dataset.class_names, views)
    capturable = not check_variant(variant.detector, variant.criterion, settings.image_size)
    module = build_module(settings, variant, views, Placement(str(device)))
    seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def time_section(part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds[part].append(time.perf_counter() - start)

    batches = chain.from_iterable(repeat(module.batches))
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        cpu_start = time.process_time()
        with time_section("augment ms"):
            images, targets = next(batches)
        with time_section("gradient ms"):
            module.captured.run(module.step.accumulate_gradient, images, *targets)
        with time_section("update ms"):
            module.captured.run(module.step.update_weights, module.rates[-1])
        seconds["CPU ms"].append(time.process_time() - cpu_start)

    medians = {part: 1000 * statistics.median(times[WARM_UP_STEPS:]) for part, times in seconds.items()}
    rate = 1000 * settings.batch_size / (sum(medians.values()) - medians["CPU ms"])
    return {"capturable": capturable, "boxes": int(targets.valid.sum()), "images/s": rate} | medians


if __name__ == "__main__":
    with report_user_errors():
        main(sys.argv[1:])
