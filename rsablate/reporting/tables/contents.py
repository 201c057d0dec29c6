"""The table order of a study's report, its main table, and its error, per-class and cost tables."""

from dataclasses import replace

from rsablate.reporting.analysis import Analysis
from rsablate.reporting.captions import (
    collect_caveats,
    format_confidence_caption,
    format_data_caption,
    format_demo_warning,
    format_setup_caption,
    format_spread_caption,
    format_throughput_caption,
)
from rsablate.reporting.document import BLANK, TICK, Column, Document, Table
from rsablate.reporting.labels import (
    METRIC_LABELS,
    format_key_label,
    format_option_label,
    format_setting_label,
    is_default_value,
    join_unique,
)
from rsablate.reporting.tables.columns import (
    build_class_columns,
    build_fps_column,
    build_gflops_column,
    build_metric_column,
    build_parameter_column,
    build_seed_count_column,
    build_subset_columns,
    build_variant_table,
)
from rsablate.reporting.tables.comparisons import build_difference_tables, build_effect_tables
from rsablate.reporting.tables.published import build_published_tables
from rsablate.reporting.variants import (
    DatasetGroup,
    Variant,
    get_axis_levels,
    get_variant_axes,
    list_variants,
)
from rsablate.runs.study import TableKind, format_config_value

_MAX_AXIS_COLUMNS = 4
_SIZE_NAMES = ("very_tiny", "tiny", "small", "medium", "large")
_TABLE_TITLES: dict[TableKind, str] = {
    "ablation": "Ablation",
    "comparison": "Comparison",
    "per_class": "AP50 per class",
    "models": "Models",
}


def build_document(analysis: Analysis) -> Document:
    """Return all tables of the study's report, starting with those that the console shows."""
    kind = analysis.study.table or _infer_table_kind(analysis)
    console_tables = [
        _build_main_table(analysis, kind),
        *build_difference_tables(analysis),
        *build_published_tables(analysis),
    ]
    detail_tables = [
        *build_effect_tables(analysis),
        _build_subset_table(analysis),
        _build_error_table(analysis),
    ]
    if kind != "per_class":
        detail_tables += [build_class_table(group) for group in analysis.groups]
    detail_tables.append(_build_cost_table(analysis))
    tables = console_tables + [table for table in detail_tables if table.columns]
    return Document(_format_title(analysis), analysis.study.command, tables, len(console_tables))


def build_class_table(group: DatasetGroup) -> Table:
    """Return the AP50 of each class for the variants of `group`."""
    caption = f"{format_data_caption([group])} Scores in %. {format_spread_caption(group.runs)}"
    return build_variant_table([group], _TABLE_TITLES["per_class"], caption, build_class_columns([group]))


def _format_title(analysis: Analysis) -> str:
    study = analysis.study
    if any(row.label for row in study.rows) or not study.axes:
        default_title = join_unique((variant.label for variant in analysis.variants), ", ")
    else:
        default_title = " × ".join(map(format_key_label, study.axes))
    title = study.title or study.sweep or default_title
    return f"{title} (demo data)" if format_demo_warning(analysis.runs) else title


def _infer_table_kind(analysis: Analysis) -> TableKind:
    axes = get_variant_axes(analysis.study)
    if {"model", "preset"} & set(axes):
        return "models"
    is_ablation = len(axes) > 1 and all(_is_binary_slot(analysis.variants, axis) for axis in axes)
    return "ablation" if is_ablation else "comparison"


def _is_binary_slot(variants: list[Variant], axis: str) -> bool:
    """Return whether `axis` is a slot that takes its default option and exactly one other."""
    levels = get_axis_levels(variants, axis)
    return len(levels) == 2 and is_default_value(axis, levels[0])


def _build_main_table(analysis: Analysis, kind: TableKind) -> Table:
    groups = analysis.groups
    columns = [build_seed_count_column(groups)]
    if kind == "per_class":
        columns += [
            *build_class_columns(groups),
            build_metric_column(groups, METRIC_LABELS["map50"], "map50"),
        ]
    else:
        columns += [
            *(build_metric_column(groups, label, metric) for metric, label in METRIC_LABELS.items()),
            *build_subset_columns(groups, ["map50"]),
            build_parameter_column(groups, "Params (M)", scale=1e-6, digits=3),
            build_gflops_column(groups),
            build_fps_column(groups, "FPS", analysis.throughput.fps),
        ]
    caption = f"{format_setup_caption(analysis)} {format_throughput_caption(analysis)}".strip()
    table = build_variant_table(
        groups, _TABLE_TITLES[kind], caption, columns, _build_label_columns(analysis, kind)
    )
    return replace(table, notes=collect_caveats(analysis))


