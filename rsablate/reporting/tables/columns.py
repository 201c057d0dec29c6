"""Builders for tables with one row per variant, in one block per dataset group."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate

from rsablate.reporting.document import BLANK, Column, Table
from rsablate.reporting.labels import METRIC_LABELS
from rsablate.reporting.statistics import compute_mean_and_sd
from rsablate.reporting.variants import DatasetGroup, Variant, list_class_names, list_variants

SelectBest = Callable[[Sequence[float]], float]  # `max` or `min`


def build_variant_table(
    groups: Sequence[DatasetGroup],
    title: str,
    caption: str,
    columns: Sequence[Column],
    labels: Sequence[Column] = (),
) -> Table:
    """Return a table of all variants of `groups`, without the `columns` that are blank in every row.

    `labels` identify the rows, and default to the variants' labels. Several groups add a Dataset column.
    """
    dataset_column = Column("Dataset", [group.name for group in groups for _ in group.variants], "left")
    labels = labels or [Column("Variant", [variant.label for variant in list_variants(groups)], "left")]
    return Table(
        title,
        caption,
        [dataset_column, *labels] if len(groups) > 1 else list(labels),
        drop_blank_columns(columns),
        compute_block_starts([len(group.variants) for group in groups]),
    )


def drop_blank_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the `columns` that have a value in at least one row."""
    return [column for column in columns if set(column.cells) != {BLANK}]


def compute_block_starts(row_counts: Sequence[int]) -> list[int]:
    """Return the first row index of every block after the first, given each block's row count."""
    return list(accumulate(row_counts[:-1]))


def build_metric_column(
    groups: Sequence[DatasetGroup],
    heading: str,
    metric: str,
    scale: float = 100,
    select_best: SelectBest = max,
) -> Column:
    """Return the mean ± standard deviation of `metric` times `scale`, with each group's best in bold."""
    return _build_number_column(
        groups, heading, lambda variant: variant.get_scores(metric).values(), scale, select_best=select_best
    )


def build_class_columns(groups: Sequence[DatasetGroup]) -> list[Column]:
    """Return one column per class, with its AP50 in percent."""
    return [
        _build_number_column(groups, name, partial(Variant.get_class_scores, class_name=name), scale=100)
        for name in list_class_names(groups)
    ]


def build_subset_columns(groups: Sequence[DatasetGroup], metrics: Sequence[str]) -> list[Column]:
    """Return a column for each of `metrics` on each named subset of the scored split."""
    subsets = dict.fromkeys(
        name for group in groups for run in group.runs for name in run.protocol.get("subsets", [])
    )
    return [
        build_metric_column(groups, f"{METRIC_LABELS[metric]} {subset}", f"{metric}@{subset}")
        for subset in subsets
        for metric in metrics
    ]


def build_fps_column(groups: Sequence[DatasetGroup], heading: str, fps: dict[Variant, list[float]]) -> Column:
    """Return the mean ± standard deviation of the rounds in `fps`, blank for the variants that it lacks."""
    return _build_number_column(groups, heading, lambda variant: fps.get(variant, []))


def build_gflops_column(groups: Sequence[DatasetGroup]) -> Column:
    """Return the GFLOPs per image, with each group's lowest in bold."""
    return _build_number_column(
        groups, "GFLOPs", lambda variant: [run.gflops for run in variant.runs[:1]], digits=2, select_best=min
    )


def build_parameter_column(groups: Sequence[DatasetGroup], heading: str, scale: float, digits: int) -> Column:
    """Return the parameter count times `scale` with `digits` decimals, with each group's lowest in bold."""
    return _build_number_column(
        groups,
        heading,
        lambda variant: [run.params for run in variant.runs[:1]],
        scale,
        digits,
        select_best=min,
    )


def build_seed_count_column(groups: Sequence[DatasetGroup]) -> Column:
    """Return the number of averaged runs, followed by any missing ones: `3`, `2 (1 failed)`."""
    cells = []
    for variant in list_variants(groups):
        status_counts = Counter(missing.status for missing in variant.missing)
        missing = ", ".join(f"{count} {status}" for status, count in status_counts.items())
        cells.append(f"{len(variant.runs)} ({missing})" if missing else str(len(variant.runs)))
    return Column("n", cells)


def _build_number_column(
    groups: Sequence[DatasetGroup],
    heading: str,
    get_values: Callable[[Variant], Collection[float]],
    scale: float = 1,
    digits: int = 1,
    select_best: SelectBest = max,
) -> Column:
    cells: list[str] = []
    bold_indices = []
    for group in groups:
        rounded_means = {}
        for variant in group.variants:
            mean, sd = compute_mean_and_sd([value * scale for value in get_values(variant)])
            if mean is not None:
                rounded_means[len(cells)] = round(mean, digits)
            cells.append(
                " ± ".join(f"{value:,.{digits}f}" for value in (mean, sd) if value is not None) or BLANK
            )
        # Means that are equal after rounding tie. If all of them tie, none is bold.
        if len(set(rounded_means.values())) > 1:
            best_mean = select_best(list(rounded_means.values()))
            bold_indices += [index for index, mean in rounded_means.items() if mean == best_mean]
    return Column(heading, cells, bold=bold_indices)
