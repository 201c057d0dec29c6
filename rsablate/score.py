"""Score stored runs on other data, or under simulated conditions."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rsablate.config.command import format_command, run_command

USAGE = """\
Score stored runs on another split or dataset, or under simulated fog, low light, rain and
occlusion. Nothing is trained and no run is changed; the table goes to a new report.

  python -m rsablate.score run=runs/RUN_ID split=val
  python -m rsablate.score run=runs/RUN_ID data=rsod data.root=DIR split=all classes=shared
  python -m rsablate.score report=reports/NAME robustness=true

  run, report     a run directory, or a report directory for all of its runs (in runs_dir)
  data            by default the run's dataset; data.root alone sets its new location
  split           auto (test if there is one, else val), train, val, test or all
  rename          pairs of class names, the run's first: "rename=[airplane:aircraft]"
  classes         shared, or a list: score only these when the two sets of names differ
  protocol        coco, voc07, voc12, visdrone or aitod; by default the run's or the dataset's
  robustness      true adds the simulated conditions, at strengths such as strengths.fog=[0.5,2]
  json=true       print one JSON object and nothing else
"""


def score(keys: dict[str, Any], command: str) -> int:
    """Run the command with the composed conf/score.yaml, and return the exit status.

    `command` is the command line that the report records.
    """
    from rsablate.progress import log_to_console
    from rsablate.scoring.report import read_score_source
    from rsablate.scoring.settings import ScoreSettings

    settings = ScoreSettings.model_validate(keys)
    source = read_score_source(settings, command)
    log_to_console()
    from rsablate.scoring.target import Scores, resolve_target

    grouped_run_paths = [[run.directory for run in group.runs] for group in source.groups]
    targets = [resolve_target(run_paths, settings) for run_paths in grouped_run_paths]
    # Imported late, so that invalid data or classes are rejected before torch is imported.
    from rsablate.scoring.report import build_score_record, write_score_report
    from rsablate.scoring.scorer import score_runs
    from rsablate.scoring.tables import replace_scores

    scores: dict[Path, Scores] = {}
    for run_paths, target in zip(grouped_run_paths, targets, strict=True):
        scores |= score_runs(run_paths, target, settings)
    rescored = replace_scores(source.study, source.groups, targets, scores, settings.conditions)
    report = write_score_report(rescored, settings.reports_dir)
    if settings.as_json:
        print(
            json.dumps(
                build_score_record(rescored)
                | {"folder": str(report.directory), "unwritten": report.write_errors}
            )
        )
    else:
        report.print_summary()
    return int(bool(report.write_errors))


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    run_command("score", USAGE, partial(score, command=format_command("score", argv)), argv)


if __name__ == "__main__":
    main()
