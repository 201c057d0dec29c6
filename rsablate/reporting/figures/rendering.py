"""Drawing and saving all figures of a report. A figure that fails is skipped with a note."""

import logging
import warnings
from collections import defaultdict
from functools import partial

import matplotlib.style

from rsablate.errors import UserError
from rsablate.reporting.analysis import Analysis
from rsablate.reporting.captions import format_class_coverage_caption, format_demo_warning
from rsablate.reporting.directory import ReportDirectory
from rsablate.reporting.figures import imagery, plots
from rsablate.reporting.figures.selection import CaptionedFigure, Selection
from rsablate.reporting.figures.style import IMAGERY_DPI, PLOT_DPI, get_rc_settings
from rsablate.reporting.labels import join_unique
from rsablate.reporting.variants import DatasetGroup

_DRAW_FUNCTIONS = {
    "differences": plots.draw_differences,
    "accuracy against cost": plots.draw_accuracy_against_cost,
    "learning curves": plots.draw_learning_curves,
    "PR curves": plots.draw_pr_curves,
    "confusion matrices": plots.draw_confusion_matrices,
    "detections": imagery.draw_detections,
    "heat maps": imagery.draw_heat_maps,
}
_MISSING_GLYPH_NOTE = (
    "No installed font has all the characters of the labels, so figures show boxes for some. "
    "For Chinese, install Noto Sans CJK and rebuild the report."
)


def render_figures(directory: ReportDirectory, analysis: Analysis) -> tuple[dict[str, str], list[str]]:
    """Save every figure of `analysis` in `directory` as PNG and PDF.

    Returns:
        The caption of each PNG file by relative path, and notes on skipped figures and missing glyphs.
    """
    # fontTools logs every table of every font that is embedded in a PDF.
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    captions: dict[str, str] = {}
    skipped_by_cause = defaultdict(list)
    with (
        matplotlib.style.context(["default", get_rc_settings()]),
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
    ):
        for group_number, group in enumerate(analysis.groups, start=1):
            if not group.runs:
                continue
            selection = Selection(analysis, group)
            suffix = f"_data{group_number}" if len(analysis.groups) > 1 else ""
            for title, draw_figures in _DRAW_FUNCTIONS.items():
                try:
                    for figure in draw_figures(selection):
                        captions |= _save_figure(directory, figure, suffix, group)
                except Exception as error:
                    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                    skipped_by_cause[cause].append(title)
    notes = [f"Left out {join_unique(titles, ', ')}: {cause}" for cause, titles in skipped_by_cause.items()]
    if any("Glyph" in str(warning.message) for warning in caught_warnings):
        notes.append(_MISSING_GLYPH_NOTE)
    return captions, notes


def _save_figure(
    directory: ReportDirectory, captioned: CaptionedFigure, suffix: str, group: DatasetGroup
) -> dict[str, str]:
    """Return the caption by the PNG file's relative path, or an empty dict if that was not written."""
    figure, name = captioned.figure, captioned.name + suffix
    demo_warning = format_demo_warning(group.runs)
    if demo_warning:
        figure.suptitle("Demo data", x=0.99, ha="right", size=7, color="0.4")
    save_figure = partial(figure.savefig, dpi=IMAGERY_DPI if name.startswith("pictures/") else PLOT_DPI)
    has_png = directory.write_file(
        f"{name}.png", partial(save_figure, format="png", pil_kwargs={"compress_level": 3})
    )
    # The PDF reuses the layout of the PNG, because solving it takes half of the time.
    figure.set_layout_engine("none")
    directory.write_file(f"{name}.pdf", partial(save_figure, format="pdf", metadata={"CreationDate": None}))
    subject = f"{demo_warning} {format_class_coverage_caption([group])}".strip() or f"{group.name}."
    return {f"{name}.png": f"{subject} {captioned.caption}"} if has_png else {}
