"""Tables for a terminal, restricted to characters that every Windows console can display."""

import sys
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from rsablate.reporting.document import BLANK, TICK, Column, Document, Table

_ASCII_REPLACEMENTS = str.maketrans({TICK: "yes", BLANK: "-", "−": "-", "×": "x", "²": "^2", "Δ": "Diff."})
_HORIZONTAL_RULES = box.Box("    \n    \n -- \n    \n -- \n    \n    \n    \n", ascii=True)


def print_document(document: Document) -> None:
    """Print the console tables of `document` to stdout, split to the terminal's width."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(_transliterate_text(f"\n{document.title}"), style="bold")
    for table in document.tables[: document.console_table_count]:
        console.print(_transliterate_text(f"\n{table.title}"), style="bold")
        transliterated = replace(
            table, labels=_transliterate_columns(table.labels), columns=_transliterate_columns(table.columns)
        )
        for part in transliterated.split_to_width(console.width, gap=1):
            console.print(_build_rich_table(part, console.width))
            console.print()
        for paragraph in (table.caption, *(f"! {note}" for note in table.notes)):
            console.print(_transliterate_text(paragraph))
    console.print()


def print_lines(lines: list[str]) -> None:
    """Print `lines` to stdout without wrapping, so that paths can be copied."""
    for line in lines:
        print(_escape_unencodable(line))


def _build_rich_table(table: Table, console_width: int) -> RichTable:
    fits_padding = sum(column.width + 2 for column in table.all_columns) <= console_width
    rich_table = RichTable(
        box=_HORIZONTAL_RULES, show_edge=False, pad_edge=False, padding=(0, int(fits_padding), 0, 0)
    )
    for column, width in zip(
        table.all_columns, table.compute_column_widths(console_width, gap=1), strict=True
    ):
        rich_table.add_column(Text(column.heading), justify=column.align, overflow="fold", width=width)
    for index, row in enumerate(table.iterate_rows()):
        cells = (Text(text, style="bold" if is_bold else "") for text, is_bold in row)
        rich_table.add_row(*cells, end_section=index + 1 in table.breaks)
    return rich_table


def _transliterate_columns(columns: list[Column]) -> list[Column]:
    return [
        replace(
            column,
            heading=_transliterate_text(column.heading),
            cells=[_transliterate_text(cell.replace(" ± ", "±")) for cell in column.cells],
        )
        for column in columns
    ]


def _transliterate_text(text: str) -> str:
    return _escape_unencodable(text.translate(_ASCII_REPLACEMENTS))


def _escape_unencodable(text: str) -> str:
    # Redirected output on Windows uses the system code page, which may lack a label's characters.
    encoding = sys.stdout.encoding or "utf-8"
    if not "±".encode(encoding, "ignore"):
        text = text.replace("±", "+-")
    return text.encode(encoding, "backslashreplace").decode(encoding)
