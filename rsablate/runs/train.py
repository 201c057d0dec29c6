"""Train a run from its last checkpoint, or score its stored weights, and store the result."""

import logging
import platform
import signal
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from rsablate.assembly.detector import assemble_detector
from rsablate.assembly.trainer import instantiate_callbacks, instantiate_loggers
from rsablate.assembly.validation import check_variant
from rsablate.config.command import format_yaml
from rsablate.config.settings import Settings
from rsablate.data.dataset import Dataset, load_dataset
from rsablate.data.views import Views, load_views
from rsablate.errors import UserError
from rsablate.evaluation.activations import compute_activation_maps
from rsablate.evaluation.cost import count_gflops, count_parameters
from rsablate.evaluation.evaluator import Evaluation, evaluate_detector, validate_detector
from rsablate.evaluation.settings import EVALUATOR_REVISION
from rsablate.files import write_atomically, write_json, write_text
from rsablate.models.detector import Detector
from rsablate.models.heads import AnchorHead
from rsablate.runs.code_identity import hash_inference_code
from rsablate.runs.identity import TRAINING_REVISION, RunIdentity, dump_settings, identify_dataset_run
from rsablate.runs.job import Job, Placement, ProgressReporter
from rsablate.runs.load import load_stored_weights
from rsablate.runs.result import Provenance, RunResult
from rsablate.runs.store import RunDirectory
from rsablate.runs.training_images import RECORD_NAME, TrainingImages, load_training_images
from rsablate.runs.user_code import write_user_code
from rsablate.runs.variant import Variant, build_variant, estimate_variant_memory
from rsablate.runs.weights_file import append_records
from rsablate.tracking.logger import open_wandb_logger
from rsablate.training import memory
from rsablate.training.batches import Batches, DeviceBatches
from rsablate.training.callbacks import ProgressHooks
from rsablate.training.checkpoints import save_tensors
from rsablate.training.cuda_graphs import CudaGraphs
from rsablate.training.hardware import (
    DTYPES,
    configure_process,
    describe_device,
    find_device,
    select_precision,
    select_scoring_precision,
)
from rsablate.training.module import DetectorModule
from rsablate.training.trainer import fit_module, restore_module

log = logging.getLogger(__name__)

RECORDED_PACKAGES = (
    *("rsablate", "torch", "torchvision", "lightning"),
    *("torchmetrics", "faster-coco-eval", "numpy"),
)
# The config groups whose option is not stored in `choices`.
EXECUTION_GROUPS = ("trainer", "callbacks", "logger", "launcher")


def run_job(job: Job, placement: Placement, progress: ProgressReporter) -> None:
    """Store the result of `job`, training only if its run has no weights yet. The caller holds the claim."""
    device = find_device(placement.device)
    configure_process(device, placement.threads)
    dataset = load_dataset(job.settings.data)
    identity = identify_dataset_run(job.settings, dataset)
    if identity.id != job.id:
        raise UserError(
            "Its data, code or starting weights changed after the sweep began. Run the command again."
        )
    if job.directory.is_trained() and (first_result := job.directory.read_first_result()):
        _score_stored_weights(job, identity, dataset, device, first_result)
    else:
        _train_run(job, identity, dataset, placement, progress)


def build_module(settings: Settings, variant: Variant, views: Views, placement: Placement) -> DetectorModule:
    """Move `variant` to the placement's device, with the batches and the recorder that suit that device."""
    device = find_device(placement.device)
    dtype = DTYPES[select_precision(settings.precision, device)]
    run = {"batch_size": settings.batch_size, "epochs": settings.epoch_count, "seed": settings.seed}
    batches, recorder = Batches(views, settings.recipe, **run), None
    if device.type == "cuda":
        spare_bytes = _reserve_gpu_memory(settings, variant, placement, device)
        resident = views.pixels.nbytes <= memory.CACHE_FRACTION * spare_bytes
        batches = DeviceBatches(views, settings.recipe, device=device, resident=resident, **run)
        if settings.cuda_graphs and not check_variant(
            variant.detector, variant.criterion, settings.image_size
        ):
            recorder = CudaGraphs()
    detector = variant.detector.to(device, memory_format=torch.channels_last).train()
    return DetectorModule(detector, variant.criterion.to(device), batches, dtype, recorder)


def _reserve_gpu_memory(
    settings: Settings, variant: Variant, placement: Placement, device: torch.device
) -> float:
    """Limit this process to its part of the GPU, and return the bytes that training leaves unused there."""
    limit_bytes = min(placement.max_gpu_bytes, memory.get_available_bytes(device, placement.runs_on_device))
    memory.limit_allocator(device, limit_bytes)
    estimate = estimate_variant_memory(variant, settings, device)
    torch.cuda.empty_cache()
    peak_bytes = estimate.compute_peak_bytes(settings.batch_size)
    # Free memory drifts, and the estimate has a margin: a row that the plan accepted is not rejected here.
    if settings.launcher.gpus is not None and (
        problem := memory.explain_insufficient_memory(estimate, settings.batch_size, limit_bytes)
    ):
        raise UserError(f"On {describe_device(device)}, {problem}")
    return limit_bytes - peak_bytes


