"""A paper's dataset tables and figure: images and instances by split, class and size."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib import colormaps, ticker
from matplotlib.figure import Figure

from rsablate.backups import BackupWriter
from rsablate.data.dataset import Dataset
from rsablate.reporting.document import BLANK, Column, Document, Table
from rsablate.reporting.figures.style import PAGE_WIDTH, PLOT_DPI, get_line_style, wrap_label
from rsablate.reporting.writers.documents import write_html, write_latex, write_markdown, write_word
from rsablate.reporting.writers.spreadsheet import escape_formula, write_frame

# The exclusive upper limit of each size bin, as the square root of a box's area in original pixels.
COCO_SIZE_LIMITS = {"small": 32, "medium": 96, "large": math.inf}
AITOD_SIZE_LIMITS = {"very_tiny": 8, "tiny": 16, "small": 32, "medium": math.inf}
MAX_PLOTTED_CLASSES = 30
TOTAL_LABEL = "All"


def write_dataset_report(dataset: Dataset, command: str, writer: BackupWriter) -> None:
    """Write dataset.{md,tex,docx,html,csv} and figures/dataset.{png,pdf} to the directory of `writer`."""
    size_limits = AITOD_SIZE_LIMITS if dataset.settings.protocol == "aitod" else COCO_SIZE_LIMITS
    instances = _list_instances(dataset, size_limits)
    figure = _plot_dataset(dataset, instances)
    with writer.write(writer.directory / "figures/dataset.png") as path:
        figure.savefig(path, format="png", dpi=PLOT_DPI, pil_kwargs={"compress_level": 3})
    figure.set_layout_engine("none")  # the PDF reuses the layout of the PNG
    with writer.write(writer.directory / "figures/dataset.pdf") as path:
        figure.savefig(path, format="pdf", metadata={"CreationDate": None})

    size_note = _describe_sizes(size_limits)
    tables = [
        _build_split_table(dataset, instances, size_note),
        _build_class_table(dataset, instances, size_note),
    ]
    document = Document(f"Dataset {dataset.name}", command, tables, len(tables))
    captions = {"figures/dataset.png": f"(a) Instances by class and size. (b) Sizes by split. {size_note}"}
    writers: dict[str, Callable[..., None]] = {
        "md": write_markdown,
        "tex": write_latex,
        "docx": write_word,
        "html": partial(write_html, captions=captions, notes=[]),
    }
    for suffix, write_document in writers.items():
        with writer.write(writer.directory / f"dataset.{suffix}") as path:
            write_document(path, document)
    with writer.write(writer.directory / "dataset.csv") as path:
        write_frame(path, _build_count_frame(dataset, instances))


def _list_instances(dataset: Dataset, size_limits: Mapping[str, float]) -> pd.DataFrame:
    """Return the boxes that are not crowd regions, with the columns `split`, `size` and `size_bin`."""
    boxes = dataset.boxes[~dataset.boxes["crowd"]]
    sizes = np.sqrt((boxes["x2"] - boxes["x1"]) * (boxes["y2"] - boxes["y1"]))
    return boxes.assign(
        split=dataset.images["split"].to_numpy()[boxes["image_index"].to_numpy()],
        size=sizes,
        size_bin=pd.cut(sizes, [0, *size_limits.values()], right=False, labels=list(size_limits)),
    )


def _list_splits(dataset: Dataset) -> list[str]:
    return list(dataset.count_boxes_per_class().columns)


def _group_by_class(dataset: Dataset, instances: pd.DataFrame) -> list[pd.DataFrame]:
    groups, no_instances = dict(list(instances.groupby("class_id"))), instances[:0]
    return [groups.get(class_id, no_instances) for class_id in range(len(dataset.class_names))]


def _count_by_size(instances: pd.DataFrame) -> dict[str, int]:
    return instances["size_bin"].value_counts(sort=False).to_dict()


def _format_size_name(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _describe_sizes(size_limits: Mapping[str, float]) -> str:
    *bounded, (last_name, _) = size_limits.items()
    bins = ", ".join(f"{name.replace('_', ' ')} under {limit}" for name, limit in bounded)
    return f"Size is the square root of a box's area in original pixels: {bins}, {last_name} otherwise."


def _summarize_sizes(instances: pd.DataFrame) -> dict[str, int | float]:
    counts = {_format_size_name(name): count for name, count in _count_by_size(instances).items()}
    return counts | {"Median size": instances["size"].median()}


def _create_columns(rows: list[dict[str, int | float]]) -> list[Column]:
    def format_cell(value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else BLANK if math.isnan(value) else f"{value:,.1f}"

    return [Column(heading, [format_cell(row[heading]) for row in rows]) for heading in rows[0]]


def _build_split_table(dataset: Dataset, instances: pd.DataFrame, size_note: str) -> Table:
    images, boxes, image_indices = dataset.images, dataset.boxes, {}
    for split in _list_splits(dataset):
        image_indices[split.capitalize()] = indices = images.index[images["split"] == split]
        if split == dataset.scored_split:
            image_indices |= {
                f"{split.capitalize()}, {name}": indices.intersection(members)
                for name, members in dataset.subsets.items()
            }
    image_indices[TOTAL_LABEL] = images.index
    optional_counts = {
        "Difficult": instances[instances["difficult"]],
        "Crowd regions": boxes[boxes["crowd"]],
        "Ignored regions": dataset.ignored_regions,
    }
    rows = []
    for indices in image_indices.values():
        selected = instances[instances["image_index"].isin(indices)]
        per_image = len(selected) / len(indices) if len(indices) else math.nan
        rows.append(
            {"Images": len(indices), "Instances": len(selected), "Per image": per_image}
            | _summarize_sizes(selected)
            | {
                heading: int(table["image_index"].isin(indices).sum())
                for heading, table in optional_counts.items()
                if len(table)
            }
        )
    caption = f"Dataset {dataset.name}, with {dataset.split_description}. {size_note}"
    notes = ["Crowd regions are not counted as instances."] if boxes["crowd"].any() else []
    labels = [Column("Split", list(image_indices), "left")]
    return Table(
        "Images and instances by split", caption, labels, _create_columns(rows), [len(rows) - 1], notes
    )


def _build_class_table(dataset: Dataset, instances: pd.DataFrame, size_note: str) -> Table:
    splits, groups = _list_splits(dataset), [*_group_by_class(dataset, instances), instances]
    rows = [
        {"Images": group["image_index"].nunique(), "Instances": len(group)}
        | {split.capitalize(): int((group["split"] == split).sum()) for split in splits}
        | _summarize_sizes(group)
        for group in groups
    ]
    caption = f"Dataset {dataset.name}. Images counts those that contain an instance. {size_note}"
    labels = [Column("Class", [*dataset.class_names, TOTAL_LABEL], "left")]
    return Table(
        "Instances by class, split and size", caption, labels, _create_columns(rows), [len(rows) - 1]
    )


def _build_count_frame(dataset: Dataset, instances: pd.DataFrame) -> pd.DataFrame:
    """Return a record per split and class, and each split's total, whose `class_name` is empty."""
    records = []
    for split in _list_splits(dataset):
        selected = instances[instances["split"] == split]
        groups = [*zip(dataset.class_names, _group_by_class(dataset, selected), strict=True), ("", selected)]
        for name, group in groups:
            image_count = group["image_index"].nunique() if name else (dataset.images["split"] == split).sum()
            record = {"split": split, "class_name": escape_formula(name), "images": image_count}
            records.append(record | {"instances": len(group)} | _count_by_size(group))
    return pd.DataFrame(records)