def _build_label_columns(analysis: Analysis, kind: TableKind) -> list[Column]:
    variants, axes = list_variants(analysis.groups), get_variant_axes(analysis.study)
    needs_names = not axes or any(variant.row.label for variant in variants)
    heading = "Variant" if kind in ("ablation", "comparison") else "Model"
    name_column = Column(heading, [variant.label for variant in variants], "left")
    if kind == "ablation":
        tick_columns = [column for axis in axes for column in _build_tick_columns(variants, axis)]
        return [name_column, *tick_columns] if needs_names or not tick_columns else tick_columns
    if needs_names or len(axes) > _MAX_AXIS_COLUMNS:
        return [name_column]
    return [_build_axis_column(variants, axis) for axis in axes]


def _build_tick_columns(variants: list[Variant], axis: str) -> list[Column]:
    """Return one column per non-reference level of `axis`, ticked in the rows that have that level."""
    values = [format_config_value(variant.get_axis_value(axis)) for variant in variants]
    return [
        Column(
            format_setting_label(axis, level),
            [TICK if value == level else BLANK for value in values],
            "center",
        )
        for level in get_axis_levels(variants, axis)[1:]
        if level != format_config_value(None)
    ]


def _build_axis_column(variants: list[Variant], axis: str) -> Column:
    cells = [
        format_option_label(axis, variant.row.values[axis]) if axis in variant.row.values else BLANK
        for variant in variants
    ]
    return Column(format_key_label(axis), cells, "left")


def _build_subset_table(analysis: Analysis) -> Table:
    groups = analysis.groups
    caption = (
        f"{format_data_caption(groups)} Each subset's images are scored on their own, over the classes that "
        f"they contain. Scores in %. {format_spread_caption(analysis.runs)}"
    )
    return build_variant_table(groups, "Subsets", caption, build_subset_columns(groups, ["map50", "map"]))


def _describe_size_bins(sides: list[float]) -> str:
    """Two `sides` give COCO's three bins, and three or four give those of AI-TOD."""
    if len(sides) == 2:
        return f"under {sides[0]:g}² px are small and over {sides[1]:g}² px large"
    names = [name.replace("_", " ") for name in _SIZE_NAMES[: len(sides) + 1]]
    bins = [f"under {side:g}² px {name}" for side, name in zip(sides, names[:-1], strict=False)]
    return f"{', '.join(bins).replace(' px ', ' px are ', 1)} and the rest {names[-1]}"


def _build_error_table(analysis: Analysis) -> Table:
    groups = analysis.groups
    columns = [
        build_metric_column(groups, "Misses", "misses", scale=1, select_best=min),
        build_metric_column(groups, "False alarms", "false_alarms", scale=1, select_best=min),
        *(build_metric_column(groups, f"AP {size.replace('_', ' ')}", f"map_{size}") for size in _SIZE_NAMES),
    ]
    size_bins = join_unique(
        _describe_size_bins(sides) for run in analysis.runs if (sides := run.protocol.get("size_bins"))
    )
    caption = (
        f"{format_data_caption(groups)} Misses and false alarms are counts at IoU 0.5. "
        f"{format_confidence_caption('They', analysis.runs)} AP is AP50:95 in %; in the original images, "
        f"boxes {size_bins}. {format_spread_caption(analysis.runs)}"
    )
    return build_variant_table(groups, "Errors and object sizes", caption, columns)


def _build_cost_table(analysis: Analysis) -> Table:
    groups, throughput = analysis.groups, analysis.throughput
    columns = [
        build_parameter_column(groups, "Parameters", scale=1, digits=0),
        build_gflops_column(groups),
        build_fps_column(groups, "FPS", throughput.fps),
        build_fps_column(groups, "FPS with NMS", throughput.fps_with_nms),
    ]
    image_sizes = join_unique(run.settings.get("image_size") for run in analysis.runs)
    caption = f"One image of {image_sizes} px. {format_throughput_caption(analysis)}".strip()
    return build_variant_table(groups, "Cost", caption, columns)
