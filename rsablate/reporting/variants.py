"""The rows of a study with their stored runs, grouped by dataset."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rsablate.errors import UserError
from rsablate.reporting.labels import (
    format_changes_label,
    format_dataset_label,
    format_detector_label,
    format_setting_label,
    is_default_value,
)
from rsablate.reporting.runs import Run, read_run
from rsablate.runs.store import RunStore
from rsablate.runs.study import Row, Study, format_config_value, format_overrides


@dataclass(frozen=True)
class MissingRun:
    """A planned run that is not in its row's mean."""

    seed: int
    status: str  # failed, damaged, left out or unfinished
    cause: str


@dataclass(frozen=True, eq=False)
class Variant:
    """A study row with the finished runs that differ only in their seed."""

    label: str
    row: Row
    runs: list[Run]
    missing: list[MissingRun]

    def get_scores(self, metric: str) -> dict[int, float]:
        """Return `metric` by seed, for the runs where it is defined."""
        return {run.seed: score for run in self.runs if (score := run.metrics.get(metric)) is not None}

    def get_class_scores(self, class_name: str) -> list[float]:
        """Return the AP50 of `class_name`, for the runs where it is defined."""
        scores = (run.per_class.get(class_name, {}).get("ap50") for run in self.runs)
        return [score for score in scores if score is not None]

    def get_axis_value(self, axis: str) -> Any:
        """Return the row's value of `axis`, or that of its runs if the row does not set it."""
        # A run's preset is only that of the command that trained it first, so it is never inherited.
        if axis in self.row.values or axis == "preset" or not self.runs:
            return self.row.values.get(axis)
        run = self.runs[0]
        if axis in run.options:
            return run.options[axis]
        return run.conditions[axis] if axis in run.conditions else run.flat_settings.get(axis)


@dataclass(frozen=True, eq=False)
class DatasetGroup:
    """The variants that share a data fingerprint. Variants are compared only within their group."""

    name: str
    variants: list[Variant]
    baseline: Variant

    @property
    def finished_variants(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.runs]

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]


def read_variants(store: RunStore, study: Study, failures: Mapping[str, str]) -> list[Variant]:
    """Return one variant per row of `study`. `failures` overrides the stored failure causes, by result id."""
    runs_by_row = [_read_row_runs(store, row, failures) for row in study.rows]
    choices = next((runs[0].options for runs, _ in runs_by_row if runs), {})
    # The row without changes is named after the modules that all rows share.
    axes = get_variant_axes(study)
    shared_choices = {key: option for key, option in choices.items() if key not in axes}
    unmodified_label = format_detector_label(shared_choices) or "Base"
    return [
        Variant(_format_row_label(study, row, choices.get("model")) or unmodified_label, row, runs, missing)
        for row, (runs, missing) in zip(study.rows, runs_by_row, strict=True)
    ]


def group_by_dataset(study: Study, variants: list[Variant]) -> list[DatasetGroup]:
    """Partition the `variants` of `study` by data fingerprint, and give each group a baseline."""
    fingerprints = {
        _format_data_overrides(variant): variant.runs[0].data_fingerprint
        for variant in reversed(variants)
        if variant.runs
    }

    def get_fingerprint(variant: Variant) -> str:
        # A row without a finished run joins the rows that have the same data overrides.
        overrides = _format_data_overrides(variant)
        return variant.runs[0].data_fingerprint if variant.runs else fingerprints.get(overrides, overrides)

    partitions = partition_by_key(variants, get_fingerprint)
    name_counts = Counter(map(_get_dataset_name, partitions))
    override_counts = Counter(_format_data_overrides(members[0]) for members in partitions)
    baseline = variants[study.baseline]
    groups = []
    for members in partitions:
        name, overrides = _get_dataset_name(members), _format_data_overrides(members[0])
        if name_counts[name] > 1:
            is_unique = overrides and override_counts[overrides] == 1
            name += f" ({overrides})" if is_unique else f" (fingerprint {get_fingerprint(members[0])[:8]})"
        same_label = (variant for variant in members if variant.label == baseline.label)
        groups.append(
            DatasetGroup(name, members, baseline if baseline in members else next(same_label, members[0]))
        )
    return groups


