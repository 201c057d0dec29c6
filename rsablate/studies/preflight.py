"""Checks, before any training, that every row has held-out images, can be built and fits in GPU memory."""

import logging

import numpy as np
import torch

from rsablate.assembly.validation import check_variant
from rsablate.config.settings import Settings
from rsablate.errors import UserError
from rsablate.runs.training_images import TrainingImages, load_training_images
from rsablate.runs.variant import build_variant, estimate_variant_memory
from rsablate.studies.plan import Plan
from rsablate.training.hardware import describe_device, find_device
from rsablate.training.memory import (
    GB,
    MemoryEstimate,
    explain_insufficient_memory,
    get_available_bytes,
    limit_allocator,
)

log = logging.getLogger(__name__)


def check_starting_weights(plan: Plan) -> None:
    """Reject a row whose `weights` were trained, in any generation, on one of its val or test images."""
    for job in {(jobs[0].settings.weights, jobs[0].settings.data): jobs[0] for jobs in plan.rows}.values():
        weights, dataset = job.settings.weights, plan.datasets[job.settings.data]
        if weights is None:
            continue
        inherited = load_training_images(weights, job.store, [dataset.root])
        if inherited is None or not inherited.is_complete:
            log.warning(
                "weights=%s has no complete record of the images that it was trained on, so they may "
                "include this dataset's val or test images.",
                weights,
            )
        if inherited is None:
            continue
        for split in ("test", "val"):
            indices = np.flatnonzero(dataset.images["split"] == split)
            leaked = indices[inherited.match_images(dataset, indices)]
            if len(leaked):  # a duplicate within the dataset is reported with the dataset
                leaked = leaked[~TrainingImages.from_dataset(dataset).match_images(dataset, leaked)]
            if len(leaked):
                raise UserError(
                    f"weights={weights} was trained on {len(leaked):,} of the {len(indices):,} {split} "
                    f"images of {dataset.root}, such as {dataset.images['image'].iat[leaked[0]]}, which "
                    "would inflate the scores. Use the split of that run (data.split, data.ratios, "
                    "data.split_seed), move those images to train, or start from other weights."
                )


def check_lightning(plan: Plan) -> None:
    """Build the callbacks and logger of each unfinished row. Raises a UserError that names an invalid one."""
    for _, settings in plan.unfinished_rows:
        from rsablate.assembly.trainer import check_lightning_config  # Lightning takes seconds to import

        check_lightning_config(settings.callbacks, settings.logger, settings.runs_dir)


def check_rows(plan: Plan) -> None:
    """Build and validate each unfinished row of `plan`. Raises a UserError that names an invalid row."""
    for name, settings in plan.unfinished_rows:
        try:
            variant = build_variant(settings, plan.datasets[settings.data].class_names)
            capture_blockers = check_variant(variant.detector, variant.criterion, settings.image_size)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        if capture_blockers:
            log.warning("%s trains eagerly, without CUDA graphs: %s", name, "; ".join(capture_blockers))
        if variant.pretrained_fraction is not None:
            log.info(
                "%s: %.1f%% of the parameters come from %s",
                name,
                100 * variant.pretrained_fraction,
                settings.weights or "the backbone's pretrained weights",
            )


def estimate_unfinished_rows(plan: Plan, device: torch.device) -> list[tuple[str, Settings, MemoryEstimate]]:
    """Return the name, settings and memory estimate on `device` of each row that has a run to train."""
    rows = []
    for name, settings in plan.unfinished_rows:
        if name not in plan.memory_estimates:
            variant = build_variant(settings, plan.datasets[settings.data].class_names)
            plan.memory_estimates[name] = estimate_variant_memory(variant, settings, device)
        rows.append((name, settings, plan.memory_estimates[name]))
    return rows


def check_gpu_memory(plan: Plan) -> None:
    """Reject the plan if a row does not fit on this machine's GPU. Cluster workers check their own."""
    common = plan.jobs[0].settings
    if common.launcher.gpus is not None or (device := find_device(common.device)).type != "cuda":
        return
    if not plan.unfinished_rows:
        return
    limit_allocator(device, available_bytes := get_available_bytes(device))
    rows = estimate_unfinished_rows(plan, device)
    torch.cuda.empty_cache()
    check_rows_fit(rows, available_bytes, describe_device(device))
    log.info("Estimated peak GPU memory, of %.1f GB available:", available_bytes / GB)
    for name, settings, estimate in rows:
        log.info("  %s: %.1f GB", name, estimate.compute_peak_bytes(settings.batch_size) / GB)


def check_rows_fit(
    rows: list[tuple[str, Settings, MemoryEstimate]], available_bytes: float, device_name: str
) -> None:
    """Raise a UserError that lists the `rows` whose estimate exceeds `available_bytes`."""
    problems = [
        f"\n  {name}: {problem}"
        for name, settings, estimate in rows
        if (problem := explain_insufficient_memory(estimate, settings.batch_size, available_bytes))
    ]
    if problems:
        batch_size = min(estimate.find_max_batch_size(available_bytes) for *_, estimate in rows)
        hint = f"Set batch_size={batch_size}, which fits every row, or lower" if batch_size else "Lower"
        raise UserError(f"Not enough memory on {device_name}:{''.join(problems)}\n{hint} image_size.")
