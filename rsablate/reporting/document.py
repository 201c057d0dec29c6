"""The format-independent model of a report's tables. All text is unescaped; each writer escapes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from textwrap import wrap
from typing import Literal

from rich.cells import cell_len

TICK = "✓"
BLANK = "–"


def format_signed(value: float, digits: int) -> str:
    """Return `value` with `digits` decimals and an explicit sign. The minus sign is U+2212."""
    return f"{value:+z.{digits}f}".replace("-", "−")


@dataclass(frozen=True)
class Column:
    """A heading and one formatted cell per table row."""

    heading: str
    cells: list[str]
    align: Literal["left", "center", "right"] = "right"
    bold: list[int] = field(default_factory=list)  # indices into `cells`
    joined: bool = False  # whether `Table.split_to_width` keeps it with the previous column

    @property
    def width(self) -> int:
        """The width in character cells, with the heading wrapped between words."""
        return max(map(cell_len, [*self.heading.split(), *self.cells]))

    @property
    def heading_lines(self) -> list[str]:
        return wrap(self.heading, self.width, break_long_words=False, break_on_hyphens=False)


@dataclass(frozen=True)
class Table:
    """A captioned table. In its methods, `page_width` and the `gap` between columns are in characters."""

    title: str
    caption: str
    labels: list[Column]  # the columns that identify a row
    columns: list[Column]  # the data columns
    breaks: list[int] = field(default_factory=list)  # indices of the rows with a horizontal rule above
    notes: list[str] = field(default_factory=list)

    @property
    def all_columns(self) -> list[Column]:
        return self.labels + self.columns

    def iterate_rows(self) -> Iterator[list[tuple[str, bool]]]:
        """Yield each row as `(text, is_bold)` pairs."""
        for index in range(len(self.labels[0].cells)):
            yield [(column.cells[index], index in column.bold) for column in self.all_columns]

    def compute_column_widths(self, page_width: int, gap: int) -> list[int]:
        """Return the width of each of `all_columns`. Labels shrink to fit, to a quarter of `page_width`."""
        unused_width = page_width + gap - sum(column.width + gap for column in self.all_columns)
        max_label_width = max(max(column.width for column in self.labels) + unused_width, page_width // 4)
        label_widths = [min(column.width, max_label_width) for column in self.labels]
        return label_widths + [column.width for column in self.columns]

    def split_to_width(self, page_width: int, gap: int) -> list["Table"]:
        """Distribute the data columns over tables that each fit `page_width` and repeat the labels."""
        label_widths = self.compute_column_widths(page_width, gap)[: len(self.labels)]
        available_width = page_width + gap - sum(width + gap for width in label_widths)
        parts: list[list[Column]] = [[]]
        for column in self.columns:
            if parts[-1] and sum(other.width + gap for other in [*parts[-1], column]) > available_width:
                parts.append([parts[-1].pop()] if column.joined and len(parts[-1]) > 1 else [])
            parts[-1].append(column)
        return [replace(self, columns=columns) for columns in parts]


@dataclass(frozen=True)
class Document:
    """The tables of one report."""

    title: str
    command: str
    tables: list[Table]
    console_table_count: int  # the number of leading tables that the console shows