def _plot_dataset(dataset: Dataset, instances: pd.DataFrame) -> Figure:
    counts = pd.DataFrame(map(_count_by_size, _group_by_class(dataset, instances)), dataset.class_names)
    counts = counts.iloc[np.argsort(-counts.sum(axis=1).to_numpy(), kind="stable")[:MAX_PLOTTED_CLASSES]]
    figure = Figure((PAGE_WIDTH, max(2.3, 0.9 + 0.16 * len(counts))), layout="constrained")
    class_axes, size_axes = figure.subplots(1, 2, width_ratios=[5, 4])

    positions, totals = np.arange(len(counts)), np.zeros(len(counts), np.int64)
    for name, color in zip(counts, colormaps["Blues"](np.linspace(0.95, 0.3, counts.shape[1])), strict=True):
        bars = class_axes.barh(
            positions, counts[name], 0.7, totals, color=color, label=_format_size_name(name)
        )
        totals = totals + counts[name].to_numpy()
    class_axes.bar_label(bars, [f"{total:,}" for total in totals], padding=2, size=7)
    class_axes.set_yticks(positions, [wrap_label(name, 28) for name in counts.index])
    padding = max(0, 4 - len(counts)) / 2  # keeps the bars of a few classes thin
    class_axes.set(xlim=(0, max(1, totals.max()) * 1.15), ylim=(len(counts) - 0.4 + padding, -0.6 - padding))
    class_axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    class_axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    is_truncated = len(counts) < len(dataset.class_names)
    class_axes.set_xlabel("(a) Instances" + f" of the {len(counts)} most frequent classes" * is_truncated)

    log_sizes = np.log2(instances["size"])
    edges = np.arange(math.floor(log_sizes.min()), math.floor(log_sizes.max()) + 1.1, 0.25)
    for index, split in enumerate(_list_splits(dataset)):
        histogram, _ = np.histogram(log_sizes[instances["split"] == split], edges)
        style = get_line_style(index)
        size_axes.stairs(
            100 * histogram / max(1, histogram.sum()), 2**edges, label=split.capitalize(), **style
        )
    size_axes.set_xscale("log", base=2)
    size_axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    size_axes.set(xlabel="(b) Size (pixels)", ylabel="Instances of the split (%)")
    for axes in (class_axes, size_axes):
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, columnspacing=1, handlelength=1.4)
    return figure
