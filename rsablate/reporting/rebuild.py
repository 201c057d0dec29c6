"""The report command: rebuilding the recorded studies, and inferring studies for orphan runs."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from rsablate.errors import UserError, make_unknown_name_error
from rsablate.files import compute_digest
from rsablate.models.slots import get_slot_names
from rsablate.reporting.analysis import DEFAULT_METRIC
from rsablate.reporting.build import write_report
from rsablate.reporting.labels import SECOND_GROUPS, is_default_value
from rsablate.reporting.runs import Run, read_runs, read_studies
from rsablate.reporting.variants import partition_by_key
from rsablate.reporting.writers.console import print_document, print_lines
from rsablate.runs.store import RunStore, format_result_id
from rsablate.runs.study import Row, Study, find_baseline, format_config_value

_CONFIG_GROUPS = (*get_slot_names(), *SECOND_GROUPS, "recipe")


class ReportSettings(BaseModel):
    """The keys of conf/report.yaml, which documents them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    runs_dir: str
    reports_dir: str
    sweep: str | None = None
    baseline: Any = None
    metric: Literal["map50", "map", "precision", "recall"] = "map50"
    figures: bool = True


def rebuild_reports(config: Mapping[str, Any]) -> bool:
    """Write and print the reports that `config` selects, and return whether every file was written.

    `config` has the keys of conf/report.yaml.
    """
    settings = ReportSettings.model_validate(config)
    store = RunStore(Path(settings.runs_dir).expanduser())
    studies = _apply_baseline(_select_studies(_collect_studies(store), settings.sweep), settings.baseline)
    if settings.metric != DEFAULT_METRIC:
        studies = [study.model_copy(update={"name": f"{study.name}-{settings.metric}"}) for study in studies]
    write_study = partial(
        write_report, store, reports_dir=Path(settings.reports_dir).expanduser(), metric=settings.metric
    )
    # Figures are slow, so the tables of all studies are written and printed first.
    reports = [write_study(study, figures=False) for study in studies]
    for report in reports:
        print_document(report.document)
    succeeded = True
    for study, report in zip(studies, reports, strict=True):
        final_report = write_study(study) if settings.figures else report
        final_report.print_status()
        succeeded &= not final_report.write_errors
    return succeeded


def infer_studies(runs: Iterable[Run], command: str) -> list[Study]:
    """Return one study per dataset of `runs`, with an axis for each setting that differs between them.

    `command` is recorded as the command of each study.
    """
    return [
        _infer_study(members, command) for members in partition_by_key(runs, lambda run: run.data_fingerprint)
    ]


def _collect_studies(store: RunStore) -> list[Study]:
    """Return the recorded studies, followed by those inferred for the runs that belong to none."""
    runs, run_errors = read_runs(store)
    studies, study_errors = read_studies(store)
    print_lines([f"! Left out: {error}" for error in run_errors + study_errors])
    referenced_ids = {result_id for study in studies for result_id in study.result_ids}
    orphan_runs = [run for run in runs if referenced_ids.isdisjoint(_list_aliases(run))]
    studies += infer_studies(orphan_runs, "python -m rsablate.report")
    if not studies:
        raise UserError(
            f"runs_dir={store.root} contains no finished run. Train first, or set runs_dir to the directory "
            "of the runs."
        )
    return studies


def _list_aliases(run: Run) -> list[str]:
    """Return the result ids by which a study may refer to `run`, whose directory may be a renamed copy."""
    return [
        format_result_id(run_id, evaluation_id)
        for run_id in (run.id, run.stored_files.path.name)
        for evaluation_id in (run.evaluation_id, run.stored_files.evaluation_id)
    ]


def _select_studies(studies: list[Study], sweep: str | None) -> list[Study]:
    if sweep is None:
        return studies
    requested = Path(sweep).name.removesuffix(".yaml")
    selected = [study for study in studies if requested in (study.sweep, study.name)]
    if not selected:
        names = {name for study in studies for name in (study.sweep, study.name) if name}
        raise make_unknown_name_error("stored study", sweep, names)
    return selected


def _apply_baseline(studies: list[Study], selector: Any) -> list[Study]:
    """Return the studies with a row that matches `selector`. A study whose baseline changes is renamed."""
    if selector is None:
        return studies
    updated, errors = [], []
    for study in studies:
        try:
            index = find_baseline(study.rows, selector)
        except UserError as error:
            errors.append(f"{study.name}: {error}")
            continue
        name = study.name if index == study.baseline else f"{study.name}-vs-row{index + 1}"
        updated.append(study.model_copy(update={"name": name, "baseline": index}))
    if not updated:
        raise UserError("\n".join(errors))
    print_lines([f"! Skipped {message}" for message in errors])
    return updated


def _infer_study(runs: list[Run], command: str) -> Study:
    runs_by_row = partition_by_key(runs, lambda run: run.conditions_digest)
    representatives = [members[0] for members in runs_by_row]
    axes = _infer_axes(representatives)
    rows = [
        Row(
            values=_get_axis_values(members[0], axes),
            runs={
                run.seed: format_result_id(run.stored_files.path.name, run.evaluation_id) for run in members
            },
        )
        for members in runs_by_row
    ]
    rows.sort(key=lambda row: [_get_sort_key(axis, row.values.get(axis)) for axis in axes])
    # The name does not depend on the seeds, so that an additional seed updates the same report.
    name = f"runs-{compute_digest(sorted(run.conditions_digest for run in representatives))[:8]}"
    return Study(name=name, title="Runs outside any study", command=command, axes=axes, rows=rows)


def _infer_axes(runs: list[Run]) -> list[str]:
    axes = [group for group in _CONFIG_GROUPS if len({run.options.get(group) for run in runs}) > 1]
    effective_keys = {key for run in runs for key in run.conditions} - {*_CONFIG_GROUPS, "code"}
    # In the order of the settings, which does not depend on the keys that a run's conditions omit.
    keys = dict.fromkeys(
        key
        for run in runs
        for key in ("precision", *run.flat_settings, *run.conditions)
        if key in effective_keys
    )
    axes += [key for key in keys if _is_key_varied(runs, key)]
    # The code digest differs whenever a slot does, so it is an axis only if nothing else separates two rows.
    if len({compute_digest(_get_axis_values(run, axes)) for run in runs}) < len(runs):
        axes.append("code")
    return axes


def _is_key_varied(runs: list[Run], key: str) -> bool:
    """Return whether `key` differs between `runs`. An option's keys are compared only within that option."""
    group = next((group for group in _CONFIG_GROUPS if key.startswith(f"{group.rpartition('@')[2]}.")), None)
    partitions = partition_by_key(runs, lambda run: run.options.get(group)) if group else [runs]
    return any(
        len({format_config_value(run.conditions.get(key)) for run in members}) > 1
        # `conditions` omits a key where it has no effect, which alone does not make it an axis.
        and len({format_config_value(run.flat_settings.get(key, run.conditions.get(key))) for run in members})
        > 1
        for members in partitions
    )


def _get_axis_values(run: Run, axes: list[str]) -> dict[str, Any]:
    values = run.flat_settings | run.conditions | run.options
    abbreviated_digests = {key: str(values[key])[:8] for key in ("code", "weights") if values.get(key)}
    values |= abbreviated_digests
    return {axis: values[axis] for axis in axes if axis in values}


def _get_sort_key(axis: str, value: Any) -> tuple[bool, float, str]:
    """Sort default options first, so that row 0 is the natural baseline, and numbers by value."""
    number = value if isinstance(value, int | float) else 0
    return not is_default_value(axis, value), number, format_config_value(value)
