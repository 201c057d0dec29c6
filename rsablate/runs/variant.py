"""The detector and criterion that a run starts from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rsablate.assembly.backbone_weights import locate_backbone_weights
from rsablate.assembly.detector import assemble_criterion, assemble_detector
from rsablate.assembly.weights import load_starting_weights
from rsablate.config.settings import Settings
from rsablate.data.views import Views
from rsablate.losses.criterion import Criterion
from rsablate.models.anchors import refit_anchors
from rsablate.models.detector import Detector
from rsablate.runs.store import RunStore
from rsablate.runs.weights_file import load_class_names
from rsablate.training.memory import MemoryEstimate, estimate_memory


@dataclass(frozen=True)
class Variant:
    detector: Detector
    criterion: Criterion
    pretrained_fraction: (
        float | None
    )  # the fraction of parameters loaded from `weights` or a pretrained backbone


def build_variant(
    settings: Settings, class_names: Sequence[str], training_views: Views | None = None
) -> Variant:
    """Build a run's initial detector and criterion. Anchors are refitted to `training_views`, if given."""
    values, weights = settings.model_dump(), settings.weights
    detector = assemble_detector(values, len(class_names))
    if settings.recipe.start_box_cells:
        detector.head.initialize_box_bias(settings.recipe.start_box_cells)
    # The order matters: starting weights include anchors, and the criterion copies the anchors.
    loaded_fraction = load_starting_weights(
        detector,
        weights,
        class_names,
        source_class_names=load_class_names(weights, RunStore(settings.runs_dir)) if weights else None,
        backbone_file=locate_backbone_weights(values["backbone"]),
    )
    if training_views is not None:
        refit_anchors(detector.head, training_views.boxes[:, 2:] - training_views.boxes[:, :2])
    return Variant(detector, assemble_criterion(values, detector.head), loaded_fraction)


def estimate_variant_memory(variant: Variant, settings: Settings, device: torch.device) -> MemoryEstimate:
    """Estimate the peak memory of training `variant` under `settings` on `device`."""
    return estimate_memory(
        variant.detector, variant.criterion, settings.image_size, settings.precision, device,
        mixup_probability=settings.recipe.augment.mixup,
    )  # fmt: skip
