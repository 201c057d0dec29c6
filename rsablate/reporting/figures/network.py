"""The network diagram that `describe` draws: one row per level, with the changed layers marked."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Patch, Rectangle
from matplotlib.path import Path as LinePath

from rsablate.backups import BackupWriter
from rsablate.reporting.figures.style import get_rc_settings, wrap_label
from rsablate.reporting.labels import format_option_label

log = logging.getLogger(__name__)

# Lengths are in inches. The y axis points down.
BOX_WIDTH, LINE_HEIGHT = 0.95, 0.165
COLUMN_GAP, ROW_GAP = 0.3, 0.26
LEFT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.6, 0.3, 0.1
LANE_OFFSETS = (0.0, 0.05, -0.05, 0.09, -0.09)  # of parallel edges from the middle of a gap
MAX_LABEL_LENGTH = 20
LINE_COLOR = "0.25"
# The bold text and the darker fill keep a changed layer distinct in greyscale.
LAYER_COLORS = {False: "#eef3f8", True: "#f6bd6b"}
# Labels of the base models' layers by class name, and by slot where the class is a generic container.
TYPE_LABELS = {
    "Nearest": "Upsample", "CrossStage": "CSP", "ELANBlock": "ELAN", "MaxPool2d": "MaxPool",
    "WeightedConcat": "Weighted concat", "WeightedSum": "Weighted sum", "AdaptiveFusion": "Adaptive fusion",
    "ScaleSequenceFusion": "SSFF", "ChannelPositionAttention": "CPAM", "PoolAndStride": "MaxPool + Conv",
    "PartialSelfAttention": "PSA",
}  # fmt: skip
CONTAINER_LABELS = {"stem": "Stem", "pyramid_pooling": "SPP"}

Point = tuple[float, float]


@dataclass(eq=False)
class Node:
    """A box of the diagram: consecutive layers of one stage whose outputs have one level."""

    stage: str
    level: int
    lines: list[tuple[str, bool]] = field(default_factory=list)  # each layer's label, and whether it changed
    sources: list["Node"] = field(default_factory=list)
    column: int = 0

    @property
    def section(self) -> str:
        group = self.stage.partition(".")[0]
        return {"backbone": "Backbone", "head": "Head"}.get(group, "Neck")


def save_network_figure(description: Mapping[str, Any], directory: Path) -> list[Path]:
    """Write network.svg and network.pdf for the result of `describe_variant`, and return their paths.

    An existing file with other content is moved to a backup directory.
    """
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    paths = [directory / "network.svg", directory / "network.pdf"]
    writer = BackupWriter(directory)
    # Without dates and random element ids, the same diagram has the same bytes and needs no backup.
    with matplotlib.style.context(["default", get_rc_settings(), {"svg.hashsalt": "rsablate"}]):
        figure = draw_network(description)
        for path, date_key in zip(paths, ("Date", "CreationDate"), strict=True):
            with writer.write(path) as partial_path:
                figure.savefig(partial_path, format=path.suffix[1:], metadata={date_key: None})
    for note in writer.format_notes():
        log.warning("%s", note)
    return paths


def draw_network(description: Mapping[str, Any]) -> Figure:
    """Return the diagram of the result of `describe_variant`."""
    nodes = group_layers(description["layers"])
    for node in nodes:
        if node.section == "Head" and node.level not in description["base_levels"]:
            node.lines = [(label, True) for label, _ in node.lines]
    _assign_columns(nodes)
    grid = Grid(nodes)
    figure = Figure((grid.width, grid.height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, grid.width), ylim=(grid.height, 0))
    axes.set_axis_off()
    for node in nodes:
        _draw_node(axes, grid, node)
        for source in node.sources:
            axes.add_patch(_make_arrow(grid.route_edge(source, node)))
    _draw_headings(axes, grid, nodes, description["image_size"])
    if any(is_changed for node in nodes for _, is_changed in node.lines) or _get_activation(description):
        _draw_legend(figure, description)
    return figure


def group_layers(layers: Sequence[Mapping[str, Any]]) -> list[Node]:
    """Return the nodes of `layers` in execution order. A layer with several levels has a node at each."""
    nodes: list[Node] = []
    node_by_output: dict[tuple[int, int], Node] = {}
    for index, layer in enumerate(layers):
        levels = list(dict.fromkeys(layer["levels"]))
        for level in levels:
            sources = [
                node_by_output[row, at] for row, at in layer["inputs"] if len(levels) == 1 or at == level
            ]
            if not layer["inputs"] and nodes and len(levels) > 1:  # a backbone option's consecutive levels
                sources = [nodes[-1]]
            if not nodes or (nodes[-1].stage, nodes[-1].level) != (layer["stage"], level):
                # Attention before the head joins the head's box, which runs after all of that attention.
                is_continued = layer["slot"] == "head" and [source.section for source in sources] == ["Head"]
                node = sources[0] if is_continued else Node(layer["stage"], level)
                nodes += [] if is_continued else [node]
            else:
                node = nodes[-1]
            node.lines += _format_lines(layer)
            node.sources += [
                source for source in dict.fromkeys(sources) if source not in (node, *node.sources)
            ]
            node_by_output[index, level] = node
    return nodes


def _format_lines(layer: Mapping[str, Any]) -> list[tuple[str, bool]]:
    slot, type_name = layer["slot"], layer["type"]
    if layer["option"] and layer["changed"]:
        label = format_option_label(slot, layer["option"])
    elif slot == "head":
        label = "Detect"
    elif type_name == "Sequential":
        label = CONTAINER_LABELS.get(slot, "Conv stack")
    else:
        label = TYPE_LABELS.get(type_name, type_name)
    label = "-".join([label, *(format_option_label(*content) for content in layer["contains"])])
    return [(line, layer["changed"]) for line in wrap_label(label, MAX_LABEL_LENGTH).splitlines()]


def _assign_columns(nodes: Sequence[Node]) -> None:
    """Put each node right of its sources, or directly above or below a source in the same section."""
    occupied_cells: set[tuple[int, int]] = set()
    for node in nodes:
        if node.section == "Head":
            node.column = 1 + max(other.column for other in nodes if other.section != "Head")
        elif node.section == "Neck" or node.sources:
            node.column = max(
                (
                    source.column + (source.section != node.section or abs(source.level - node.level) != 1)
                    for source in node.sources
                ),
                default=1,
            )
        while (node.column, node.level) in occupied_cells:
            node.column += 1
        occupied_cells.add((node.column, node.level))


class Grid:
    """The positions of `nodes`, and the routes of the edges between them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.row_centres: dict[int, float] = {}
        self._row_heights: dict[int, float] = {}
        y = TOP_MARGIN
        for level in sorted({node.level for node in nodes}):
            height = LINE_HEIGHT * max(len(node.lines) for node in nodes if node.level == level)
            self.row_centres[level], self._row_heights[level] = y + height / 2, height
            y += height + ROW_GAP
        self.height = y + BOTTOM_MARGIN
        self.width = self.get_left(max(node.column for node in nodes) + 1) - COLUMN_GAP / 2
        # The node in each (column, level) cell, or the source of the edge that crosses it.
        self._cell_owners = {(node.column, node.level): node for node in nodes}
        self._lanes: dict[tuple[str, int], list[Node]] = {}

    def get_left(self, column: int) -> float:
        return LEFT_MARGIN + column * (BOX_WIDTH + COLUMN_GAP)

    def get_top(self, node: Node) -> float:
        return self.row_centres[node.level] - LINE_HEIGHT * len(node.lines) / 2

    def route_edge(self, source: Node, target: Node) -> list[Point]:
        """Return the corners of an orthogonal line from `source` to `target` that crosses no box."""
        direction = (target.level > source.level) - (target.level < source.level)
        source_y, target_y = self.row_centres[source.level], self.row_centres[target.level]
        source_right, target_left = self.get_left(source.column) + BOX_WIDTH, self.get_left(target.column)
        target_x = target_left + BOX_WIDTH / 2
        vertical_end = (target_x, target_y - direction * LINE_HEIGHT * len(target.lines) / 2)
        is_adjacent = abs(target.level - source.level) == 1
        if source.column == target.column and is_adjacent:
            return [(target_x, source_y + direction * LINE_HEIGHT * len(source.lines) / 2), vertical_end]
        cells = [(column, source.level) for column in range(source.column + 1, target.column + is_adjacent)]
        is_free = all(self._cell_owners.get(cell, source) is source for cell in cells)
        if is_free and source.column < target.column and (is_adjacent or not direction):
            self._cell_owners |= dict.fromkeys(cells, source)
            end = [(target_x, source_y), vertical_end] if direction else [(target_left, target_y)]
            return [(source_right, source_y), *end]
        # Along the gap between the columns, then along the gap beside the target's row.
        side = direction or 1
        x = source_right + COLUMN_GAP / 2 - 0.03 + self._get_lane_offset("column", source.column, source)
        y = target_y - side * (self._row_heights[target.level] + ROW_GAP) / 2
        y += self._get_lane_offset("row", target.level - (side > 0), source)
        end_x = target_left + BOX_WIDTH / 6 + 0.07 * (target.sources.index(source) % 4)
        end_y = target_y - side * LINE_HEIGHT * len(target.lines) / 2
        return [(source_right, source_y), (x, source_y), (x, y), (end_x, y), (end_x, end_y)]

    def _get_lane_offset(self, axis: str, gap_index: int, source: Node) -> float:
        """Return the offset of the lane that the edges from `source` share in a gap."""
        sources = self._lanes.setdefault((axis, gap_index), [])
        if source not in sources:
            sources.append(source)
        return LANE_OFFSETS[sources.index(source) % len(LANE_OFFSETS)]


