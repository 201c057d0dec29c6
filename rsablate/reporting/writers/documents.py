"""Writers of a Document as Markdown, HTML, LaTeX and Word. The Jinja templates are in this directory."""

import base64
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from io import BytesIO
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import docx
from docx.document import Document as WordDocument
from docx.oxml import parse_xml
from docx.oxml.ns import qn
from docx.shared import Cm, Pt
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from rich.cells import cell_len

from rsablate.reporting.document import BLANK, TICK, Column, Document, Table

# In characters: \footnotesize text across 16 cm in LaTeX, and 8 pt text across 17 cm in Word.
_PRINT_PAGE_WIDTH = 100
_PRINT_COLUMN_GAP = 2


def _render_template(name: str, **context: Any) -> str:
    return _get_template_environment().get_template(name).render(context)


@cache
def _get_template_environment() -> Environment:
    return Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=select_autoescape(["html.jinja", "xml.jinja"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _remove_control_characters(text: str) -> str:
    """Replace line breaks and control characters, which XML and TeX reject, with spaces."""
    if text.isprintable():
        return text
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


# Markdown

# An underscore inside a word and a bracket that starts no link need no escape.
_MARKDOWN_INLINE_SYNTAX = re.compile(r"[\\`*<|&~$#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")
_MARKDOWN_BLOCK_MARKER = re.compile(r"^(\d*)([>+-]|[.)](?= ))")
_MARKDOWN_ALIGNMENTS = {"left": (":", "-"), "center": (":", ":"), "right": ("-", ":")}


def write_markdown(path: Path, document: Document) -> None:
    """Write `document` to `path` as GitHub-flavoured Markdown."""
    blocks = [f"# {_escape_markdown(document.title)}"]
    for table in document.tables:
        blocks += [
            f"## {_escape_markdown(table.title)}",
            _format_markdown_table(table),
            _escape_markdown_paragraph(table.caption),
        ]
        if table.notes:
            blocks.append("\n".join(f"- {_escape_markdown_paragraph(note)}" for note in table.notes))
    blocks += ["## Command", f"    {' '.join(document.command.splitlines())}"]
    path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8", newline="\n")


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_INLINE_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_markdown_paragraph(text: str) -> str:
    return _MARKDOWN_BLOCK_MARKER.sub(r"\1\\\2", _escape_markdown(text))


def _format_markdown_table(table: Table) -> str:
    header = [_escape_markdown(column.heading) for column in table.all_columns]
    body = [
        [f"**{_escape_markdown(text)}**" if is_bold else _escape_markdown(text) for text, is_bold in row]
        for row in table.iterate_rows()
    ]
    widths = [max(3, *map(cell_len, cells)) for cells in zip(header, *body, strict=True)]
    delimiter_row = [
        ("-" * (width - 2)).join(_MARKDOWN_ALIGNMENTS[column.align])
        for column, width in zip(table.all_columns, widths, strict=True)
    ]
    lines = []
    for row in (header, delimiter_row, *body):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


# HTML

_HTML_PAGE_WIDTH = 116  # characters


def write_html(path: Path, document: Document, captions: Mapping[str, str], notes: Sequence[str]) -> None:
    """Write `document` to `path` as one self-contained page.

    `captions` has the PNG files to embed, by path relative to `path.parent`. `notes` precede the figures.
    """
    figures = [
        {
            "file": name,
            "caption": caption,
            "data": base64.b64encode((path.parent / name).read_bytes()).decode(),
        }
        for name, caption in captions.items()
    ]
    page = _render_template(
        "page.html.jinja", document=document, figures=figures, notes=notes, page_width=_HTML_PAGE_WIDTH
    )
    path.write_text(page, encoding="utf-8", newline="\n")


# LaTeX

_LATEX_ROWS_PER_PAGE = 40
_LATEX_MAX_UNWRAPPED_HEADING = 7  # characters
_CJK_FONT_BY_ENCODING = {"gb2312": "gbsn", "big5": "bsmi"}


def _format_greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.title() if letter.isupper() else name.lower()}$"


_LATEX_ESCAPES = {
    # GB2312 includes Greek letters, but the names of losses and their keys must not require a CJK font.
    **{letter: _format_greek_command(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # At the start of a row, these would be parsed as an argument of the preceding line break.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "²": r"\textsuperscript{2}",
    TICK: r"$\surd$",
    BLANK: r"\textendash{}",
}


def write_latex(path: Path, document: Document) -> None:
    """Write `document` to `path` as booktabs tables, which pdflatex compiles alone or inside a paper."""
    floats = [
        {"table": part, "rows": rows, "continued": bool(part_index or page_index)}
        for table in document.tables
        for part_index, part in enumerate(table.split_to_width(_PRINT_PAGE_WIDTH, _PRINT_COLUMN_GAP))
        for page_index, rows in enumerate(batched(enumerate(part.iterate_rows()), _LATEX_ROWS_PER_PAGE))
    ]
    body = _render_template(
        "tables.tex.jinja",
        floats=floats,
        escape=escape_latex,
        format_heading=_format_latex_heading,
        format_column_spec=_format_latex_column_spec,
    )
    text = _render_template(
        "file.tex.jinja", body=body, float_count=len(floats), needs_cjk=r"\begin{CJK}" in body
    )
    path.write_text(text, encoding="utf-8", newline="\n")


def escape_latex(text: str) -> str:
    """Return LaTeX source that prints `text`. A character without a pdflatex font becomes its code point."""
    pieces = []
    for font, characters in groupby(_remove_control_characters(text), key=_select_latex_font):
        if font == "latin":
            escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in characters)
            pieces.append(re.sub("-(?=-)", "-{}", escaped))  # prevents the dash ligatures
        elif font:
            pieces.append(rf"\begin{{CJK}}{{UTF8}}{{{font}}}{''.join(characters)}\end{{CJK}}")
        else:
            pieces += [f"{{[}}U+{ord(character):04X}{{]}}" for character in characters]
    return "".join(pieces)


def _select_latex_font(character: str) -> str | None:
    if (
        character in _LATEX_ESCAPES
        or character.encode("cp1252", "ignore")
        or character.encode("cp1250", "ignore")
    ):
        return "latin"
    return next(
        (font for encoding, font in _CJK_FONT_BY_ENCODING.items() if character.encode(encoding, "ignore")),
        None,
    )


def _format_latex_column_spec(table: Table) -> str:
    """Return the argument of `tabular`. A label column that was narrowed becomes a paragraph column."""
    widths = table.compute_column_widths(_PRINT_PAGE_WIDTH, _PRINT_COLUMN_GAP)
    return "".join(
        f"p{{{0.45 * width:.1f}em}}" if width < column.width else column.align[0]
        for column, width in zip(table.all_columns, widths, strict=True)
    )


def _format_latex_heading(column: Column) -> str:
    """Return the heading, wrapped in a nested `tabular` if it is wider than its column."""
    if len(column.heading) <= max(column.width, _LATEX_MAX_UNWRAPPED_HEADING):
        return escape_latex(column.heading)
    lines = r"\\".join(map(escape_latex, column.heading_lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{column.align[0]}@{{}}}}{lines}\end{{tabular}}"


# Word

_WORD_TEXT_WIDTH = Cm(17).twips
_WORD_MAX_PROPERTY_LENGTH = 255


def write_word(path: Path, document: Document) -> None:
    """Write `document` to `path` as a .docx file of three-line tables."""
    word_document = _create_word_document(_remove_control_characters(document.title))
    for table_number, table in enumerate(document.tables, start=1):
        for part_index, part in enumerate(table.split_to_width(_PRINT_PAGE_WIDTH, _PRINT_COLUMN_GAP)):
            caption = word_document.add_paragraph()
            caption.paragraph_format.keep_with_next = True
            caption.paragraph_format.space_before = Pt(14)
            title = f"Table {table_number}. {table.title}{' (continued)' if part_index else ''}."
            caption.add_run(_remove_control_characters(title)).bold = True
            if part_index == 0:
                caption.add_run(f" {_remove_control_characters(table.caption)}")
            # Setting each cell through python-docx takes seconds for a few hundred rows.
            xml = _render_template(
                "table.xml.jinja",
                table=part,
                widths=_compute_word_column_widths(part),
                remove_control_characters=_remove_control_characters,
            )
            word_document.element.body.sectPr.addprevious(parse_xml(xml))
        for note in table.notes:
            word_document.add_paragraph(_remove_control_characters(note)).paragraph_format.space_before = Pt(
                3
            )
    word_document.add_paragraph()
    # A ZipFile whose write failed raises again when it is garbage-collected, so it is built in memory.
    buffer = BytesIO()
    word_document.save(buffer)
    path.write_bytes(buffer.getvalue())


def _create_word_document(title: str) -> WordDocument:
    word_document = docx.Document()
    properties = word_document.core_properties
    properties.author = properties.comments = ""
    properties.title = title[:_WORD_MAX_PROPERTY_LENGTH]
    section = word_document.sections[0]
    section.page_width, section.page_height = Cm(21), Cm(29.7)
    section.left_margin = section.right_margin = Cm(2)
    style = word_document.styles["Normal"]
    style.font.name, style.font.size = "Times New Roman", Pt(9)
    style.element.rPr.rFonts.set(qn("w:eastAsia"), "SimSun")
    style.paragraph_format.space_after = Pt(3)
    style.paragraph_format.line_spacing = 1
    heading = word_document.add_paragraph().add_run(title)
    heading.bold, heading.font.size = True, Pt(14)
    return word_document


def _compute_word_column_widths(table: Table) -> list[int]:
    """Return column widths in twips that sum to the text width."""
    weights = []
    widths = table.compute_column_widths(_PRINT_PAGE_WIDTH, _PRINT_COLUMN_GAP)
    for column, width in zip(table.all_columns, widths, strict=True):
        # Capital letters are wider than digits.
        capital_count = max(sum(map(str.isupper, text)) for text in (column.heading, *column.cells))
        weights.append(width + _PRINT_COLUMN_GAP + min(2, capital_count / 3))
    return [round(_WORD_TEXT_WIDTH * weight / sum(weights)) for weight in weights]
