"""Execution of a train command: plan, validate, train and report."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from rsablate.config.command import EXIT_FAILURE, RunFailedError
from rsablate.config.settings import Settings
from rsablate.data.dataset import Dataset
from rsablate.errors import UserError
from rsablate.progress import RunProgress, create_progress_bars, log_to_console
from rsablate.reporting.build import write_report
from rsablate.reporting.tables.published import find_publication
from rsablate.runs.job import Job
from rsablate.runs.latency import measure_missing_latencies
from rsablate.runs.near_match import explain_near_matches
from rsablate.runs.store import RunStore
from rsablate.studies.plan import Plan, make_plan
from rsablate.studies.preflight import check_gpu_memory, check_lightning, check_rows, check_starting_weights
from rsablate.studies.progress import SweepProgress, monitor_sweep
from rsablate.studies.request import Request
from rsablate.studies.scheduler import clear_stale_state, run_jobs
from rsablate.tracking.session import WandbSettings, check_wandb_installed
from rsablate.tracking.summary import publish_summary
from rsablate.training.hardware import describe_device, explain_unused_gpu, find_device

log = logging.getLogger(__name__)

METRIC_LABELS = {"precision": "P", "recall": "R", "map50": "mAP50", "map": "mAP50:95"}


def run_train_command(request: Request) -> float | None:
    """Train the runs of `request` that are not stored, and print their table or the single run's scores.

    Exits with `EXIT_FAILURE` if a run failed or a report file could not be written.

    Returns:
        The mAP50 of a single run that is scored on `val`, else None.
    """
    with _handle_interruption(request.command):
        plan = _make_checked_plan(request)
        if request.is_sweep:
            _run_sweep(request, plan)
            return None
        [job] = plan.jobs
        _train_unfinished_jobs(request, plan, {})
    if not job.directory.is_finished() or not (result := job.directory.read_result()):
        sys.exit(EXIT_FAILURE)
    metrics, split = result.metrics, result.provenance.split
    scores = "  ".join(f"{label} {metrics[key]:.3f}" for key, label in METRIC_LABELS.items())
    print(f"{job.settings.choices['data']} {split}:  {scores}\nThe run is in {job.directory.evaluation_path}")
    return metrics["map50"] if split == "val" else None


def run_search_trial(request: Request) -> float:
    """Train the one run of `request`, unless it is stored, and return its final mAP50 on `val`.

    The test split never contributes to the result, so that a search cannot select on it.
    """
    log_to_console(logger_name="hydra_plugins.hydra_optuna_sweeper")  # it logs the best parameters
    with _handle_interruption(request.command):
        plan = _make_checked_plan(request)
        [job], [dataset] = plan.jobs, plan.datasets.values()
        if dataset.get_split_boxes("val").empty:
            raise UserError(
                f"A search ranks runs on the val split, and {dataset.root} has no val boxes with these "
                "settings. Set data.train_on_val=false, or data.ratios with a val part, such as [7,2,1]."
            )
        failures: dict[str, str] = {}
        _train_unfinished_jobs(request, plan, failures)
        if failures:
            raise RunFailedError(f"Run {job.id} failed: {failures[job.id]}")
        score = _compute_val_map50(job, dataset)
    path = job.directory.evaluation_path
    print(f"Trial {request.config.hydra.job.num}: val mAP50 {score:.3f}. The run is in {path}")
    return score


def _compute_val_map50(job: Job, dataset: Dataset) -> float:
    from rsablate.evaluation.evaluator import validate_detector
    from rsablate.runs.load import open_run

    settings, run = job.settings, open_run(job.directory.evaluation_path, job.import_paths)
    if dataset.scored_split == "val":
        return run.result.metrics["map50"] or 0.0
    detector = run.detector.to(find_device(settings.device))
    scores = validate_detector(
        detector, dataset, settings.image_size, settings.evaluation, settings.batch_size, settings.precision
    )
    return scores["map50"] or 0.0


@contextmanager
def _handle_interruption(command: str) -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, and on either log the `command` that resumes."""
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other can set a handler
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main_thread else None
    try:
        yield
    except KeyboardInterrupt:
        log.warning(
            "Stopped. Finished runs and checkpoints are kept. To resume, run the same command:\n  %s", command
        )
        raise
    finally:
        if is_main_thread:
            signal.signal(signal.SIGTERM, previous_handler)


