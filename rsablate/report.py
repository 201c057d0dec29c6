"""Rebuild reports from stored runs."""

from collections.abc import Sequence
from typing import Any

from rsablate.config.command import run_command

USAGE = """\
Rebuild tables and figures from stored runs. Nothing is trained.

  python -m rsablate.report
  python -m rsablate.report sweep=kuang_ablation
  python -m rsablate.report sweep=kuang_attention baseline=cbam metric=map

Keys:
  sweep         name of a study file or of a report directory (default: every study)
  baseline      row to compare with: its label, an option or key=value
  metric        metric of the verdicts: map50 (default), map, precision or recall
  figures       false writes only the tables
  runs_dir      directory of the stored runs (default: runs)
  reports_dir   output directory (default: reports)
"""


def report(settings: dict[str, Any]) -> int:
    from rsablate.reporting.rebuild import rebuild_reports

    return 0 if rebuild_reports(settings) else 1


def main(argv: Sequence[str] | None = None) -> None:
    run_command("report", USAGE, report, argv)


if __name__ == "__main__":
    main()
