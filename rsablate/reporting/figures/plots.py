"""The plots in a report's figures/ directory. They contain no dataset imagery."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from rsablate.files import compute_digest
from rsablate.models.slots import SLOTS
from rsablate.reporting.captions import format_confidence_caption
from rsablate.reporting.figures.selection import CaptionedFigure, Selection
from rsablate.reporting.figures.style import (
    COLORS,
    COLUMN_WIDTH,
    PAGE_WIDTH,
    add_legend,
    create_column_figure,
    get_line_style,
    get_marker_style,
    wrap_label,
)
from rsablate.reporting.labels import METRIC_LABELS, is_default_value
from rsablate.reporting.runs import Run
from rsablate.reporting.statistics import compute_mean_and_sd, compute_paired_differences
from rsablate.reporting.variants import Variant, partition_by_key

_MAX_DIFFERENCE_ROWS = 24
_VERDICT_COLORS = {"better": COLORS[1], "worse": COLORS[2]}
_BAND_CAPTION = "Lines are means over seeds; bands span the seeds."
# The top-level settings that define the training loss, besides `model.loss` and the model's own head.
_LOSS_KEYS = {name for name, slot in SLOTS.items() if not slot.affects_inference} | {"head", "levels"}
_LOSS_DOTTED_KEYS = ("model._target_", "model.loss.", "recipe.small_box_side")
# The largest class counts whose confusion matrix fits its cell labels in one column, and on one page.
_MAX_CLASSES_PER_COLUMN = 11
_MAX_CLASSES_PER_PAGE = 30


def draw_differences(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield a forest plot of the differences from the baseline, if any variant shares a seed with it."""
    analysis, baseline = selection.analysis, selection.group.baseline
    estimates = {
        variant: estimate
        for variant in selection.select_top_variants(_MAX_DIFFERENCE_ROWS)
        if (estimate := analysis.differences.get(variant))
    }
    if not estimates:
        return
    labels = [wrap_label(variant.label, 22) for variant in estimates]
    row_height = 0.1 + 0.12 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((COLUMN_WIDTH, 0.7 + row_height * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="0.5", linewidth=0.6)
    baseline_scores = baseline.get_scores(analysis.metric)
    for index, (variant, estimate) in enumerate(estimates.items()):
        color = _VERDICT_COLORS.get(estimate.verdict, "0.25")
        differences = compute_paired_differences(variant.get_scores(analysis.metric), baseline_scores)
        axes.plot(100 * np.array(differences), [index] * len(differences), "|", color="0.55", markersize=7)
        if estimate.low is not None and estimate.high is not None:
            axes.plot([100 * estimate.low, 100 * estimate.high], [index] * 2, color=color)
        is_significant = estimate.verdict in _VERDICT_COLORS
        axes.plot(
            100 * estimate.mean, index, "o", color=color, fillstyle="full" if is_significant else "none"
        )
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(wrap_label(f"Δ {METRIC_LABELS[analysis.metric]} from {baseline.label} (points)", 34))
    caption = (
        f"Difference from {baseline.label}: the mean, its corrected 95% interval, and a tick for each seed. "
        "Filled marks beat seed noise; one seed gives no interval."
    )
    yield CaptionedFigure(
        "figures/differences", figure, caption + selection.describe_truncation(_MAX_DIFFERENCE_ROWS)
    )


def draw_accuracy_against_cost(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield the metric against parameter count and GFLOPs, if at least two variants have a score."""
    metric = selection.analysis.metric
    variants = [variant for variant in selection.select_top_variants() if variant.get_scores(metric)]
    if len(variants) < 2:
        return
    labels = [variant.label for variant in variants]
    figure = create_column_figure(labels)
    costs_by_label = {
        "Parameters (M)": [variant.runs[0].params / 1e6 for variant in variants],
        "GFLOPs": [variant.runs[0].gflops for variant in variants],
    }
    scores = [
        compute_mean_and_sd([100 * score for score in variant.get_scores(metric).values()])
        for variant in variants
    ]
    for (axis_label, costs), axes in zip(
        costs_by_label.items(), figure.subplots(1, 2, sharey=True), strict=True
    ):
        handles = [
            axes.errorbar(cost, mean, sd, elinewidth=0.7, **get_marker_style(index))[0]
            for index, (cost, (mean, sd)) in enumerate(zip(costs, scores, strict=True))
        ]
        axes.set_xlabel(axis_label)
        axes.margins(x=0.12)
        if max(costs) > 10 * min(costs):
            axes.set_xscale("log")
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        else:
            axes.locator_params("x", nbins=3)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    figure.axes[0].set_ylabel(f"{METRIC_LABELS[metric]} (%)")
    add_legend(figure, handles, labels)
    caption = "Accuracy against cost. Bars are one standard deviation over seeds."
    yield CaptionedFigure("figures/accuracy_against_cost", figure, caption + selection.describe_truncation())


def draw_learning_curves(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield the validation mAP50 against the epoch, above one panel for each distinct training loss."""
    variants = selection.select_top_variants()
    curves = {variant: [run.read_learning_curve() for run in variant.runs] for variant in variants}
    # A dataset with only train and test splits has no validation scores.
    has_validation = any(
        "val_map50" in curve and curve["val_map50"].notna().any() for curve in chain(*curves.values())
    )
    loss_groups = partition_by_key(variants, _hash_loss_definition)
    column_count = 2 if len(loss_groups) > 2 else 1
    row_count = has_validation + math.ceil(len(loss_groups) / column_count)
    labels = [variant.label for variant in variants]
    figure = create_column_figure(labels, 0.5 + (1.4 if row_count < 3 else 1.1) * row_count)
    grid = figure.add_gridspec(row_count, column_count)
    handles = {}

    def draw_panel(position: SubplotSpec, members: list[Variant], key: str, scale: float = 1) -> Axes:
        axes = figure.add_subplot(position, sharex=next(iter(figure.axes), None))
        for variant in members:
            values = _align_epochs(curves[variant], key) * scale
            handles[variant] = _draw_mean_and_range(axes, values, variants.index(variant))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
        return axes

    if has_validation:
        draw_panel(grid[0, :], variants, "val_map50", 100).set_ylabel("Validation\nmAP50 (%)")
    for index, members in enumerate(loss_groups):
        axes = draw_panel(grid[has_validation * column_count + index], members, "loss")
        if index % column_count == 0:
            axes.set_ylabel("Training loss")
    for axes in figure.axes[-column_count:]:
        axes.set_xlabel("Epoch")
    add_legend(figure, [handles[variant] for variant in variants], labels)
    remark = " Rows that minimise different losses have separate axes." if len(loss_groups) > 1 else ""
    caption = f"Learning curves. {_BAND_CAPTION}{remark}"
    yield CaptionedFigure("figures/learning_curves", figure, caption + selection.describe_truncation())


def draw_pr_curves(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield the precision-recall curves at IoU 0.5, averaged over classes."""
    variants = selection.select_top_variants()
    labels = [variant.label for variant in variants]
    figure = create_column_figure(labels, 2.4)
    axes = figure.subplots()
    handles = [
        _draw_mean_and_range(axes, pd.concat(map(_read_mean_precision, variant.runs), axis=1), index)
        for index, variant in enumerate(variants)
    ]
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    add_legend(figure, handles, labels)
    caption = f"Precision against recall at IoU 0.5, averaged over classes. {_BAND_CAPTION}"
    yield CaptionedFigure("figures/pr_curves", figure, caption + selection.describe_truncation())


def draw_confusion_matrices(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield the confusion matrices of the baseline and of the best other variant, where they exist."""
    roles = ["baseline", "variant"] if selection.group.baseline.runs else ["variant"]
    for role, variant in zip(roles, selection.ranked_variants, strict=False):
        caption = (
            f"Confusion matrix of {variant.label}, in % of each row, with seeds pooled. The background "
            "column holds misses and the background row false alarms. "
            f"{format_confidence_caption('Detections', variant.runs)}"
        )
        yield CaptionedFigure(f"figures/confusion_{role}", _draw_confusion_matrix(variant), caption)


def _hash_loss_definition(variant: Variant) -> str:
    """Return a digest that is equal for variants whose training losses are the same function."""
    return compute_digest(
        {
            key: value
            for key, value in variant.runs[0].conditions.items()
            if (key.partition(".")[0] in _LOSS_KEYS or key.startswith(_LOSS_DOTTED_KEYS))
            and value not in (None, {})
            and not is_default_value(key, value)
        }
    )


def _align_epochs(curves: list[pd.DataFrame], key: str) -> pd.DataFrame:
    """Return `key` with one column per seed, interpolated because seeds validate at different epochs."""
    values = pd.concat([curve[key].astype(float) for curve in curves], axis=1).sort_index().dropna(how="all")
    return values.interpolate("index", limit_area="inside").dropna()


def _read_mean_precision(run: Run) -> pd.Series:
    """Return the mean precision over the classes that have a curve, indexed by recall."""
    precision = np.mean([curve for curve in run.read_diagnostics()["pr_curves"].values() if curve], axis=0)
    return pd.Series(precision, np.linspace(0, 1, len(precision)))


def _draw_mean_and_range(axes: Axes, values: pd.DataFrame, series_index: int) -> Line2D:
    """Draw the mean of the columns of `values`, one per seed, with a band from minimum to maximum."""
    style = get_line_style(series_index)
    axes.fill_between(
        values.index, values.min(axis=1), values.max(axis=1), color=style["color"], alpha=0.15, lw=0
    )
    return axes.plot(values.mean(axis=1), marker="o" if len(values) == 1 else None, **style)[0]


def _draw_confusion_matrix(variant: Variant) -> Figure:
    diagnostics = [run.read_diagnostics() for run in variant.runs]
    counts = np.sum([record["confusion"] for record in diagnostics], axis=0)
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    class_names = diagnostics[0]["class_names"]
    labels = [wrap_label(name, 26).replace("\n", " ") for name in [*class_names, "background"]]

    side = COLUMN_WIDTH if len(class_names) <= _MAX_CLASSES_PER_COLUMN else PAGE_WIDTH
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(labels))
    # PDF viewers interpolate a raster image, whereas a mesh stays sharp.
    axes.pcolormesh(positions, positions, percentages, cmap="Blues", vmin=0, vmax=100)
    font_size = min(8, 360 / len(labels))
    axes.set_xticks(positions, labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=font_size)
    axes.set_yticks(positions, labels, fontsize=font_size)
    axes.set(
        xlabel="Predicted", ylabel="True", title=wrap_label(variant.label, 36), ylim=(len(labels) - 0.5, -0.5)
    )
    axes.spines[:].set_visible(True)
    if len(class_names) <= _MAX_CLASSES_PER_PAGE:
        for (row, column), percentage in np.ndenumerate(percentages):
            if percentage >= 0.5:
                text, color = f"{percentage:.0f}", "white" if percentage > 55 else "black"
                axes.text(column, row, text, ha="center", va="center", color=color, size=7, in_layout=False)
    return figure
