import itertools

import numpy as np
import pytest
from scipy import stats

from rsablate.reporting.analysis import estimate_baseline_differences, estimate_grid_effects
from rsablate.reporting.runs import Run
from rsablate.reporting.statistics import compute_mean_and_sd, compute_paired_differences, estimate_difference
from rsablate.reporting.variants import DatasetGroup, Variant
from rsablate.runs.study import Row

AXES = {"attention": ["none", "smca"], "upsampler": ["nearest", "csc"], "box_loss": ["ciou", "siou"]}
GRID = [dict(zip(AXES, options, strict=True)) for options in itertools.product(*AXES.values())]


def build_group(scores, rows=GRID):
    variants = [
        Variant(
            "",
            Row(values=values, runs={}),
            [
                Run.model_construct(seed=seed, metrics={"map50": score})
                for seed, score in enumerate(row_scores)
            ],
            [],
        )
        for values, row_scores in zip(rows, np.asarray(scores).tolist(), strict=True)
    ]
    return DatasetGroup("", variants, variants[0])


def estimate_effects_by_label(group, axes=AXES):
    return {
        contrast.label: estimate
        for contrast, estimate in estimate_grid_effects([group], list(axes), "map50").get(group, [])
    }


def test_interval_equals_scipy_paired_t_at_corrected_level():
    row, baseline = [0.732, 0.743, 0.701, 0.728], [0.715, 0.731, 0.699, 0.702]
    estimate = estimate_difference(
        compute_paired_differences(dict(enumerate(row)), dict(enumerate(baseline))), comparison_count=3
    )
    assert (estimate.low, estimate.high) == pytest.approx(
        stats.ttest_rel(row, baseline).confidence_interval(1 - 0.05 / 3)
    )


def test_standard_deviation_uses_bessel_correction():
    assert compute_mean_and_sd([1, 2, 3]) == (2, 1)
    assert compute_mean_and_sd([1]) == (1, None)
    assert compute_mean_and_sd([]) == (None, None)


def test_only_shared_seeds_are_paired():
    assert compute_paired_differences({0: 5, 2: 9, 3: 1}, {0: 1, 1: 100, 2: 2}) == [4, 7]
    assert estimate_difference([], 1) is None


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([0.5], "no verdict"),
        ([0.02, 0.021, 0.019], "better"),
        ([-0.02, -0.021, -0.019], "worse"),
        ([0.02, -0.01, 0.03], "within noise"),
        ([0, 0, 0], "within noise"),
    ],
)
def test_verdict_follows_interval(differences, verdict):
    assert estimate_difference(differences, 1).verdict == verdict


@pytest.mark.parametrize(
    ("differences", "comparison_count"), [([0, 1, 2], 1), ([1, 2, 3], 7), ([1, 1.03], 7)]
)
def test_required_seed_count_is_smallest_with_80_percent_power(differences, comparison_count):
    required = estimate_difference(differences, comparison_count).required_seed_count
    mean, sd = compute_mean_and_sd(differences)

    def simulate_power(seed_count):
        samples = np.random.default_rng(0).normal(mean, sd, (20_000, seed_count))
        return (stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05 / comparison_count).mean()

    assert simulate_power(required) > 0.79
    assert simulate_power(required - 1) < 0.81


def test_required_seed_count_is_none_above_maximum():
    assert estimate_difference([1, -1, 0.01], 1).required_seed_count is None


def test_effects_equal_simulated_true_effects():
    smca, csc = (np.array([row[key] != AXES[key][0] for row in GRID]) for key in ("attention", "upsampler"))
    scores = (0.7 + 0.02 * smca + 0.01 * smca * csc)[:, None] + [0, 0.03, -0.02]
    means = {
        label: estimate.mean for label, estimate in estimate_effects_by_label(build_group(scores)).items()
    }
    null_effects = dict.fromkeys(["SIoU", "SMCA × SIoU", "CSC × SIoU", "SMCA × CSC × SIoU"], 0)
    assert means == pytest.approx({"SMCA": 0.025, "CSC": 0.005, "SMCA × CSC": 0.01, **null_effects})


