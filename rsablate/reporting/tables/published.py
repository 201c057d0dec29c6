"""The results published by Kuang et al. and Cheng et al., and the table that compares a study with them.

published.csv holds the values as printed in the papers, so its scores are percentages.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from statistics import fmean

from rsablate.errors import make_unknown_name_error
from rsablate.reporting.analysis import Analysis
from rsablate.reporting.document import BLANK, Column, Table, format_signed
from rsablate.reporting.labels import METRIC_LABELS, format_detector_label
from rsablate.reporting.tables.columns import build_variant_table
from rsablate.reporting.variants import DatasetGroup, Variant, list_variants

_KUANG = "Kuang et al. 2025, Science Technology and Engineering 25(20)"
_CHENG = "Cheng et al. 2024, Radio Engineering 54(5)"
_CHENG_REMARK = (
    "The paper's text gives YOLOv8n's figures and each row's change, added here. Its mAP is read as mAP50. "
    "Its 8.9 GFLOPs is that of an unfused 80-class model."
)
# The config groups whose options a run must share with a published row.
_MATCHED_GROUPS = ("data", "model", "attention", "neck", "upsampler", "box_loss")
_CLASS_COUNTS = {"rsod": 4, "nwpu": 10, "dior": 20}


@dataclass(frozen=True)
class Publication:
    """The source of one published table."""

    citation: str
    remark: str = ""
    is_relative: bool = False  # whether the values are differences from the unmodified model


PUBLICATIONS = {
    "kuang_table1": Publication(
        f"{_KUANG}, Table 1", "The published FPS changes with the box loss, which cannot affect inference."
    ),
    "kuang_table2": Publication(f"{_KUANG}, Table 2", "The paper does not state YOLOv8's scale."),
    "kuang_table3": Publication(
        f"{_KUANG}, Table 3",
        "The published count for SMCA is too low for the module described; CBAM's fits a 49×49 kernel.",
    ),
    "kuang_table4": Publication(f"{_KUANG}, Table 4"),
    "kuang_table5": Publication(
        f"{_KUANG}, Table 5", "The paper does not state the scale of YOLOv5 or YOLOv8."
    ),
    "cheng_table1": Publication(f"{_CHENG}, text on Table 1", _CHENG_REMARK),
    "cheng_table2": Publication(
        f"{_CHENG}, text on Table 1", f"{_CHENG_REMARK} It gives no figures for the other models of Table 2."
    ),
    "cheng_table3": Publication(
        f"{_CHENG}, text on Table 3",
        "It gives only changes over YOLOv8n. Its mAP is read as mAP50.",
        is_relative=True,
    ),
}


@dataclass(frozen=True)
class _Quantity:
    """A column of published.csv, with the getter of a variant's measurements in the same unit."""

    heading: str
    get_values: Callable[[Variant], list[float]]
    digits: int = 1


def find_publication(table_name: str) -> Publication:
    """Return the source of `table_name`, such as `kuang_table1`. Raise UserError for an unknown name."""
    if table_name not in PUBLICATIONS:
        raise make_unknown_name_error("published table", table_name, PUBLICATIONS)
    return PUBLICATIONS[table_name]


def get_published_values(table_name: str | None, variant: Variant) -> dict[str, float]:
    """Return the values in `table_name` for the detector and dataset of `variant`; empty if it has none."""
    if not variant.runs:
        return {}
    run = variant.runs[0]
    other_options = {key: value for key, value in run.options.items() if key not in _MATCHED_GROUPS}
    if format_detector_label(other_options) or run.settings.get("attention_in_block"):
        return {}
    return _load_published_values().get((table_name, *map(run.options.get, _MATCHED_GROUPS)), {})


def describe_class_mismatch(table_name: str | None, variant: Variant) -> str | None:
    """Return a warning if the means of `variant` cover other classes than its values in `table_name` do."""
    if not get_published_values(table_name, variant):
        return None
    run = variant.runs[0]
    count, published_count = run.scored_class_count, _CLASS_COUNTS[run.options["data"]]
    if count == published_count:
        return None
    return (
        f"Not comparable: our mean is over {count} {'class' if count == 1 else 'classes'}, and the published "
        f"one over {published_count}."
    )


