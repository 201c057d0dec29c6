"""Means, confidence intervals, verdicts and factorial contrasts from a few seeds.

Seeds are blocks: each comparison is a paired t interval on its own per-seed differences, without pooled
variance. The Bonferroni correction bounds the family-wise error rate of one table.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

# scipy.stats has the same distributions but takes a second to import.
from scipy.special import nctdtr, stdtrit

FAMILY_WISE_ERROR_RATE = 0.05
POWER = 0.8
MAX_SEED_COUNT = 100
MAX_INTERACTION_ORDER = 3


@dataclass(frozen=True)
class Estimate:
    """A mean difference over seeds and its confidence interval. With one seed the bounds are None."""

    mean: float
    seed_count: int
    low: float | None = None
    high: float | None = None
    required_seed_count: int | None = None  # None if significant, or if it exceeds MAX_SEED_COUNT

    @property
    def verdict(self) -> str:
        """`better`, `worse`, `within noise` or `no verdict`."""
        if self.low is None or self.high is None:
            return "no verdict"
        if self.low <= 0 <= self.high:
            return "within noise"
        return "better" if self.mean > 0 else "worse"


def compute_mean_and_sd(values: Collection[float]) -> tuple[float | None, float | None]:
    """Return the mean (None without values) and the sample standard deviation (None below two values)."""
    mean = statistics.fmean(values) if values else None
    return mean, float(np.std(list(values), ddof=1)) if len(values) > 1 else None


def compute_paired_differences(
    scores: Mapping[int, float], baseline_scores: Mapping[int, float]
) -> list[float]:
    """Return `scores` minus `baseline_scores` for each seed that is a key of both."""
    return [scores[seed] - baseline_scores[seed] for seed in scores if seed in baseline_scores]


def estimate_difference(differences: Sequence[float], comparison_count: int) -> Estimate | None:
    """Return the mean of `differences` with its corrected interval, or None if there are none.

    Args:
        differences: One paired difference per seed.
        comparison_count: The number of comparisons in the table, for the Bonferroni correction.
    """
    mean, sd = compute_mean_and_sd(differences)
    seed_count = len(differences)
    if mean is None:
        return None
    if sd is None:
        return Estimate(mean, seed_count)
    quantile = 1 - FAMILY_WISE_ERROR_RATE / comparison_count / 2
    margin = float(stdtrit(seed_count - 1, quantile)) * sd / math.sqrt(seed_count)
    required = (
        _find_required_seed_count(abs(mean) / sd, seed_count, quantile) if 0 < abs(mean) <= margin else None
    )
    return Estimate(mean, seed_count, mean - margin, mean + margin, required)


def compute_contrasts(scores: np.ndarray) -> Iterator[tuple[dict[int, int], list[float]]]:
    """Yield the main effects, then the interactions, of a full factorial design.

    Args:
        scores: Shape (L_1, ..., L_K, S), for K factors of L_k levels and S seeds. Level 0 of each factor
            is its reference.

    Yields:
        The contrast's level index by factor index, and its value for each seed. The factors that it does
        not involve are averaged.
    """
    factors = range(scores.ndim - 1)
    for order in range(1, MAX_INTERACTION_ORDER + 1):
        for involved in combinations(factors, order):
            effect = scores.mean(axis=tuple(set(factors) - set(involved)))
            for dimension in range(order):
                effect = np.delete(effect, 0, dimension) - effect.take([0], dimension)
            for cell in np.ndindex(*effect.shape[:-1]):
                levels = {factor: index + 1 for factor, index in zip(involved, cell, strict=True)}
                yield levels, effect[cell].tolist()


def _find_required_seed_count(effect_size: float, seed_count: int, quantile: float) -> int | None:
    """Return the smallest count above `seed_count` at which the t test for `effect_size` reaches POWER."""

    def has_power(count: int) -> bool:
        type_2_error = nctdtr(count - 1, effect_size * math.sqrt(count), stdtrit(count - 1, quantile))
        # SciPy returns NaN where the probability underflows.
        return math.isnan(type_2_error) or type_2_error <= 1 - POWER

    required = bisect_left(range(MAX_SEED_COUNT + 1), True, lo=seed_count + 1, key=has_power)
    return required if required <= MAX_SEED_COUNT else None
