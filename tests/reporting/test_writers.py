"""Every format has the same table, and escapes user-provided text."""

import codecs
import io
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import docx
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from rsablate.reporting.analysis import analyse_study
from rsablate.reporting.build import Report, write_report
from rsablate.reporting.document import Column, Document, Table
from rsablate.reporting.tables.contents import build_document
from rsablate.reporting.writers.documents import escape_latex, write_latex, write_markdown
from rsablate.reporting.writers.spreadsheet import write_csv

LABELS = [
    "a_b & <i>|=1",
    "基线 model",
    "=1+1",
    r"[x](y) *z* _u_ `c` \input{q} 50% $m$ #1 ~^ --",
    "[bold]:ship:",
]
CLASS_NAMES = ["飞机", "<script>x</script>", "Größe"]


class ParsedPage(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def special_character_study(study_factory):
    study_factory.class_names = CLASS_NAMES
    study = study_factory.create_study(
        {"attention": ["none", "se", "ca", "cbam", "custom"]}, labels=LABELS, title="<b>消融</b> 100%"
    )
    run_files = study_factory.get_run_files(study, 2)
    run_files.result_file.unlink()
    run_files.record_failure("Error in C:\\runs\\张三:\n\x1b[31m<a href='x'> 🚢")
    return study


@pytest.fixture
def report(study_factory, special_character_study):
    return write_report(
        study_factory.store, special_character_study, study_factory.reports_dir, figures=False
    )


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run_program(*command, cwd):
    return subprocess.run(
        command, cwd=cwd, check=True, capture_output=True, encoding="utf-8", errors="replace", timeout=300
    ).stdout


def extract_pdf_text(path):
    return "".join(run_program(require_program("pdftotext"), "-raw", path, "-", cwd=path.parent).split())


def test_markdown_and_html_escape_labels(report):
    markdown = MarkdownIt("js-default", {"html": True}).render(
        (report.directory / "table.md").read_text("utf-8")
    )
    for page in (markdown, (report.directory / "report.html").read_text("utf-8")):
        parsed = ParsedPage(page)
        assert set(LABELS + CLASS_NAMES) <= set(parsed.texts)
        assert not parsed.tags & {"script", "i", "a", "em", "s"}
        assert all(link.startswith("data:") for link in parsed.links)


def test_word_has_three_line_tables(report):
    tables = docx.Document(report.directory / "table.docx").tables
    assert [cell.text for cell in tables[0].columns[0].cells[1:]] == LABELS
    assert set(CLASS_NAMES) <= {cell.text for table in tables for cell in table.rows[0].cells}
    assert [rule.tag.split("}")[1] for rule in tables[0]._tbl.xpath(".//w:tblBorders/*")] == ["top", "bottom"]


def test_latex_escapes_special_characters(report):
    text = (report.directory / "table.tex").read_text("utf-8")
    assert r"a\_b \& \textless{}i\textgreater{}\textbar{}=1" in text
    assert r"\input{q}" not in text
    assert r"\usepackage{CJKutf8}" in text


def test_csv_is_numeric_and_escapes_formulas(report):
    table = pd.read_csv(report.directory / "table.csv")
    assert list(table["attention"]) == ["none", "se", "ca", "cbam", "custom"]
    assert list(table["label"][:3]) == [*LABELS[:2], "'=1+1"]
    assert list(table["n"]) == [3, 3, 2, 3, 3]
    assert table["status"][2] == "failed"
    assert {"map50_mean", "map50_sd", "params", "ap50_飞机_mean"} <= set(table.select_dtypes("number"))
    assert (report.directory / "table.csv").read_bytes().count(b"\n") == 6
    assert (report.directory / "table.csv").read_bytes().startswith(codecs.BOM_UTF8)


def test_csv_keeps_command_line_spelling_of_values(study_factory):
    study = study_factory.create_study(
        [{"recipe.lr": 0.01, "attention_stages": [3, 4]}, {"recipe.lr": -1, "attention_stages": [5]}],
        [[0.5, 0.7]] * 2,
    )
    text = (
        write_report(study_factory.store, study, study_factory.reports_dir, figures=False).directory
        / "table.csv"
    ).read_text("ascii")
    table = pd.read_csv(io.StringIO(text))
    assert list(table["recipe.lr"]) == [0.01, -1]
    assert list(table["attention_stages"]) == ["[3,4]", "[5]"]
    assert (table["map50_mean"][0], table["map50_sd"][0]) == pytest.approx((0.6, 0.02**0.5))


@pytest.mark.parametrize("encoding", ["utf-8", "cp936", "cp1252", "cp437", "ascii"])
def test_console_fits_80_columns_in_any_code_page(
    study_factory, special_character_study, monkeypatch, encoding
):
    document = build_document(analyse_study(study_factory.store, special_character_study, {}, "map50"))
    report = Report(study_factory.reports_dir, document, [], [])
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    report.print_summary()
    sys.stdout.seek(0)
    *lines, status_line = sys.stdout.read().splitlines()
    assert max(map(len, lines)) <= 80
    assert status_line == f"Report: {report.directory}"
    for text in ("a_b & <i>|=1", "[bold]:ship:", "2 (1 failed)", "GFLOPs", "35.0"):
        assert any(text in line for line in lines)


@pytest.mark.slow
def test_latex_compiles_alone_and_inside_a_paper(report):
    pdflatex = [require_program("pdflatex"), "-interaction=nonstopmode", "-halt-on-error"]
    preamble = r"\documentclass{article}\usepackage{booktabs,CJKutf8}"
    (report.directory / "paper.tex").write_text(
        preamble + r"\begin{document}\input{table}After\end{document}"
    )
    assert "Overfull" not in run_program(*pdflatex, "table.tex", cwd=report.directory)
    run_program(*pdflatex, "paper.tex", cwd=report.directory)
    assert "After" in extract_pdf_text(report.directory / "paper.pdf")
    for text in ("a_b&<i>|=1", "飞机", r"\input{q}50%$m$#1"):
        assert text in extract_pdf_text(report.directory / "table.pdf")


@pytest.mark.slow
def test_libreoffice_converts_word_file(report, tmp_path):
    profile = f"-env:UserInstallation={(tmp_path / 'office').as_uri()}"
    run_program(
        require_program("soffice"),
        "--headless",
        profile,
        "--convert-to",
        "pdf",
        "table.docx",
        cwd=report.directory,
    )
    for text in ("a_b&<i>|=1", "飞机", "<script>x</script>"):
        assert text in extract_pdf_text(report.directory / "table.pdf")


@pytest.mark.slow
def test_chromium_renders_page_without_network_requests(study_factory, tmp_path):
    study_factory.class_names = CLASS_NAMES
    study = study_factory.create_study(
        {"attention": ["none", "se"]}, labels=LABELS[:2], with_figure_files=True
    )
    page = write_report(study_factory.store, study, study_factory.reports_dir).directory / "report.html"
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    options = [f"--{flag}" for flag in flags.split()] + [
        f"--user-data-dir={tmp_path / 'browser'}",
        "--log-net-log=net.json",
    ]
    parsed = ParsedPage(
        run_program(require_program("chromium"), *options, "--dump-dom", page.as_uri(), cwd=tmp_path)
    )
    assert set(LABELS[:2] + CLASS_NAMES) <= set(parsed.texts)
    assert sum(link.startswith("data:image/png") for link in parsed.links) == 9
    # The browser's own requests have no initiating page.
    events = json.loads((tmp_path / "net.json").read_text("utf-8"))["events"]
    assert {event.get("params", {}).get("initiator") for event in events} <= {None, "not an origin"}


def test_greek_letters_need_no_chinese_font():
    assert escape_latex("α-IoU λ=4 Δ") == r"$\alpha$-IoU $\lambda$=4 $\Delta$"


def test_csv_has_interval_and_published_values_as_fractions(study_factory, tmp_path):
    grid = {"model": ["yolov7_tiny"], "data": ["rsod"], "box_loss": ["ciou", "siou"]}
    study = study_factory.create_study(grid, [[0.7, 0.7, 0.7], [0.74, 0.75, 0.76]], published="kuang_table1")
    write_csv(tmp_path / "table.csv", analyse_study(study_factory.store, study, {}, "map50"))
    record = pd.read_csv(tmp_path / "table.csv").iloc[1]
    interval = record["map50_difference_low"], record["map50_difference_high"]
    assert interval == pytest.approx((0.0252, 0.0748), abs=1e-4)
    assert (record["published_map50"], record["published_fps"]) == (0.956, 98.7)


def test_markdown_table_has_alignment_and_bold(tmp_path):
    table = Table("T", "", [Column("Row", ["a", "b"], "left")], [Column("AP", ["1", "2"], bold=[1])])
    write_markdown(tmp_path / "table.md", Document("", "", [table], 1))
    expected = "| Row | AP    |\n| :-- | ----: |\n| a   | 1     |\n| b   | **2** |\n"
    assert expected in (tmp_path / "table.md").read_text("utf-8")


def test_long_latex_table_continues_on_the_next_page(tmp_path):
    cells = [str(index) for index in range(41)]
    table = Table("T", "Caption.", [Column("Row", cells)], [Column("AP", cells)])
    write_latex(tmp_path / "table.tex", Document("", "", [table], 1))
    _, first, second = (tmp_path / "table.tex").read_text("utf-8").split(r"\begin{table}")
    assert "T. Caption." in first and "39 & 39" in first
    assert "T (continued)." in second and "40 & 40" in second


def test_wide_table_is_split_without_separating_joined_columns():
    columns = [Column(heading, ["1234"], joined=heading == "c") for heading in "abcd"]
    parts = Table("", "", [Column("Row", ["x"])], columns).split_to_width(page_width=13, gap=1)
    assert [[column.heading for column in part.all_columns] for part in parts] == [
        ["Row", "a"],
        ["Row", "b", "c"],
        ["Row", "d"],
    ]
