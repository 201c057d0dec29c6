"""Check a dataset: its counts, its problems, and whether its splits overlap spatially."""

import json
import logging
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rsablate.config.command import format_command, run_command

if TYPE_CHECKING:
    from rsablate.data.dataset import Dataset

USAGE = """\
Check a dataset: counts by class and split, problems by file, and images that overlap spatially.
Also writes a paper's dataset tables (Markdown, CSV, LaTeX, Word, HTML) and figure.

  python -m rsablate.audit data=nwpu data.root=DIR
  python -m rsablate.audit data=yolo data.root=DIR json=true

  data          a dataset kind; its keys are the train command's
  quick=true    read labels and image headers only; search for overlaps only if the split needs it
  json=true     print one JSON object and nothing else
  reports_dir   the parent of the audit's output directory; reports by default

The exit status is 1 if a file is broken, because training would reject it. No tables are written then.
"""
# The digests of the files that audits wrote. Any other version of a file is the user's, and is kept.
DIGESTS_NAME = ".digests"


def run_audit(keys: dict[str, Any], command: str) -> int:
    """Audit the dataset that the config `keys` describe, write the report, and return the exit status."""
    from rsablate.data.audit.analysis import audit_dataset, compute_audit_results, format_audit_report
    from rsablate.data.settings import AuditSettings

    settings = AuditSettings.model_validate(keys)
    dataset = audit_dataset(settings.data, settings.quick)
    directory_name = f"audit-{dataset.name}-{dataset.fingerprint[:8]}"
    output_directory = Path(settings.reports_dir).expanduser() / directory_name
    audit_results = compute_audit_results(dataset) | {"folder": str(output_directory)}
    if not settings.as_json:  # before the figures, which take seconds
        print(format_audit_report(dataset, audit_results), flush=True)
    _write_files(dataset, audit_results, output_directory, command)
    print(json.dumps(audit_results) if settings.as_json else f"\nThe audit's files are in {output_directory}")
    return int("broken" in audit_results["problem_counts"])


def _write_files(dataset: "Dataset", audit_results: dict[str, Any], directory: Path, command: str) -> None:
    from matplotlib import style

    from rsablate.backups import BackupWriter
    from rsablate.data.audit.report import write_audit_report
    from rsablate.data.cache import read_cache_entry, write_cache_entry
    from rsablate.output_directories import create_output_directory
    from rsablate.reporting.figures.style import get_rc_settings

    digests_path = create_output_directory(directory) / DIGESTS_NAME
    digests = read_cache_entry(digests_path) or {}
    writer = BackupWriter(directory, digests)
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # it logs every table of a font embedded in a PDF
    try:
        with style.context(["default", get_rc_settings()]), warnings.catch_warnings():
            # Without a CJK font, Chinese names render as squares; the tables and class ids identify them.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            write_audit_report(dataset, audit_results, writer)
            if "broken" not in audit_results["problem_counts"]:  # the counts would omit the broken files
                from rsablate.reporting.dataset_report import write_dataset_report

                write_dataset_report(dataset, command, writer)
    finally:
        write_cache_entry(digests_path, digests | writer.written_digests)
    for note in writer.format_notes():
        print(note, file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    command = format_command("audit", sys.argv[1:] if argv is None else argv)
    run_command("audit", USAGE, partial(run_audit, command=command), argv)


if __name__ == "__main__":
    main()