def _train_run(
    job: Job, identity: RunIdentity, dataset: Dataset, placement: Placement, progress: ProgressReporter
) -> None:
    settings, directory = job.settings, job.directory
    config = dump_settings(settings)
    write_text(directory.config_file, format_yaml(config))
    write_user_code(identity.code.user_code, directory.code_path)
    for line in dataset.format_summary():
        log.debug("%s", line)

    training_images = _list_training_images(job, dataset)
    views = load_views(dataset, "train", settings.image_size)
    variant = build_variant(settings, dataset.class_names, views)
    module = build_module(settings, variant, views, placement)
    restore_module(module, directory.path)
    if module.curve:
        directory.mark_running(len(module.curve))
        log.info("%s resumes after epoch %d of %d.", job.name, len(module.curve), settings.epoch_count)
    log.debug(
        "Run %s on %s in %s.", identity.run_id, describe_device(module.rates.device), settings.precision
    )

    scoring = (dataset, settings.image_size, settings.evaluation, settings.batch_size, settings.precision)
    if not dataset.get_split_boxes("val").empty:
        module.validate_detector = lambda detector: validate_detector(detector, *scoring)
    with ExitStack() as stack:
        loggers, wandb_logger = instantiate_loggers(settings.logger, directory.path), None
        if not loggers and settings.logger.get("name") == "wandb":
            wandb_logger = stack.enter_context(
                open_wandb_logger(
                    settings.logger, directory.path, group=job.study, name=job.name, config=config
                )
            )
            loggers = [wandb_logger]
        for logger in loggers:
            logger.log_hyperparams(config)

        def on_epoch(row: dict[str, float]) -> None:
            directory.mark_running(len(module.curve))
            with suppress(PermissionError):  # on Windows, while it is open; the next epoch writes every row
                _write_curve(directory, module.curve)
            progress.on_epoch_end(row)

        stack.enter_context(progress.track_run(job, len(module.batches), len(module.curve)))
        hooks = ProgressHooks(progress.on_batch_end, on_epoch)
        callbacks = instantiate_callbacks(settings.callbacks)
        if settings.launcher.name == "slurm":
            callbacks = [_create_sigterm_restorer(), *callbacks]
        fit_module(module, directory.path, settings.trainer, callbacks, loggers, hooks)
        result = _store_trained_run(
            job, identity, dataset, module, variant.pretrained_fraction, training_images
        )
        if wandb_logger:
            wandb_logger.log_result(result.model_dump(), dataset, directory.predictions_file)


def _list_training_images(job: Job, dataset: Dataset) -> TrainingImages:
    """Return the train split of `dataset`, and the images that the starting weights were trained on."""
    weights = job.settings.weights
    inherited = load_training_images(weights, job.store, [dataset.root]) if weights else None
    return TrainingImages.from_union([TrainingImages.from_dataset(dataset), *filter(None, [inherited])])


def _create_sigterm_restorer() -> Callback:
    """Return a callback that replaces Lightning's SIGTERM handler by the current one.

    submitit ignores the SIGTERM of a pre-emption, and requeues on the SIGUSR2 that follows. Lightning would
    end the job before that.
    """
    handler = signal.getsignal(signal.SIGTERM)
    return LambdaCallback(on_train_start=lambda *_: signal.signal(signal.SIGTERM, handler))