def build_published_tables(analysis: Analysis) -> list[Table]:
    """Return the table of measured and published values, or no table if no variant has a published row."""
    table_name = analysis.study.published
    if table_name is None:
        return []
    publication = find_publication(table_name)
    groups = [
        group
        for group in analysis.groups
        if any(get_published_values(table_name, variant) for variant in group.variants)
    ]
    if not groups:
        return []
    published_rows = [get_published_values(table_name, variant) for variant in list_variants(groups)]
    mismatches = [describe_class_mismatch(table_name, variant) for variant in list_variants(groups)]
    is_relative = publication.is_relative
    columns = []
    for key in dict.fromkeys(key for row in published_rows for key in row):
        quantity = _get_quantity(analysis, key)
        heading = f"Δ {quantity.heading}" if is_relative else quantity.heading
        measured_cells = [
            _format_cell(
                _compute_measured_value(quantity, group, variant, is_relative), quantity.digits, is_relative
            )
            for group in groups
            for variant in group.variants
        ]
        if key in METRIC_LABELS:
            measured_cells = [
                f"{cell}*" if mismatch and cell != BLANK else cell
                for cell, mismatch in zip(measured_cells, mismatches, strict=True)
            ]
        published_cells = [_format_cell(row.get(key), quantity.digits, is_relative) for row in published_rows]
        columns += [
            Column(f"{heading} ours", measured_cells),
            Column(f"{heading} published", published_cells, joined=True),
        ]
    datasets = " and ".join(group.name for group in groups)
    caption = (
        f"Ours are means over seeds on {datasets}. Published figures are from {publication.citation}, and "
        "were not measured here. They are single runs, on the paper's own split and GPU, so compare the gaps "
        f"between rows rather than the levels. {publication.remark}"
    )
    table = build_variant_table(groups, "Ours beside the published figures", caption.strip(), columns)
    return [replace(table, notes=[f"* {mismatch}" for mismatch in dict.fromkeys(mismatches) if mismatch])]


@cache
def _load_published_values() -> dict[tuple[str | None, ...], dict[str, float]]:
    values = {}
    for record in csv.DictReader(
        files(__package__).joinpath("published.csv").read_text("utf-8").splitlines()
    ):
        key = tuple(record.pop(column) for column in ("table", *_MATCHED_GROUPS))
        values[key] = {quantity: float(value) for quantity, value in record.items() if value}
    return values


def _get_quantity(analysis: Analysis, key: str) -> _Quantity:
    if key.startswith("ap50_"):
        name = key.removeprefix("ap50_")
        return _Quantity(name, lambda variant: [100 * score for score in variant.get_class_scores(name)])
    if key in METRIC_LABELS:
        return _Quantity(
            METRIC_LABELS[key], lambda variant: [100 * score for score in variant.get_scores(key).values()]
        )
    fps = analysis.throughput.fps
    return {
        "params": _Quantity("Parameters", lambda variant: [run.params for run in variant.runs], digits=0),
        "gflops": _Quantity("GFLOPs", lambda variant: [run.gflops for run in variant.runs]),
        "fps": _Quantity("FPS", lambda variant: fps.get(variant, [])),
    }[key]


def _compute_measured_value(
    quantity: _Quantity, group: DatasetGroup, variant: Variant, is_relative: bool
) -> float | None:
    """Return the mean over seeds; if `is_relative`, minus that of the group's unmodified model."""
    values = quantity.get_values(variant)
    if not values:
        return None
    if not is_relative:
        return fmean(values)
    unmodified_label = format_detector_label({"model": variant.runs[0].options.get("model")})
    reference = next(
        (
            other
            for other in group.finished_variants
            if format_detector_label(other.runs[0].options) == unmodified_label
        ),
        variant,
    )
    reference_values = quantity.get_values(reference)
    return fmean(values) - fmean(reference_values) if reference is not variant and reference_values else None


def _format_cell(value: float | None, digits: int, is_relative: bool) -> str:
    if value is None:
        return BLANK
    return format_signed(value, digits) if is_relative else f"{value:,.{digits}f}"
