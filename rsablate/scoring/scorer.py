"""Score finished runs on a target. Scores are cached, and run directories are only read."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rsablate.config_directories import get_config_directories
from rsablate.data.cache import get_cache_path, read_cache_entry, write_cache_entry
from rsablate.data.views import Views, load_views
from rsablate.errors import UserError
from rsablate.evaluation.evaluator import evaluate_views
from rsablate.evaluation.inference import Inference
from rsablate.evaluation.settings import EVALUATOR_REVISION, EvaluationSettings
from rsablate.files import compute_digest, compute_file_digest
from rsablate.models.detector import Detector
from rsablate.runs.load import open_run
from rsablate.scoring.class_matching import ClassMapping
from rsablate.scoring.corruptions import CORRUPTION_REVISION, Condition, open_corrupted_views
from rsablate.scoring.settings import ScoreSettings
from rsablate.scoring.target import Scores, Target
from rsablate.training.hardware import (
    configure_process,
    describe_device,
    find_device,
    select_scoring_precision,
)

log = logging.getLogger(__name__)


class ClassMappedInference(Inference):
    """Inference whose scores (B, A, C) are in the scored classes of `mapping`, instead of `run_classes`.

    A merged class takes the highest score of its sources. Mapping precedes NMS, so merged classes produce no
    duplicates and dropped classes do not count towards `max_detections`.
    """

    def __init__(
        self, detector: Detector, precision: str, run_classes: Sequence[str], mapping: ClassMapping
    ) -> None:
        super().__init__(detector, precision)
        self.source_indices = [
            [run_classes.index(name) for name in names] for names in mapping.sources.values()
        ]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = super().__call__(images)
        return boxes, torch.stack([scores[..., indices].amax(dim=-1) for indices in self.source_indices], -1)


@dataclass(frozen=True)
class _ScoringJob:
    run_path: Path
    image_size: int
    batch_size: int
    precision: str
    evaluation: EvaluationSettings
    cache_key: str  # a digest of every input to the scores except the condition

    def get_cache_path(self, condition: Condition | None) -> Path:
        condition_key = condition and [asdict(condition), CORRUPTION_REVISION]
        return get_cache_path("scores", [self.cache_key, condition_key])


def score_runs(run_paths: Sequence[Path], target: Target, settings: ScoreSettings) -> dict[Path, Scores]:
    """Score each run on the clean images of `target` and under `settings.conditions`.

    Only scores that are not cached are computed. The views of a condition are built once per image size.
    """
    device = find_device(settings.device)
    configure_process(device, None)
    jobs = [_create_job(run_path, target, settings, device) for run_path in run_paths]
    conditions = [None, *settings.conditions]
    for number, condition in enumerate(conditions, start=1):
        pending_by_size = defaultdict(list)
        for job in jobs:
            if read_cache_entry(job.get_cache_path(condition)) is None:
                pending_by_size[job.image_size].append(job)
        for size, pending in pending_by_size.items():
            label = condition.label if condition else "Clean"
            log.info("%s (%d of %d): scoring %d at %d px", label, number, len(conditions), len(pending), size)
            clean_views = load_views(target.dataset, "test", size)
            corrupted_views = condition and open_corrupted_views(target.dataset, clean_views, condition)
            with corrupted_views or nullcontext(clean_views) as views:
                for job in pending:
                    write_cache_entry(job.get_cache_path(condition), _run_job(job, target, views, device))
    return {
        job.run_path: {condition: read_cache_entry(job.get_cache_path(condition)) for condition in conditions}
        for job in jobs
    }


def _create_job(run_path: Path, target: Target, settings: ScoreSettings, device: torch.device) -> _ScoringJob:
    # A run that cannot be opened fails here, before any run is scored.
    run = open_run(run_path, get_config_directories())
    stored_settings = run.result.settings
    image_size = settings.image_size or run.image_size
    batch_size = settings.batch_size or stored_settings["batch_size"]
    precision = select_scoring_precision(stored_settings["precision"], device)
    # The stored confidence, so that it is not tuned on the target.
    evaluation = run.evaluation.model_copy(
        update={"confidence": run.confidence, "protocol": settings.protocol or run.evaluation.protocol}
    ).resolve_protocol(target.dataset.settings)
    cache_key = compute_digest(
        [
            [run.result.id, compute_file_digest(run.directory.weights_file), run.inference_code],
            [EVALUATOR_REVISION, evaluation.model_dump(), run.result.protocol["confidence_rule"]],
            [target.dataset.fingerprint, target.dataset.subsets_fingerprint, target.classes.sources],
            [image_size, batch_size, precision, describe_device(device)],
        ]
    )
    return _ScoringJob(run_path, image_size, batch_size, precision, evaluation, cache_key)


def _run_job(job: _ScoringJob, target: Target, views: Views, device: torch.device) -> dict[str, Any]:
    # Reopened for each condition, so that only one detector of a study is in memory at a time.
    run = open_run(job.run_path, get_config_directories())
    detector = ClassMappedInference(run.detector.to(device), job.precision, run.class_names, target.classes)
    try:
        evaluation = evaluate_views(detector, target.dataset, views, job.evaluation, job.batch_size)
    except torch.OutOfMemoryError as error:
        raise UserError(f"batch_size={job.batch_size} exceeds the memory of {device}. Lower it.") from error
    # The caption must name the split on which the confidence was tuned, which may be the scored one.
    stored_rule = run.result.protocol["confidence_rule"]
    protocol = evaluation.protocol | {
        "confidence_rule": f"the threshold stored with the run, which was {stored_rule}",
        "image_size": job.image_size,
        "precision": job.precision,
    }
    if run.has_changed_code:
        protocol["has_changed_code"] = True
    del protocol["split"]  # always "test" here; `target.split` has the name in the source dataset
    return {"metrics": evaluation.metrics, "per_class": evaluation.per_class, "protocol": protocol}