def test_effects_use_default_option_as_reference_in_any_row_order():
    rows = [{"attention": option, "epochs": epochs} for option in ("se", "none", "ca") for epochs in (10, 20)]
    effects = estimate_effects_by_label(
        build_group([[3], [4], [1], [2], [0], [3]], rows), ["attention", "epochs"]
    )
    assert {label: estimate.mean for label, estimate in effects.items()} == pytest.approx(
        {"SE": 2, "CA": 0, "epochs=20": 5 / 3, "SE × epochs=20": 0, "CA × epochs=20": 2}
    )


def test_variants_without_runs_count_in_the_correction():
    group = build_group([[0, 0, 0], [1, 2, 4]], GRID[:2])
    group.variants.append(Variant("", Row(values=GRID[2], runs={}), [], []))
    estimates = estimate_baseline_differences([group], "map50")
    assert list(estimates.values()) == [estimate_difference([1, 2, 4], comparison_count=2), None]


def test_effects_of_all_datasets_are_corrected_together():
    groups = [build_group(scores) for scores in np.random.default_rng(0).random((2, 8, 3))]
    contrast, estimate = estimate_grid_effects(groups, list(AXES), "map50")[groups[0]][0]
    assert estimate == estimate_difference(contrast.per_seed, comparison_count=2 * 7)


def test_incomplete_grid_has_no_effects():
    assert not estimate_effects_by_label(build_group(np.ones((7, 3)), GRID[:7]))


@pytest.mark.parametrize("noisy_row", [None, 0, 5], ids=["equal noise", "noisy baseline", "one noisy row"])
def test_family_wise_error_rate_holds_over_500_000_tables(noisy_row):
    margin_per_sd = estimate_difference([-1, 0, 1], comparison_count=7).high
    noise = np.array([3 if row == noisy_row else 1 for row in range(8)])[:, None]
    scores = np.random.default_rng(1).normal(0, noise, (500_000, 8, 3))
    differences = scores[:, 1:] - scores[:, :1]
    rejected = np.abs(differences.mean(axis=2)) > margin_per_sd * differences.std(axis=2, ddof=1)
    print(f"family-wise error {rejected.any(axis=1).mean():.2%}, coverage {1 - rejected.mean():.2%}")
    assert 0.035 <= rejected.any(axis=1).mean() <= 0.05


@pytest.mark.parametrize("table_count", [250, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("noisy_row", [None, 0, 5], ids=["equal noise", "noisy baseline", "one noisy row"])
def test_simulated_tables_keep_family_wise_error_rate(table_count, noisy_row):
    rng = np.random.default_rng(1)
    noise = np.array([0.03 if row == noisy_row else 0.01 for row in range(len(GRID))])[:, None]
    true_effects = np.linspace(0, 0.03, len(GRID))
    difference_error_count = effect_error_count = covered_count = 0
    for _ in range(table_count):
        # Each seed adds one offset that all rows share, and independent noise per row.
        scores = 0.7 + rng.normal(0, 0.01, 3) + rng.normal(0, noise, (len(GRID), 3))
        group = build_group(scores)
        difference_error_count += any(
            estimate.verdict != "within noise"
            for estimate in estimate_baseline_differences([group], "map50").values()
        )
        effect_error_count += any(
            estimate.verdict != "within noise" for estimate in estimate_effects_by_label(group).values()
        )
        estimates = estimate_baseline_differences(
            [build_group(scores + true_effects[:, None])], "map50"
        ).values()
        covered_count += all(
            estimate.low <= effect <= estimate.high
            for estimate, effect in zip(estimates, true_effects[1:], strict=True)
        )
    print(f"family-wise error of differences {difference_error_count / table_count:.1%}")
    print(f"family-wise error of effects {effect_error_count / table_count:.1%}")
    print(f"simultaneous coverage {covered_count / table_count:.1%}")
    max_error_count = stats.binom.ppf(0.995, table_count, 0.05)
    assert max(difference_error_count, effect_error_count, table_count - covered_count) <= max_error_count
