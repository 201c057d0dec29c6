"""Writing a study's report: tables first, then figures, each only when its inputs have changed.

The writers import pandas, python-docx and matplotlib, so they are imported only when a file is written.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

from rsablate.files import compute_digest, compute_file_digest
from rsablate.reporting.analysis import DEFAULT_METRIC, Analysis, analyse_study
from rsablate.reporting.directory import (
    Manifest,
    ReportDirectory,
    build_manifest,
    is_figure,
    list_edited_files,
)
from rsablate.reporting.document import Document
from rsablate.reporting.tables.contents import build_document
from rsablate.reporting.writers.console import print_document, print_lines
from rsablate.runs.store import RunStore
from rsablate.runs.study import Study


@dataclass(frozen=True)
class Report:
    """A report after it has been written."""

    directory: Path
    document: Document
    notes: list[str]  # on missing or outdated figures, and on earlier reports
    write_errors: list[str]  # one message per file that could not be written or deleted

    def print_summary(self) -> None:
        """Print the main tables, then the warnings and the directory."""
        print_document(self.document)
        self.print_status()

    def print_status(self) -> None:
        """Print the warnings and the directory."""
        edit_notes = [f"Your edited version is kept as {path}" for path in list_edited_files(self.directory)]
        notes = self.notes + edit_notes + self.write_errors
        print_lines([*(f"! {note}" for note in notes), f"Report: {self.directory}"])


def write_report(
    store: RunStore,
    study: Study,
    reports_dir: Path,
    failures: Mapping[str, str] | None = None,
    *,
    figures: bool = True,
    metric: str = DEFAULT_METRIC,
) -> Report:
    """Write the report of `study` to `reports_dir / study.name`, unless it is up to date.

    A report with a result that has since been deleted or replaced is left unchanged, and the directory's
    name gets the suffix `-2`, `-3` and so on.

    Args:
        store: The store that holds the study's runs.
        study: The rows and their result ids.
        reports_dir: The parent of the report directory.
        failures: Failure causes by result id, which override the stored ones.
        figures: Whether to draw figures. If not, the existing ones are kept.
        metric: The metric of the verdicts.

    Returns:
        The report. It lists the files that could not be written; those raise no exception.
    """
    earlier_report_notes: list[str] = []
    while True:
        suffix = f"-{len(earlier_report_notes) + 1}" if earlier_report_notes else ""
        directory = ReportDirectory(Path(reports_dir) / f"{study.name}{suffix}")
        # Runs are read under the lock, so that the last of concurrent writers has the newest results.
        with directory.acquire_lock():
            analysis = analyse_study(store, study, failures or {}, metric)
            manifest = build_manifest(analysis)
            if directory.manifest is None or manifest.contains_results_of(directory.manifest):
                document = build_document(analysis)
                notes = _update_files(directory, manifest, analysis, document, figures=figures)
                return Report(directory.path, document, earlier_report_notes + notes, directory.errors)
        earlier_report_notes.append(
            f"{directory.path} is left unchanged: it has results that are no longer in {store.root}."
        )


def _update_files(
    directory: ReportDirectory, manifest: Manifest, analysis: Analysis, document: Document, *, figures: bool
) -> list[str]:
    """Write the outdated files and then `manifest`. Return the notes on the figures."""
    previous = directory.manifest or manifest
    changed_names = previous.files.keys() - directory.file_digests.keys()
    manifest.notes = previous.notes
    manifest.captions = {
        name: previous.captions.get(name, "")
        for name in [*previous.captions, *sorted(directory.file_digests)]
        if name in directory.file_digests and name.endswith(".png")
    }
    manifest.figure_result_count = previous.figure_result_count or len(previous.runs)
    manifest.figure_inputs = None if any(map(is_figure, changed_names)) else previous.figure_inputs

    table_digest = _hash_table_inputs(analysis, document)
    figure_digest = compute_digest([table_digest, [run.get_figure_file_sizes() for run in analysis.runs]])
    needs_tables = previous.table_inputs != table_digest or not all(map(is_figure, changed_names))
    # The cause of a note, such as a moved dataset or a missing font, may have been corrected.
    needs_figures = figures and (manifest.figure_inputs != figure_digest or bool(manifest.notes))
    if needs_tables or needs_figures:
        try:
            if needs_tables:
                write_tables(directory, analysis, document, manifest.captions, _list_figure_notes(manifest))
            if needs_figures:
                manifest.figure_inputs = None
                manifest.notes = _write_figures(directory, manifest, analysis)
                write_html_page(directory, document, manifest.captions, manifest.notes)
                manifest.figure_inputs = figure_digest
            manifest.table_inputs = table_digest
        finally:  # after Ctrl-C too, or the files written so far would count as edited
            directory.write_manifest(manifest)
    return _list_figure_notes(manifest)


def write_tables(
    directory: ReportDirectory,
    analysis: Analysis,
    document: Document,
    captions: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write the tables in every format. See `write_html_page` for `captions` and `notes`."""
    from rsablate.reporting.writers.documents import write_latex, write_markdown, write_word
    from rsablate.reporting.writers.spreadsheet import write_csv

    directory.write_file("table.md", partial(write_markdown, document=document))
    directory.write_file("table.csv", partial(write_csv, analysis=analysis))
    directory.write_file("table.tex", partial(write_latex, document=document))
    directory.write_file("table.docx", partial(write_word, document=document))
    write_html_page(directory, document, captions or {}, notes)


def write_html_page(
    directory: ReportDirectory, document: Document, captions: Mapping[str, str], notes: Sequence[str] = ()
) -> None:
    """Write report.html with the tables, the PNG files that are the keys of `captions`, and `notes`."""
    from rsablate.reporting.writers.documents import write_html

    directory.write_file(
        "report.html", partial(write_html, document=document, captions=captions, notes=notes)
    )


def _write_figures(directory: ReportDirectory, manifest: Manifest, analysis: Analysis) -> list[str]:
    """Draw the figures, record their captions in `manifest`, and return the notes on skipped ones."""
    from rsablate.reporting.figures.rendering import render_figures

    captions, notes = render_figures(directory, analysis)
    skipped = {name: caption for name, caption in manifest.captions.items() if name not in captions}
    if manifest.figure_result_count != len(analysis.runs):
        drawn_stems = {name.removesuffix(".png") for name in captions}
        directory.delete_generated_files(
            [
                name
                for name in directory.file_digests
                if is_figure(name) and name.rpartition(".")[0] not in drawn_stems
            ]
        )
    elif skipped:
        captions |= skipped
        notes.append(f"Kept from an earlier report of the same runs: {', '.join(skipped)}.")
    manifest.captions, manifest.figure_result_count = captions, len(analysis.runs)
    return notes


def _list_figure_notes(manifest: Manifest) -> list[str]:
    result_count = len(manifest.score_digests)
    if not manifest.captions or manifest.figure_result_count == result_count:
        return manifest.notes
    return [
        f"The figures show {manifest.figure_result_count} runs, and the tables {result_count}. "
        "Run python -m rsablate.report to redraw them."
    ]


def _hash_table_inputs(analysis: Analysis, document: Document) -> str:
    # table.csv has unrounded scores, which `document` does not.
    scores = [(run.id, run.metrics, run.per_class) for run in analysis.runs]
    return compute_digest([_hash_reporting_code(), analysis.study.model_dump(), asdict(document), scores])


@cache
def _hash_reporting_code() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".jinja"))
    return compute_digest([compute_file_digest(path) for path in sources])