def _make_checked_plan(request: Request) -> Plan:
    log_to_console()
    if request.common.logger.get("name") == "wandb":
        check_wandb_installed()
        WandbSettings(**request.common.logger)
    if request.study.published:
        find_publication(request.study.published)
    plan = make_plan(request, request.command)
    _log_plan(plan)
    _log_device(plan.jobs[0].settings)
    check_starting_weights(plan)
    check_lightning(plan)
    check_rows(plan)
    check_gpu_memory(plan)
    return plan


def _run_sweep(request: Request, plan: Plan) -> None:
    settings, store = request.common, RunStore(request.common.runs_dir)
    failures: dict[str, str] = {}

    def write_partial_report() -> None:
        with suppress(OSError, UserError):  # the final report raises the same error
            report = write_report(store, plan.study, settings.reports_dir, dict(failures), figures=False)
            if not report.write_errors:
                log.info("The table so far is in %s", report.directory)

    settings.reports_dir.mkdir(parents=True, exist_ok=True)
    try:
        store.save_study(plan.study)
    except OSError as error:  # the table needs only the stored runs
        log.warning("The study was not recorded in %s (%s).", store.root, error.strerror)
    try:
        _train_unfinished_jobs(request, plan, failures, write_partial_report)
        if settings.launcher.gpus is None:  # the latency on a cluster's login node is irrelevant
            measure_missing_latencies(store, plan.study, str(find_device(settings.device)))
    except KeyboardInterrupt:
        write_partial_report()
        raise
    report = write_report(store, plan.study, settings.reports_dir, failures)
    report.print_summary()
    if settings.logger.get("name") == "wandb":
        publish_summary(settings.logger, plan.study, report.directory, settings.runs_dir)
    if failures:
        log.error("%d of %d runs failed. The same command retries only those.", len(failures), len(plan.jobs))
    if failures or report.write_errors:
        sys.exit(EXIT_FAILURE)


def _log_plan(plan: Plan) -> None:
    for dataset in plan.datasets.values():
        if dataset.name == "demo":
            log.info(
                "Demo data: generated scenes, for trying rsablate. Use data=... data.root=DIR for results."
            )
        log.info("%s", "\n".join(dataset.format_summary()))
    stored_counts = [sum(job.directory.is_finished() for job in jobs) for jobs in plan.rows]
    run_count, stored_count = len(plan.jobs), sum(stored_counts)
    training_count = len({job.directory.path for job in plan.jobs if not job.directory.is_trained()})
    scoring_count = run_count - stored_count - training_count
    log.info(
        "Plan: %d rows x %d seeds = %d runs; %d already stored, %s%d to train.",
        len(plan.rows), len(plan.rows[0]), run_count, stored_count,
        f"{scoring_count} to score from stored weights, " if scoring_count else "", training_count,
    )  # fmt: skip
    explanations = explain_near_matches(plan.jobs[0].store, list(plan.identities.values()))
    near_matches = dict(zip(plan.identities, explanations, strict=True))
    for name, jobs, count in zip(plan.row_names, plan.rows, stored_counts, strict=True):
        log.info("  %s: %d of %d stored (epochs=%s)", name, count, len(jobs), jobs[0].settings.epochs)
        if explanation := next(filter(None, (near_matches[job.id] for job in jobs)), None):
            log.info("    %s", explanation)
    imports = {name for item in plan.identities.values() for name in item.code.user_code.unresolved_imports}
    if imports:
        log.warning(
            "The run id does not cover these imports of your code, so editing them retrains nothing: %s",
            ", ".join(sorted(imports)),
        )
    logger = plan.jobs[0].settings.choices.get("logger")
    if training_count < run_count and logger != "csv":
        log.info("logger=%s receives learning curves only from the runs that are trained now.", logger)


def _log_device(settings: Settings) -> None:
    if settings.launcher.gpus is not None:  # the devices of cluster nodes are unknown here
        return
    log.info("Device: %s, in %s.", describe_device(find_device(settings.device)), settings.precision)
    if settings.device == "auto" and (explanation := explain_unused_gpu()):
        log.warning("%s", explanation)


def _train_unfinished_jobs(
    request: Request, plan: Plan, failures: dict[str, str], on_seed_end: Callable[[], None] = lambda: None
) -> None:
    clear_stale_state(plan.jobs)
    if not plan.unfinished_rows:
        return
    bars = create_progress_bars()
    launcher = import_module(f"rsablate.studies.launchers.{request.common.launcher.name}")
    with (
        launcher.open_launcher(request, plan, RunProgress(bars)) as launch,
        bars,
        monitor_sweep(SweepProgress(plan.jobs, failures, bars), on_seed_end),
    ):
        run_jobs(plan.jobs, launch, failures)
