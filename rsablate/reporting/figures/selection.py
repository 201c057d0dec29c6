"""The input and the output of every `draw_*` function: the variants to show, and a captioned figure."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from matplotlib.figure import Figure

from rsablate.data.dataset import Dataset
from rsablate.errors import UserError
from rsablate.reporting.analysis import Analysis
from rsablate.reporting.runs import Run
from rsablate.reporting.variants import DatasetGroup, Variant

MAX_SERIES = 8  # the number of colours in the palette


@dataclass(frozen=True)
class Selection:
    """Selects the variants of one dataset group that a figure shows."""

    analysis: Analysis
    group: DatasetGroup

    @cached_property
    def ranked_variants(self) -> list[Variant]:
        """The finished variants: the baseline, then the others by descending mean score."""

        def get_rank(variant: Variant) -> tuple[bool, float]:
            scores = variant.get_scores(self.analysis.metric).values()
            return variant is not self.group.baseline, -fmean(scores or [0])

        return sorted(self.group.finished_variants, key=get_rank)

    @cached_property
    def dataset(self) -> Dataset:
        """The group's dataset, from the first data root of its runs where it is unchanged."""
        *other_runs, last_run = {run.data_root: run for run in self.group.runs}.values()
        for run in other_runs:
            with suppress(UserError):
                return run.read_dataset()
        return last_run.read_dataset()

    def select_top_variants(self, max_count: int = MAX_SERIES) -> list[Variant]:
        """Return up to `max_count` variants: the baseline, then the best others in table order."""
        top_variants = self.ranked_variants[:max_count]
        return top_variants[:1] + [variant for variant in self.group.variants if variant in top_variants[1:]]

    def describe_truncation(self, max_count: int = MAX_SERIES) -> str:
        """Return a sentence to append to a caption if `select_top_variants` omits variants."""
        if len(self.ranked_variants) <= max_count:
            return ""
        return f" Only the baseline and the best {max_count - 1} other rows are shown."

    def select_paired_runs(self) -> dict[Variant, Run]:
        """Return the runs of the baseline and the best other variant at their lowest shared seed.

        Without a shared seed, each variant contributes its first run.
        """
        variants = self.ranked_variants[:2]
        shared_seeds = set.intersection(*({run.seed for run in variant.runs} for variant in variants))
        return {
            variant: next(run for run in variant.runs if not shared_seeds or run.seed == min(shared_seeds))
            for variant in variants
        }


@dataclass(frozen=True)
class CaptionedFigure:
    """A figure that is ready to be saved."""

    name: str  # the path relative to the report directory, without an extension
    figure: Figure
    caption: str
