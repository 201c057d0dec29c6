"""Tables of estimates: differences from the baseline, and the effects of a grid."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rsablate.reporting.analysis import Analysis
from rsablate.reporting.captions import format_class_coverage_caption, format_demo_warning
from rsablate.reporting.document import BLANK, Column, Table, format_signed
from rsablate.reporting.labels import format_count, format_metric_label, join_unique
from rsablate.reporting.statistics import MAX_SEED_COUNT, POWER, Estimate
from rsablate.reporting.tables.columns import compute_block_starts, drop_blank_columns
from rsablate.reporting.variants import DatasetGroup

_INTERACTION_VERDICTS = {"better": "positive", "worse": "negative"}


class _EstimateRow(NamedTuple):
    label: str
    estimate: Estimate | None
    is_interaction: bool = False

    @property
    def verdict(self) -> str:
        verdict = self.estimate.verdict if self.estimate else "no shared seed"
        return _INTERACTION_VERDICTS.get(verdict, verdict) if self.is_interaction else verdict


def build_difference_tables(analysis: Analysis) -> list[Table]:
    """Return the table of differences from the baseline, or no table if nothing can be compared."""
    if not any(analysis.differences.values()):
        return []
    blocks = {
        group: [
            _EstimateRow(variant.label, analysis.differences[variant])
            for variant in group.variants
            if variant is not group.baseline
        ]
        for group in analysis.groups
        if len(group.variants) > 1
    }
    title = f"Difference from {join_unique(group.baseline.label for group in blocks)}"
    definition = "Each row minus its baseline, seed by seed."
    return [_build_estimate_table(analysis, blocks, title, definition, heading="Variant", noun="comparison")]


def build_effect_tables(analysis: Analysis) -> list[Table]:
    """Return the table of main effects and interactions, or no table if no group is a full grid."""
    if not analysis.effects:
        return []
    blocks = {
        group: [_EstimateRow(contrast.label, estimate, contrast.order > 1) for contrast, estimate in effects]
        for group, effects in analysis.effects.items()
    }
    title = "Main effects and interactions"
    definition = (
        "A main effect is the mean change from switching to an option, over all settings of the other keys. "
        "A × B is how much more A gains with B than without."
    )
    return [_build_estimate_table(analysis, blocks, title, definition, heading="Effect", noun="effect")]


def _build_estimate_table(
    analysis: Analysis,
    blocks: Mapping[DatasetGroup, list[_EstimateRow]],
    title: str,
    definition: str,
    *,
    heading: str,
    noun: str,
) -> Table:
    """Lay out `blocks`. `heading` names the label column, and `noun` names one row in the caption."""
    rows = [row for block in blocks.values() for row in block]
    estimates = [row.estimate for row in rows]
    labels = [Column(heading, [row.label for row in rows], "left")]
    if len(analysis.groups) > 1:
        labels.insert(
            0, Column("Dataset", [group.name for group, block in blocks.items() for _ in block], "left")
        )
    columns = [
        Column("n", [str(estimate.seed_count if estimate else 0) for estimate in estimates]),
        Column(
            f"Δ {format_metric_label(analysis.metric)}",
            [_format_points(estimate.mean) if estimate else BLANK for estimate in estimates],
        ),
        Column("95% interval", [_format_interval(estimate) for estimate in estimates]),
        Column("Verdict", [row.verdict for row in rows]),
        Column("Seeds needed", [_format_required_seed_count(estimate) for estimate in estimates]),
    ]
    caption = f"{definition} {_describe_method(analysis, estimates, noun)}"
    block_starts = compute_block_starts([len(block) for block in blocks.values()])
    return Table(title, caption, labels, drop_blank_columns(columns), block_starts)


def _format_points(difference: float) -> str:
    return format_signed(100 * difference, digits=2)


def _format_interval(estimate: Estimate | None) -> str:
    if estimate is None or estimate.low is None or estimate.high is None:
        return BLANK
    return f"[{_format_points(estimate.low)}, {_format_points(estimate.high)}]"


def _format_required_seed_count(estimate: Estimate | None) -> str:
    if estimate is None or estimate.verdict != "within noise":
        return BLANK
    return str(estimate.required_seed_count or f">{MAX_SEED_COUNT}")


def _describe_method(analysis: Analysis, estimates: Sequence[Estimate | None], noun: str) -> str:
    verdicts = {estimate.verdict for estimate in estimates if estimate}
    sentences = ["Changes are in percentage points."]
    if verdicts - {"no verdict"}:
        sentences += [
            f"Paired t intervals, Bonferroni-corrected for {format_count(len(estimates), noun)}.",
            "Intervals cover training noise on this split only, not other splits or data.",
        ]
    if "within noise" in verdicts:
        sentences.append(
            f"Seeds needed: for an {POWER:.0%} chance to resolve the gap, if it and the noise hold."
        )
    if "no verdict" in verdicts:
        sentences.append("One seed gives no verdict.")
        if min(len(variant.row.runs) for variant in analysis.variants) == 1:
            sentences.append("Add seed=0,1,2 to the train command; finished runs are reused.")
    sentences += [format_class_coverage_caption(analysis.groups), format_demo_warning(analysis.runs)]
    return " ".join(filter(None, sentences))
