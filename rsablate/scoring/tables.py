"""The tables of the score command, built from variants whose stored metrics are replaced by new ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from rsablate.reporting.analysis import DEFAULT_METRIC, Analysis, estimate_baseline_differences
from rsablate.reporting.captions import (
    collect_caveats,
    format_confidence_caption,
    format_data_caption,
    format_protocol_caption,
    format_spread_caption,
)
from rsablate.reporting.document import Document, Table
from rsablate.reporting.labels import CORRUPTED_MAP50, METRIC_LABELS, format_dataset_label, join_unique
from rsablate.reporting.runs import Run
from rsablate.reporting.tables.columns import (
    build_metric_column,
    build_seed_count_column,
    build_subset_columns,
    build_variant_table,
)
from rsablate.reporting.tables.comparisons import build_difference_tables
from rsablate.reporting.tables.contents import build_class_table
from rsablate.reporting.variants import DatasetGroup, Variant, list_variants
from rsablate.runs.study import Study
from rsablate.scoring.corruptions import CORRUPTIONS, Condition

if TYPE_CHECKING:  # it imports the dataset readers, which an invalid `run=` should not wait for
    from rsablate.scoring.target import Scores, Target

_RETAINED_MAP50 = "map50_kept"  # the mean corrupted mAP50 as a fraction of the clean one
_HELD_OUT_WARNINGS = {True: None, False: "not held out", None: "not known to be held out"}


@dataclass(frozen=True)
class RescoredStudy:
    """The analysis of new scores, with the data and the simulated conditions that they were measured on."""

    analysis: Analysis
    targets: list["Target"]  # one per group of `analysis`
    conditions: list[Condition]


def replace_scores(
    study: Study,
    groups: Sequence[DatasetGroup],
    targets: list["Target"],
    scores: Mapping[Path, "Scores"],
    conditions: list[Condition],
) -> RescoredStudy:
    """Return the analysis of `study` with new scores. The stored runs are not modified.

    Args:
        study: The rows that were scored.
        groups: Their variants, grouped by training data.
        targets: The scored data of each group.
        scores: The new scores, by run directory.
        conditions: The simulated conditions. With any, verdicts are on the mean corrupted mAP50.
    """
    rescored_groups = []
    for group, target in zip(groups, targets, strict=True):
        variants = [
            replace(
                variant,
                runs=[_replace_run_scores(run, scores[run.directory], target) for run in variant.runs],
            )
            for variant in group.variants
        ]
        baseline = variants[group.variants.index(group.baseline)]
        rescored_groups.append(DatasetGroup(_format_group_name(group, target, variants), variants, baseline))
    metric = CORRUPTED_MAP50 if conditions else DEFAULT_METRIC
    differences = estimate_baseline_differences(rescored_groups, metric)
    analysis = Analysis(study, metric, list_variants(rescored_groups), rescored_groups, differences)
    return RescoredStudy(analysis, targets, conditions)


def build_score_document(rescored: RescoredStudy) -> Document:
    """Return all tables of a score report. With simulated conditions, the robustness table is first."""
    analysis = rescored.analysis
    clean_table = _build_score_table(
        analysis,
        "Scores on the clean images" if rescored.conditions else "Scores",
        METRIC_LABELS,
        format_confidence_caption("P and R", analysis.runs),
    )
    main_table, *other_tables = (
        [_build_robustness_table(rescored), clean_table] if rescored.conditions else [clean_table]
    )
    notes = [*(note for target in rescored.targets for note in target.notes), *collect_caveats(analysis)]
    console_tables = [
        replace(main_table, notes=list(dict.fromkeys(notes))),
        *build_difference_tables(analysis),
    ]
    warning = join_unique((_HELD_OUT_WARNINGS[target.held_out] for target in rescored.targets), ", ")
    title = f"{'Robustness' if rescored.conditions else 'Scores'} of {analysis.study.name}"
    return Document(
        f"{title} ({warning})" if warning else title,
        analysis.study.command,
        [*console_tables, *other_tables, *map(build_class_table, analysis.groups)],
        len(console_tables),
    )


def _get_metric_name(condition: Condition) -> str:
    return f"map50_{condition.key}"


def _replace_run_scores(run: Run, scores: "Scores", target: "Target") -> Run:
    clean = scores[None]
    robustness = {
        _get_metric_name(condition): result["metrics"]["map50"]
        for condition, result in scores.items()
        if condition
    }
    if robustness:
        corrupted_map50, clean_map50 = fmean(robustness.values()), clean["metrics"]["map50"]
        robustness[CORRUPTED_MAP50] = corrupted_map50
        robustness[_RETAINED_MAP50] = corrupted_map50 / clean_map50 if clean_map50 else None
    provenance = run.provenance.model_copy(update={"split": target.split})
    return run.model_copy(update=clean | {"metrics": clean["metrics"] | robustness, "provenance": provenance})


def _format_group_name(group: DatasetGroup, target: "Target", scored_variants: Sequence[Variant]) -> str:
    """Return the scored dataset's name with its warnings, so that every caption and CSV record has them."""
    name, training_remark = group.name, None
    if not target.is_training_dataset:
        name = format_dataset_label(target.dataset.name, target.dataset.root)
        training_remark = f"trained on {'another version' if name == group.name else group.name}"
    left_out_count = 0 if target.held_out is False else len(target.trained_on_images)
    left_out_remark = f"{left_out_count:,} trained-on image{'s' * (left_out_count > 1)} left out"
    changed_labels = ", ".join(
        variant.label
        for variant in scored_variants
        if any(run.protocol.get("has_changed_code") for run in variant.runs)
    )
    remarks = join_unique(
        [
            training_remark,
            left_out_remark if left_out_count else None,
            _HELD_OUT_WARNINGS[target.held_out],
            f"the code of {changed_labels} has changed since training" if changed_labels else None,
        ],
        "; ",
    )
    return f"{name} ({remarks})" if remarks else name


def _build_robustness_table(rescored: RescoredStudy) -> Table:
    conditions = rescored.conditions
    headings = {
        "map50": "Clean",
        **{_get_metric_name(condition): condition.label for condition in conditions},
        CORRUPTED_MAP50: "Mean",
        _RETAINED_MAP50: "Kept",
    }
    corruptions = [
        CORRUPTIONS[name] for name in dict.fromkeys(condition.corruption for condition in conditions)
    ]
    sentences = [
        "The conditions are simulated on the resized images, and every row sees the same pixels at one size.",
        "A heading's number is the strength s.",
        *(f"{corruption.label}: {corruption.definition}." for corruption in corruptions),
        "Mean is over the corrupted columns, and Kept is Mean as a share of Clean.",
    ]
    return _build_score_table(
        rescored.analysis, "mAP50 under simulated conditions", headings, " ".join(sentences)
    )


def _build_score_table(analysis: Analysis, title: str, headings: dict[str, str], remark: str) -> Table:
    """Return a table with one column per metric name in `headings`, and `remark` in its caption."""
    groups, runs = analysis.groups, analysis.runs
    columns = [
        build_seed_count_column(groups),
        *(build_metric_column(groups, heading, metric) for metric, heading in headings.items()),
        *(build_subset_columns(groups, ["map50", "map"]) if "map" in headings else []),
    ]
    image_size, precision = (
        join_unique(run.protocol[key] for run in runs) for key in ("image_size", "precision")
    )
    caption = (
        f"{format_data_caption(groups)} Stored weights without further training, {image_size} px, "
        f"{precision}, {format_protocol_caption(runs)}. {remark} Scores in %. {format_spread_caption(runs)}"
    )
    return build_variant_table(groups, title, caption, columns)
