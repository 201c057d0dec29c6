"""The analysis of a study, from which all its tables and figures are built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rsablate.reporting.labels import format_setting_label
from rsablate.reporting.runs import Run
from rsablate.reporting.statistics import (
    Estimate,
    compute_contrasts,
    compute_paired_differences,
    estimate_difference,
)
from rsablate.reporting.variants import (
    DatasetGroup,
    Variant,
    get_axis_levels,
    get_variant_axes,
    group_by_dataset,
    read_variants,
)
from rsablate.runs.latency_records import find_timing
from rsablate.runs.store import RunStore
from rsablate.runs.study import Study, format_config_value

DEFAULT_METRIC = "map50"


@dataclass(frozen=True)
class Contrast:
    """A main effect or an interaction of a full grid."""

    label: str
    order: int  # 1 for a main effect, 2 for an interaction of two axes
    per_seed: list[float]


Effect = tuple[Contrast, Estimate | None]


@dataclass(frozen=True)
class Throughput:
    """The frames per second, round by round, of the variants that one timing covers."""

    device: str | None = None
    fps: dict[Variant, list[float]] = field(default_factory=dict)
    fps_with_nms: dict[Variant, list[float]] = field(default_factory=dict)

    @property
    def round_count(self) -> int:
        """The number of interleaved rounds; 1 for the separate timings of run format 1."""
        return max(map(len, self.fps.values()), default=0)


@dataclass(frozen=True)
class Analysis:
    """A study with its variants and their statistics."""

    study: Study
    metric: str  # the metric of `differences` and `effects`
    variants: list[Variant]
    groups: list[DatasetGroup]
    differences: dict[Variant, Estimate | None]  # from the group's baseline, for every other variant
    effects: dict[DatasetGroup, list[Effect]] = field(default_factory=dict)
    throughput: Throughput = field(default_factory=Throughput)

    @property
    def runs(self) -> list[Run]:
        return [run for variant in self.variants for run in variant.runs]


def analyse_study(store: RunStore, study: Study, failures: Mapping[str, str], metric: str) -> Analysis:
    """Read the runs of `study` from `store` and compare its variants on `metric`.

    `failures` overrides the stored failure causes, by run id.
    """
    variants = read_variants(store, study, failures)
    groups = group_by_dataset(study, variants)
    differences = estimate_baseline_differences(groups, metric)
    effects = estimate_grid_effects(groups, get_variant_axes(study), metric)
    return Analysis(study, metric, variants, groups, differences, effects, _read_throughput(store, variants))


def estimate_baseline_differences(groups: list[DatasetGroup], metric: str) -> dict[Variant, Estimate | None]:
    """Return each variant's difference in `metric` from its group's baseline; None without a shared seed."""
    differences = {
        variant: compute_paired_differences(variant.get_scores(metric), group.baseline.get_scores(metric))
        for group in groups
        for variant in group.variants
        if variant is not group.baseline
    }
    # Unfinished variants count as comparisons, so that a partial table has the final table's correction.
    return {variant: estimate_difference(values, len(differences)) for variant, values in differences.items()}


def estimate_grid_effects(
    groups: list[DatasetGroup], axes: list[str], metric: str
) -> dict[DatasetGroup, list[Effect]]:
    """Return the main effects and interactions on `metric` of each group that is a full grid over `axes`."""
    contrasts_by_group = {group: _compute_grid_contrasts(group.variants, axes, metric) for group in groups}
    contrast_count = sum(map(len, contrasts_by_group.values()))
    return {
        group: [(contrast, estimate_difference(contrast.per_seed, contrast_count)) for contrast in contrasts]
        for group, contrasts in contrasts_by_group.items()
        if contrasts
    }


def _compute_grid_contrasts(variants: Sequence[Variant], axes: Sequence[str], metric: str) -> list[Contrast]:
    """Return no contrast unless `variants` fill a grid of two or more axes and share a seed."""
    factors = {axis: levels for axis in axes if len(levels := get_axis_levels(variants, axis)) > 1}
    shape = [len(levels) for levels in factors.values()]

    def get_cell(variant: Variant) -> tuple[int, ...]:
        return tuple(
            levels.index(format_config_value(variant.get_axis_value(axis)))
            for axis, levels in factors.items()
        )

    cells = {get_cell(variant): variant.get_scores(metric) for variant in variants}
    seeds = sorted(set.intersection(*map(set, cells.values())))
    if len(factors) < 2 or not seeds or not len(variants) == len(cells) == math.prod(shape):
        return []
    scores = np.array([[cells[cell][seed] for seed in seeds] for cell in np.ndindex(*shape)])
    labels = [[format_setting_label(axis, level) for level in levels] for axis, levels in factors.items()]
    return [
        Contrast(
            " × ".join(labels[factor][index] for factor, index in indices.items()), len(indices), per_seed
        )
        for indices, per_seed in compute_contrasts(scores.reshape(*shape, -1))
    ]


def _read_throughput(store: RunStore, variants: list[Variant]) -> Throughput:
    runs = {variant: variant.runs[0] for variant in variants if variant.runs}
    if not (timing := find_timing(store, list(runs.values()))):
        return Throughput()
    speeds = {variant: speed for variant, run in runs.items() if (speed := timing.get_speeds(run))}
    return Throughput(
        timing.device,
        {variant: speed.fps for variant, speed in speeds.items()},
        {variant: speed.fps_with_nms for variant, speed in speeds.items()},
    )
