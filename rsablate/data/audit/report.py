"""The audit's output: its lists and its diagnostic figures."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from rsablate.backups import BackupWriter
from rsablate.data.audit.analysis import is_cross_split
from rsablate.data.dataset import Dataset
from rsablate.data.problems import ProblemKind

CONTACT_SHEET_IMAGE_COUNT = 24
PAIRS_PER_PAGE = 12
MAX_PAIR_PAGES = 5
COLUMN_COUNT = 6
CELL_INCHES = 2.0
THUMBNAIL_SIDE = 400
MAX_LEGEND_CLASSES = 40
# The ten saturated colors of tab20, then its ten light ones.
CLASS_COLORS = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])


def write_audit_report(dataset: Dataset, audit_results: dict[str, Any], writer: BackupWriter) -> None:
    """Write audit.json, split.json, problems.txt and pictures/ to the directory of `writer`."""
    split_images = dataset.images.groupby("split")["image"].agg(list).to_dict()
    for name, content in (("audit.json", audit_results), ("split.json", split_images)):
        writer.write_text(writer.directory / name, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
    problem_lines = [f"{problem} [{problem.kind.name}]\n" for problem in dataset.problems]
    writer.write_text(writer.directory / "problems.txt", "".join(problem_lines))
    for stem, figure in plot_audit_figures(dataset):
        with writer.write(writer.directory / "pictures" / f"{stem}.png") as partial_path:
            figure.savefig(partial_path, format="png", dpi=150, pil_kwargs={"compress_level": 1})


def plot_audit_figures(dataset: Dataset) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with its file stem. Overlapping pairs that cross splits come before the others."""
    yield "box_sizes", _plot_box_sizes(dataset)
    yield "contact_sheet", _plot_contact_sheet(dataset)
    if dataset.overlaps is not None:
        pairs = dataset.overlaps[np.argsort(~is_cross_split(dataset, dataset.overlaps), kind="stable")]
        for page, start in enumerate(range(0, len(pairs), PAIRS_PER_PAGE)[:MAX_PAIR_PAGES], 1):
            page_pairs = pairs[start : start + PAIRS_PER_PAGE]
            title = f"Page {page}: {len(page_pairs)} of the {len(pairs):,} overlapping pairs"
            yield (
                f"overlaps_{page}",
                _plot_pairs(dataset, page_pairs, f"{title}; red ones are in different splits"),
            )


def _plot_box_sizes(dataset: Dataset) -> Figure:
    boxes = dataset.boxes
    sides = np.sqrt((boxes["x2"] - boxes["x1"]) * (boxes["y2"] - boxes["y1"]))
    splits = list(dataset.count_boxes_per_class().columns)
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    bins = np.geomspace(sides.min() / 1.2, sides.max() * 1.2, 40).tolist()
    axes.hist(
        [sides[dataset.get_split_boxes(split).index] for split in splits], bins, stacked=True, label=splits
    )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(xlabel="Square root of box area, in original pixels", ylabel="Boxes")
    axes.set_title(f"Median {sides.median():.0f} px; {(sides < 32).mean():.0%} under 32 px")
    axes.legend()
    return figure


def _plot_contact_sheet(dataset: Dataset) -> Figure:
    """Show one image per class, up to four whose labels are rotated or missing, then random images."""
    shuffled = dataset.images.sample(frac=1, random_state=0)
    class_examples = dataset.boxes.sample(frac=1, random_state=0).drop_duplicates("class_id")["image_index"]
    suspect_kinds = (ProblemKind.background, ProblemKind.turned)
    suspect_files = {problem.file for problem in dataset.problems if problem.kind in suspect_kinds}
    candidates = [
        *class_examples,
        *shuffled.index[shuffled["image"].isin(suspect_files)][:4],
        *shuffled.index,
    ]
    image_indices = list(dict.fromkeys(candidates))[:CONTACT_SHEET_IMAGE_COUNT]
    figure, cells = _create_grid(len(image_indices))
    for axes, image_index in zip(cells, image_indices, strict=True):
        _draw_thumbnail(axes, dataset, image_index, "black")
        boxes = dataset.boxes[dataset.boxes["image_index"] == image_index]
        polygons = boxes[["x1", "y1", "x2", "y1", "x2", "y2", "x1", "y2"]].to_numpy().reshape(-1, 4, 2)
        colors = CLASS_COLORS[boxes["class_id"].to_numpy() % len(CLASS_COLORS)]
        axes.add_collection(PolyCollection(polygons, facecolors="none", edgecolors=colors, linewidths=0.8))
    names = dataset.class_names[:MAX_LEGEND_CLASSES]
    patches = [Patch(color=CLASS_COLORS[class_id % len(CLASS_COLORS)]) for class_id in range(len(names))]
    labels = [f"{class_id} {name[:30]}" for class_id, name in enumerate(names)]
    figure.legend(patches, labels, loc="outside lower center", ncols=min(7, len(names)))
    return figure


def _plot_pairs(dataset: Dataset, pairs: np.ndarray, title: str) -> Figure:
    figure, cells = _create_grid(pairs.size)
    title_colors = np.where(is_cross_split(dataset, pairs), "#c00000", "black").tolist()
    for cell_index, (axes, image_index) in enumerate(zip(cells, pairs.ravel(), strict=True)):
        pair_index, member = divmod(cell_index, 2)
        _draw_thumbnail(
            axes, dataset, image_index, title_colors[pair_index], f"{pair_index + 1}{'ab'[member]}  "
        )
    figure.suptitle(title)
    return figure


def _create_grid(cell_count: int) -> tuple[Figure, Sequence[Axes]]:
    row_count = math.ceil(cell_count / COLUMN_COUNT)
    figure = Figure((COLUMN_COUNT * CELL_INCHES, row_count * CELL_INCHES + 0.5), layout="constrained")
    return figure, [figure.add_subplot(row_count, COLUMN_COUNT, index + 1) for index in range(cell_count)]


def _draw_thumbnail(
    axes: Axes, dataset: Dataset, image_index: int, title_color: str, title_prefix: str = ""
) -> None:
    image = dataset.images.iloc[image_index]
    thumbnail = Image.fromarray(dataset.read_image(image_index))
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    axes.imshow(thumbnail, extent=(0, image["width"], image["height"], 0))
    path = image["image"] if len(image["image"]) <= 28 else f"…{image['image'][-27:]}"
    axes.set_title(f"{title_prefix}{path} ({image['split']})", color=title_color, pad=2)
    axes.set_axis_off()
