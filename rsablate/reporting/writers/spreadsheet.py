"""table.csv: one record per variant, with unrounded numbers, for programs and spreadsheets."""

from pathlib import Path
from typing import Any

import pandas as pd

from rsablate.reporting.analysis import Analysis
from rsablate.reporting.labels import join_unique
from rsablate.reporting.statistics import compute_mean_and_sd
from rsablate.reporting.tables.published import (
    describe_class_mismatch,
    find_publication,
    get_published_values,
)
from rsablate.reporting.variants import DatasetGroup, Variant, list_class_names
from rsablate.runs.result import REQUIRED_METRICS
from rsablate.runs.study import format_config_value

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, analysis: Analysis) -> None:
    """Write the variants of `analysis` to `path`. Scores are fractions."""
    metrics = dict.fromkeys([*REQUIRED_METRICS, *(name for run in analysis.runs for name in run.metrics)])
    class_names = list_class_names(analysis.groups)
    records = [
        _get_label_fields(analysis, group, variant)
        | _summarize_scores({metric: list(variant.get_scores(metric).values()) for metric in metrics})
        | _get_cost_fields(analysis, variant)
        | _get_difference_fields(analysis, group, variant)
        | _get_published_fields(analysis, variant)
        | _summarize_scores({f"ap50_{name}": variant.get_class_scores(name) for name in class_names})
        for group in analysis.groups
        for variant in group.variants
    ]
    escaped_records = [{key: escape_formula(value) for key, value in record.items()} for record in records]
    # With dtype=object, an integer column with a missing value is not converted to float.
    write_frame(path, pd.DataFrame(escaped_records, dtype=object))


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    """Write `frame` as CSV without its index. Non-ASCII text adds the byte-order mark that Excel needs."""
    text = frame.to_csv(index=False, lineterminator="\n")
    path.write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig", newline="\n")


def escape_formula(value: Any) -> Any:
    """Return a string, list or bool as one line that a spreadsheet does not evaluate; others unchanged."""
    if isinstance(value, str | list | bool):
        text = " ".join(format_config_value(value).splitlines())
        return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text
    return value


def _get_label_fields(analysis: Analysis, group: DatasetGroup, variant: Variant) -> dict[str, Any]:
    return {
        "label": variant.label,
        **{axis: variant.get_axis_value(axis) for axis in analysis.study.axes},
        "dataset": group.name,
        "n": len(variant.runs),
        "seeds": " ".join(str(run.seed) for run in variant.runs),
        "status": ", ".join(dict.fromkeys(missing.status for missing in variant.missing)) or "finished",
        "cause": "; ".join(f"seed {missing.seed}: {missing.cause}" for missing in variant.missing),
    } | _get_absent_class_field(analysis, variant)


def _get_absent_class_field(analysis: Analysis, variant: Variant) -> dict[str, str]:
    names = join_unique((name for run in variant.runs for name in run.absent_classes), ", ")
    return {"absent_classes": names} if any(run.absent_classes for run in analysis.runs) else {}


def _summarize_scores(scores: dict[str, list[float]]) -> dict[str, float | None]:
    return {
        f"{name}_{statistic}": value
        for name, values in scores.items()
        for statistic, value in zip(("mean", "sd"), compute_mean_and_sd(values), strict=True)
    }


def _get_cost_fields(analysis: Analysis, variant: Variant) -> dict[str, Any]:
    run = variant.runs[0] if variant.runs else None
    throughput = analysis.throughput
    speeds = {}
    for name, rounds in (("fps", throughput.fps), ("fps_with_nms", throughput.fps_with_nms)):
        speeds[name], sd = compute_mean_and_sd(rounds.get(variant, []))
        if throughput.round_count > 1:
            speeds[f"{name}_sd"] = sd
    return {
        "params": run and run.params,
        "gflops": run and run.gflops,
        **speeds,
        "fps_device": throughput.device if variant in throughput.fps else None,
        "pretrained_share": run and run.pretrained_share,
    }


def _get_difference_fields(analysis: Analysis, group: DatasetGroup, variant: Variant) -> dict[str, Any]:
    estimate = analysis.differences.get(variant)
    verdict = estimate.verdict if estimate else "no verdict"
    name = f"{analysis.metric}_difference"
    return {
        name: estimate and estimate.mean,
        f"{name}_low": estimate and estimate.low,
        f"{name}_high": estimate and estimate.high,
        "verdict": "baseline" if variant is group.baseline else verdict,
        "seeds_needed": estimate and estimate.required_seed_count,
    }


def _get_published_fields(analysis: Analysis, variant: Variant) -> dict[str, Any]:
    """Return the published values, with percentages converted to fractions."""
    table_name = analysis.study.published
    suffix = "_change" if table_name and find_publication(table_name).is_relative else ""
    mismatch = describe_class_mismatch(table_name, variant)
    return ({"published_warning": mismatch} if mismatch else {}) | {
        f"published_{name}{suffix}": value if name in ("params", "gflops", "fps") else round(value / 100, 6)
        for name, value in get_published_values(table_name, variant).items()
    }
