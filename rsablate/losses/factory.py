"""Build the criterion that a head declares, from the keys of `model.loss` and the chosen loss slots."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rsablate.errors import UserError, make_unknown_name_error
from rsablate.losses.assigners.atss import ATSSAssigner
from rsablate.losses.assigners.ratio import RatioAssigner
from rsablate.losses.assigners.simota import SimOTAAssigner
from rsablate.losses.assigners.task_aligned import TaskAlignedAssigner
from rsablate.losses.criterion import AnchorCriterion, AnchorFreeCriterion, Criterion, DualCriterion
from rsablate.losses.validation import check_number
from rsablate.models.heads import Head, PredictionType

# The keys of `model.loss`, with the values of YOLOv5 and of YOLOv8.
ANCHOR_LOSS_DEFAULTS: dict[str, Any] = {"assigner": "ratio", "box": 0.05, "obj": 1.0, "cls": 0.5}
ANCHOR_FREE_LOSS_DEFAULTS: dict[str, Any] = {"box": 7.5, "cls": 0.5, "dfl": 1.5}
# The values of `model.loss.assigner`.
ASSIGNERS: dict[str, type[nn.Module]] = {
    "atss": ATSSAssigner,
    "ratio": RatioAssigner,
    "simota": SimOTAAssigner,
    "task_aligned": TaskAlignedAssigner,
}


def build_criterion(
    head: Head,
    settings: Mapping[str, Any],
    *,
    box_loss: nn.Module,
    class_loss: nn.Module | None = None,
    assigner: nn.Module | None = None,
) -> Criterion:
    """Return the criterion for the predictions that `head` declares.

    Args:
        head: The head, after any change to its anchors.
        settings: Resolved settings, of which `model.loss`, `recipe.small_box_side` and `image_size` are read.
        box_loss: The option of the slot of that name.
        class_loss: Likewise; None for the model's own.
        assigner: Likewise; None for the model's own.

    Raises:
        UserError: A key of `model.loss` is invalid, or an option does not support the head's predictions.
    """
    prediction_type = getattr(head, "prediction_type", None)
    if prediction_type not in list(PredictionType):
        raise UserError(
            f"The head {type(head).__name__} must set `prediction_type` to a member of "
            f"rsablate.models.heads.PredictionType, got {prediction_type!r}."
        )
    has_anchors = prediction_type == PredictionType.ANCHOR_OFFSETS
    gains = _resolve_loss_keys(settings["model"].get("loss"), has_anchors=has_anchors)
    default_assigner = ASSIGNERS[gains.pop("assigner", "task_aligned")]
    parts = {
        "box_loss": box_loss,
        "class_loss": class_loss,
        "assigner": default_assigner() if assigner is None else assigner,
    }
    for slot, module in parts.items():
        _check_supports_head(slot, module, head)
    arguments: dict[str, Any] = gains | parts | {"small_box_side": settings["recipe"]["small_box_side"]}
    if not has_anchors:
        return (DualCriterion if head.has_one_to_one_branch else AnchorFreeCriterion)(head, **arguments)
    if head.has_one_to_one_branch:
        raise UserError(f"The head {type(head).__name__} cannot have both anchors and a one-to-one branch.")
    return AnchorCriterion(head, image_size=settings["image_size"], **arguments)


def _resolve_loss_keys(values: Any, *, has_anchors: bool) -> dict[str, Any]:
    """Validate `model.loss`, and convert it if the `head` slot has added or removed the model's anchors."""
    defaults, other_defaults = ANCHOR_FREE_LOSS_DEFAULTS, ANCHOR_LOSS_DEFAULTS
    if has_anchors:
        defaults, other_defaults = other_defaults, defaults
    if not isinstance(values, Mapping):
        raise UserError(f"model.loss must have the keys {', '.join(defaults)}, got {values!r}.")
    model_has_anchors = values.keys() >= ANCHOR_LOSS_DEFAULTS.keys()
    if model_has_anchors != has_anchors and values.keys() >= other_defaults.keys():
        changed = {key: value for key, value in values.items() if (key, value) not in other_defaults.items()}
        unused_keys = other_defaults.keys() - defaults.keys()
        values = defaults | {key: value for key, value in changed.items() if key not in unused_keys}
    for key, value in values.items():
        if key not in defaults:
            raise make_unknown_name_error(
                "key", f"model.loss.{key}", (f"model.loss.{name}" for name in defaults)
            )
        if key != "assigner":
            check_number(f"model.loss.{key}", value)
        elif value not in list(ASSIGNERS):
            raise make_unknown_name_error("model.loss.assigner", str(value), ASSIGNERS)
    if missing_keys := [key for key in defaults if key not in values]:
        raise UserError(f"model.loss lacks {', '.join(missing_keys)}. It needs {', '.join(defaults)}.")
    return dict(values)


def _check_supports_head(slot: str, module: nn.Module | None, head: Head) -> None:
    supported_types = getattr(module, "prediction_types", list(PredictionType))
    if head.prediction_type not in supported_types:
        raise UserError(
            f"{slot} {type(module).__name__} conflicts with the head {type(head).__name__}: it needs "
            f"{' or '.join(supported_types)}, and the head predicts {head.prediction_type}. "
            f"Choose another {slot}, or another model or head."
        )