def _make_arrow(points: list[Point]) -> FancyArrowPatch:
    return FancyArrowPatch(
        path=LinePath(points), arrowstyle="-|>,head_length=3,head_width=1.5", color=LINE_COLOR, linewidth=0.6
    )


def _draw_node(axes: Axes, grid: Grid, node: Node) -> None:
    left = grid.get_left(node.column)
    for index, (label, is_changed) in enumerate(node.lines):
        top = grid.get_top(node) + index * LINE_HEIGHT
        box = Rectangle((left, top), BOX_WIDTH, LINE_HEIGHT, edgecolor=LINE_COLOR, linewidth=0.5)
        box.set_facecolor(LAYER_COLORS[is_changed])
        axes.add_patch(box)
        axes.text(
            left + BOX_WIDTH / 2,
            top + LINE_HEIGHT / 2,
            label,
            ha="center",
            va="center_baseline",
            size=7.5 if len(label) < 16 else 6.5,
            weight="bold" if is_changed else "normal",
        )


def _draw_headings(axes: Axes, grid: Grid, nodes: Sequence[Node], image_size: int) -> None:
    for level, y in grid.row_centres.items():
        side = image_size >> level
        axes.text(LEFT_MARGIN / 2, y, f"P{level}\n{side}×{side}", ha="center", va="center", size=7)
    for section in dict.fromkeys(node.section for node in nodes):
        columns = [node.column for node in nodes if node.section == section]
        left, right = grid.get_left(min(columns)), grid.get_left(max(columns)) + BOX_WIDTH
        axes.text((left + right) / 2, TOP_MARGIN - 0.13, section, ha="center", size=9, weight="bold")
        axes.plot([left, right], [TOP_MARGIN - 0.08] * 2, color=LINE_COLOR, linewidth=0.6)


def _get_activation(description: Mapping[str, Any]) -> str | None:
    activation = description["slots"]["activation"]
    return None if activation == "model_default" else format_option_label("activation", activation)


def _draw_legend(figure: Figure, description: Mapping[str, Any]) -> None:
    model = format_option_label("model", description["slots"]["model"])
    labels = [f"As in {model}", "Changed or added"]
    handles = [Patch(facecolor=color, edgecolor=LINE_COLOR, linewidth=0.5) for color in LAYER_COLORS.values()]
    if activation := _get_activation(description):
        labels.append(f"Activation: {activation}")
        handles.append(Patch(visible=False))
    figure.legend(handles, labels, loc="lower center", ncols=len(labels), borderaxespad=0)