def partition_by_key[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the lists of `items` that have an equal `key`, in order of first occurrence."""
    partitions = defaultdict(list)
    for item in items:
        partitions[key(item)].append(item)
    return list(partitions.values())


def list_variants(groups: Sequence[DatasetGroup]) -> list[Variant]:
    """Return the variants of all `groups`, in table order."""
    return [variant for group in groups for variant in group.variants]


def list_class_names(groups: Sequence[DatasetGroup]) -> list[str]:
    """Return the distinct class names of the runs in `groups`."""
    return list(dict.fromkeys(name for group in groups for run in group.runs for name in run.per_class))


def get_variant_axes(study: Study) -> list[str]:
    """Return the axes of `study` that do not select data."""
    return [axis for axis in study.axes if not _is_data_key(axis)]


def get_axis_levels(variants: Sequence[Variant], axis: str) -> list[str]:
    """Return the distinct values of `axis`, reference first: the slot's default, or else the first row's."""
    levels = dict.fromkeys(format_config_value(variant.get_axis_value(axis)) for variant in variants)
    return sorted(levels, key=lambda level: not is_default_value(axis, level))


def _read_row_runs(
    store: RunStore, row: Row, failures: Mapping[str, str]
) -> tuple[list[Run], list[MissingRun]]:
    runs, missing = [], []
    for seed, result_id in sorted(row.runs.items()):
        try:
            if run := read_run(store, result_id):
                if run.seed != seed:
                    raise UserError(f"{run.directory} has seed {run.seed}, but its study records seed {seed}")
                runs.append(run)
            elif cause := failures.get(result_id) or store.get_run_directory(result_id).read_failure_cause():
                missing.append(MissingRun(seed, "failed", " ".join(cause.split())))
            else:
                missing.append(MissingRun(seed, "unfinished", "it has no result yet"))
        except UserError as error:
            missing.append(MissingRun(seed, "damaged", str(error)))
    equivalent, excluded = _select_equivalent_runs(runs)
    return equivalent, missing + excluded


def _select_equivalent_runs(runs: list[Run]) -> tuple[list[Run], list[MissingRun]]:
    """Return the largest subset of `runs` with equal conditions, and the reason for excluding each other."""
    if not runs:
        return [], []
    reference = max(partition_by_key(runs, lambda run: run.conditions_digest), key=len)[0]
    equivalent, excluded = [], []
    for run in runs:
        keys = run.conditions | reference.conditions
        if differing := [key for key in keys if run.conditions.get(key) != reference.conditions.get(key)]:
            cause = f"it differs from seed {reference.seed} in {', '.join(differing)}"
            excluded.append(MissingRun(run.seed, "left out", cause))
        else:
            equivalent.append(run)
    return equivalent, excluded


def _format_row_label(study: Study, row: Row, model: str | None) -> str:
    axes = get_variant_axes(study)
    values = {axis: row.values[axis] for axis in axes if axis in row.values}
    if row.label:
        # A grid repeats each labelled row, so the swept values are appended to make the label unique.
        same_label = [other for other in study.rows if other.label == row.label]
        swept = [
            format_setting_label(axis, value)
            for axis, value in values.items()
            if any(
                format_config_value(other.values.get(axis)) != format_config_value(value)
                for other in same_label
            )
        ]
        return ", ".join([row.label, *swept])
    if len(axes) == 1 and values:
        return format_setting_label(*values.popitem())
    return format_changes_label(values, model)


def _is_data_key(key: str) -> bool:
    return key.partition(".")[0] in ("data", "roots")


def _format_data_overrides(variant: Variant) -> str:
    return format_overrides(
        {key: value for key, value in variant.row.values.items() if _is_data_key(key)}, ", "
    )


def _get_dataset_name(variants: list[Variant]) -> str:
    run = next((variant.runs[0] for variant in variants if variant.runs), None)
    option = str(run.choices.get("data") if run else variants[0].row.values.get("data", "Dataset"))
    return format_dataset_label(option, run.data_root if run else "")
