"""The shared style of all figures, sized for one column of a two-column paper."""

import math
from collections.abc import Sequence
from contextlib import suppress
from textwrap import fill
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from rich.cells import cell_len

COLUMN_WIDTH = 3.4  # inches
PAGE_WIDTH = 7.0
PLOT_DPI = 300
IMAGERY_DPI = 200  # dataset images have too few pixels for PLOT_DPI, and are slow to compress
_LEGEND_LABEL_WIDTH = 48  # characters

# The colour-blind-safe palette of Okabe and Ito. Index 0, black, is the baseline.
COLORS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c")
_LINE_STYLES = ("--", "-", "-", "-", "-.", "-.", "-.", ":")
_MARKERS = "osD^vPX*"
_CHINESE_FONTS = (
    "Microsoft YaHei",
    "SimHei",
    "PingFang SC",
    "Hiragino Sans GB",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Source Han Sans SC",
    "WenQuanYi Micro Hei",
    "WenQuanYi Zen Hei",
)


def get_rc_settings() -> dict[str, Any]:
    """Return the matplotlib rcParams of all figures."""
    return {
        # STIX ships with matplotlib, matches the Times of most journals, and is fast to embed in a PDF.
        "font.family": ["STIXGeneral", *find_chinese_font()],
        "font.size": 8,
        "axes.titlesize": 8,
        "axes.linewidth": 0.6,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "lines.linewidth": 1,
        "lines.markersize": 4,
        "legend.frameon": False,
        "text.parse_math": False,
        "pdf.fonttype": 42,  # publishers reject the default, Type 3
    }


def find_chinese_font() -> list[str]:
    """Return a list with the family name of one installed Chinese font, or an empty list."""
    if not _list_registered_chinese_fonts():
        _register_new_system_fonts()
    return _list_registered_chinese_fonts()[:1]


def get_line_style(index: int) -> dict[str, Any]:
    """Return the `plot` keyword arguments of series `index`."""
    return {"color": COLORS[index], "linestyle": _LINE_STYLES[index]}


def get_marker_style(index: int) -> dict[str, Any]:
    """Return the `plot` keyword arguments of series `index`, for markers without a line."""
    return {"color": COLORS[index], "marker": _MARKERS[index], "linestyle": "none"}


def wrap_label(label: str, width: int) -> str:
    """Wrap `label` to at most three lines of `width` characters. A Chinese character counts as two."""
    return fill(label, max(4, width * len(label) // max(cell_len(label), 1)), max_lines=3, placeholder="…")


def create_column_figure(labels: Sequence[str], plot_height: float = 2.1) -> Figure:
    """Return a one-column figure with `plot_height` inches for the axes, plus a legend of `labels`."""
    line_count = sum(wrap_label(label, _LEGEND_LABEL_WIDTH).count("\n") + 1 for label in labels)
    legend_height = 0.165 * math.ceil(line_count / _count_legend_columns(labels))
    return Figure((COLUMN_WIDTH, plot_height + legend_height), layout="constrained")


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend of `handles` and their `labels` below the axes of `figure`."""
    figure.legend(
        handles,
        [wrap_label(label, _LEGEND_LABEL_WIDTH) for label in labels],
        loc="outside lower center",
        ncols=_count_legend_columns(labels),
        columnspacing=1.2,
    )


def _count_legend_columns(labels: Sequence[str]) -> int:
    return max(1, min(4, 54 // (max(map(cell_len, labels)) + 7)))


def _list_registered_chinese_fonts() -> list[str]:
    registered = font_manager.get_font_names()
    return [font for font in _CHINESE_FONTS if font in registered]


def _register_new_system_fonts() -> None:
    """Add the fonts installed since matplotlib built its font cache, which it never refreshes."""
    registered_paths = {font.fname for font in font_manager.fontManager.ttflist}
    for path in set(font_manager.findSystemFonts()) - registered_paths:
        with suppress(OSError, RuntimeError, NotImplementedError):
            font_manager.fontManager.addfont(path)