def _store_trained_run(
    job: Job,
    identity: RunIdentity,
    dataset: Dataset,
    module: DetectorModule,
    pretrained_fraction: float | None,
    training_images: TrainingImages,
) -> RunResult:
    """Write the weights and the first evaluation. The result comes last, and marks the run as complete."""
    settings, directory, detector = job.settings, job.directory, module.step.averaged_detector
    gpu_usage = _describe_gpu_usage(module) if module.rates.is_cuda else {}
    has_cuda_graphs = bool(module.captured.recordings)
    module.release_training_memory()
    evaluation = _store_evaluation(job, detector, dataset, settings.precision)
    if dataset.scored_split == "val":
        module.curve[-1] |= {f"val_{name}": evaluation.metrics[name] for name in ("map50", "map")}
    weights = {
        name: tensor.to("cpu", copy=True).contiguous() for name, tensor in detector.state_dict().items()
    }
    with write_atomically(directory.weights_file) as temporary_path:
        save_tensors(weights, temporary_path)
        append_records(temporary_path, dataset.class_names, {RECORD_NAME: training_images.encode_record()})
    with write_atomically(directory.activations_file) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(
            file, allow_pickle=False, **compute_activation_maps(detector, dataset, settings.image_size)
        )

    seconds = sum(row["seconds"] for row in module.curve)
    long_sides = dataset.images.loc[dataset.images["split"] == "train", ["width", "height"]].max(axis=1)
    result = RunResult(
        id=identity.run_id,
        seed=settings.seed,
        choices={
            group: option for group, option in settings.choices.items() if group not in EXECUTION_GROUPS
        },
        **_get_evaluation_fields(identity, evaluation),
        params=count_parameters(detector),
        gflops=count_gflops(detector, settings.image_size),
        train_seconds=seconds,
        images_per_second=settings.epoch_count * len(module.batches) * settings.batch_size / seconds,
        num_classes=len(dataset.class_names),
        class_names=list(dataset.class_names),
        long_sides={"median": int(long_sides.median()), "max": int(long_sides.max())},
        anchors=detector.head.anchors.tolist() if isinstance(detector.head, AnchorHead) else None,
        pretrained_share=pretrained_fraction,
        settings=identity.settings,
        id_inputs=identity.inputs,
        provenance=Provenance(
            versions={"python": platform.python_version()}
            | {name: version(name) for name in RECORDED_PACKAGES},
            device=describe_device(module.rates.device),
            precision=settings.precision,
            threads=torch.get_num_threads(),
            cuda_graphs=has_cuda_graphs,
            **gpu_usage,
            **_describe_dataset(dataset),
            code=identity.code.digest,
            inference_code=hash_inference_code(identity.settings),
            unresolved_imports=list(identity.code.user_code.unresolved_imports),
            numerics=TRAINING_REVISION,
            evaluator_revision=EVALUATOR_REVISION,
            finished_at=datetime.now(UTC).isoformat(timespec="seconds"),
        ),
    )
    try:
        _write_curve(directory, module.curve)
    except PermissionError as error:  # Excel locks the files that it opens
        raise UserError(
            f"Close {directory.curve_file} and run the command again. No training is lost."
        ) from error
    directory.write_result(result)
    return result


def _score_stored_weights(
    job: Job, identity: RunIdentity, dataset: Dataset, device: torch.device, first_result: RunResult
) -> None:
    """Store a further evaluation of a trained run."""
    log.info("%s: scoring the stored weights of run %s.", job.name, identity.run_id)
    detector = assemble_detector(job.settings.model_dump(), len(dataset.class_names))
    load_stored_weights(detector, job.directory)
    detector.to(device, memory_format=torch.channels_last)
    precision = select_scoring_precision(job.settings.precision, device)
    evaluation = _store_evaluation(job, detector.eval(), dataset, precision)
    fields = _get_evaluation_fields(identity, evaluation) | {
        "settings": first_result.settings | {key: identity.settings[key] for key in ("data", "evaluation")},
        "provenance": first_result.provenance.model_copy(
            update=_describe_dataset(dataset) | {"evaluator_revision": EVALUATOR_REVISION}
        ),
    }
    job.directory.write_result(first_result.model_copy(update=fields))


def _store_evaluation(job: Job, detector: Detector, dataset: Dataset, precision: str) -> Evaluation:
    """Evaluate `detector`, and write every file of the evaluation except result.json."""
    settings, directory = job.settings, job.directory
    evaluation = evaluate_detector(
        detector, dataset, settings.image_size, settings.evaluation, settings.batch_size, precision
    )
    for table, path in (
        (evaluation.predictions, directory.predictions_file),
        (evaluation.ground_truth, directory.ground_truth_file),
    ):
        with write_atomically(path) as temporary_path:
            table.to_parquet(temporary_path, index=False)
    write_json(directory.diagnostics_file, evaluation.diagnostics)
    return evaluation


def _get_evaluation_fields(identity: RunIdentity, evaluation: Evaluation) -> dict[str, Any]:
    return {
        "evaluation_id": identity.evaluation_id,
        "metrics": evaluation.metrics,
        "per_class": evaluation.per_class,
        "protocol": evaluation.protocol,
    }


def _describe_dataset(dataset: Dataset) -> dict[str, Any]:
    return {
        "data_fingerprint": dataset.fingerprint,
        "data_root": str(dataset.root),
        "split": dataset.scored_split,
        "split_description": dataset.split_description,
    }


def _describe_gpu_usage(module: DetectorModule) -> dict[str, Any]:
    return {
        "peak_gpu_bytes": torch.cuda.max_memory_reserved(),
        "resident_data": module.batches.resident_pixels is not None,
    }


def _write_curve(directory: RunDirectory, curve: list[dict[str, float]]) -> None:
    table = pd.DataFrame(curve)
    columns = list(dict.fromkeys([*table.columns, "val_map50", "val_map"]))
    write_text(directory.curve_file, table.reindex(columns=columns).to_csv(index=False, lineterminator="\n"))
