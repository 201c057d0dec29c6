"""The figures in a report's pictures/ directory: detections and heat maps on dataset images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from rsablate.data.dataset import Dataset
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.errors import UserError
from rsablate.evaluation.matching import Matches, match_predictions
from rsablate.reporting.figures.selection import CaptionedFigure, Selection
from rsablate.reporting.figures.style import PAGE_WIDTH, wrap_label
from rsablate.reporting.labels import join_unique

_MAX_DETECTION_IMAGES = 3
_MAX_THUMBNAIL_SIDE = 800  # pixels
_MAX_PANEL_HEIGHT = 2.6  # inches


class _BoxStyle(NamedTuple):
    label: str
    color: str
    line_style: str
    line_width: float


# For true positives, false positives and false negatives, in that order.
_BOX_STYLES = (
    _BoxStyle("Hit", "#00e5ff", "-", 0.5),
    _BoxStyle("False alarm", "#ffd400", "--", 0.9),
    _BoxStyle("Miss", "#ff2020", "-", 0.9),
)


@dataclass(frozen=True)
class _Thumbnail:
    """A downscaled image with the size of the original, in whose pixels boxes are given."""

    pixels: np.ndarray  # (H, W, 3) uint8
    original_width: int
    original_height: int

    @property
    def extent(self) -> tuple[int, int, int, int]:
        return 0, self.original_width, self.original_height, 0


def draw_detections(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield the images where the best variant most reduces, and most increases, the baseline's errors."""
    runs = selection.select_paired_runs()
    if len(runs) < 2:
        return
    labels = [variant.label for variant in runs]
    matches = [
        match_predictions(run.read_predictions(), run.read_ground_truth(), run.metrics["confidence"] or 0)
        for run in runs.values()
    ]
    baseline_errors, variant_errors = map(_count_errors_per_image, matches)
    reductions = baseline_errors.sub(variant_errors, fill_value=0).sort_index()
    seeds = join_unique((run.seed for run in runs.values()), " and ")
    for outcome, comparative, margins in (("better", "fewer", reductions), ("worse", "more", -reductions)):
        image_names = list(margins[margins > 0].nlargest(_MAX_DETECTION_IMAGES).index)
        if image_names:
            caption = (
                f"Where {labels[1]} makes {comparative} errors than {labels[0]} by the most (seed {seeds}). "
                f"It makes fewer on {(reductions > 0).sum()} images and more on {(reductions < 0).sum()}. "
                f"From the left: {', '.join(image_names)}."
            )
            figure = _draw_detection_grid(selection, image_names, labels, matches)
            yield CaptionedFigure(f"pictures/variant_{outcome}", figure, caption)


def draw_heat_maps(selection: Selection) -> Iterator[CaptionedFigure]:
    """Yield the stored activation maps of the baseline and the best variant, overlaid on their images."""
    runs = selection.select_paired_runs()
    maps_by_run = [run.read_activation_maps() for run in runs.values()]
    image_names = [name for name in maps_by_run[0] if name in maps_by_run[-1]]
    thumbnails = [_read_thumbnail(selection.dataset, name) for name in image_names]
    figure, grid = _draw_image_grid(
        thumbnails, ["Image", *(variant.label for variant in runs)], text_height=0.1
    )
    for maps, axes_row in zip(maps_by_run, grid[1:], strict=True):
        for name, thumbnail, axes in zip(image_names, thumbnails, axes_row, strict=True):
            axes.imshow(
                maps[name],
                "turbo",
                vmin=0,
                vmax=1,
                alpha=0.5,
                extent=thumbnail.extent,
                interpolation="bilinear",
            )
    seeds = join_unique((run.seed for run in runs.values()), " and ")
    caption = (
        f"Strength of the features that reach the head, from blue to red (seed {seeds}). Each map has its "
        f"own scale. The images are fixed, not chosen by result. From the left: {', '.join(image_names)}."
    )
    yield CaptionedFigure("pictures/heat_maps", figure, caption)


def _count_errors_per_image(matches: Matches) -> pd.Series:
    """Return false negatives plus false positives, indexed by image name."""
    return pd.concat(
        [boxes["image"].astype(str) for boxes in (matches.false_negatives, matches.false_positives)]
    ).value_counts()


def _draw_detection_grid(
    selection: Selection, image_names: list[str], labels: list[str], matches_by_run: list[Matches]
) -> Figure:
    thumbnails = [_read_thumbnail(selection.dataset, name) for name in image_names]
    figure, grid = _draw_image_grid(thumbnails, labels, text_height=0.75)
    for matches, axes_row in zip(matches_by_run, grid, strict=True):
        for name, axes in zip(image_names, axes_row, strict=True):
            _draw_boxes(axes, matches, name)
    handles = [
        Patch(label=style.label, fc="0.35", ec=style.color, ls=style.line_style) for style in _BOX_STYLES
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def _draw_boxes(axes: Axes, matches: Matches, image_name: str) -> None:
    true_positives, false_positives, false_negatives = (
        boxes.loc[boxes["image"] == image_name, BOX_COLUMNS].to_numpy(float)
        for boxes in (matches.true_positives, matches.false_positives, matches.false_negatives)
    )
    for boxes, style in zip((true_positives, false_positives, false_negatives), _BOX_STYLES, strict=True):
        polygons = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        axes.add_collection(
            PolyCollection(
                polygons, facecolor="none", edgecolor=style.color, ls=style.line_style, lw=style.line_width
            )
        )
    axes.set_title(f"{len(false_negatives)} missed, {len(false_positives)} false", pad=2)


def _read_thumbnail(dataset: Dataset, image_name: str) -> _Thumbnail:
    # The stored name selects one of the dataset's images, and is never used as a path.
    indices = np.flatnonzero(dataset.images["image"] == image_name)
    if not len(indices):
        raise UserError(f"the run names the image {image_name!r}, which is not in its dataset")
    image = Image.fromarray(dataset.read_image(indices[0]))
    width, height = image.size
    image.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE))
    return _Thumbnail(np.asarray(image), width, height)


def _draw_image_grid(
    thumbnails: Sequence[_Thumbnail], labels: Sequence[str], text_height: float
) -> tuple[Figure, list[list[Axes]]]:
    """Draw one row of all `thumbnails` per label, and reserve `text_height` inches for titles and legend."""
    aspect_ratios = [thumbnail.original_width / thumbnail.original_height for thumbnail in thumbnails]
    panel_height = min((PAGE_WIDTH - 0.5) / sum(aspect_ratios), _MAX_PANEL_HEIGHT)
    size = (
        max(panel_height * sum(aspect_ratios) + 0.5, 3.0),
        (panel_height + 0.05) * len(labels) + text_height,
    )
    figure = Figure(size, layout="compressed")
    grid = figure.subplots(len(labels), len(thumbnails), squeeze=False, width_ratios=aspect_ratios)
    for label, axes_row in zip(labels, grid, strict=True):
        axes_row[0].set_ylabel(wrap_label(label, max(10, round(15 * panel_height))))
        for thumbnail, axes in zip(thumbnails, axes_row, strict=True):
            axes.imshow(thumbnail.pixels, extent=thumbnail.extent)
            axes.set(xticks=[], yticks=[], autoscale_on=False, frame_on=False)
    return figure, grid.tolist()
