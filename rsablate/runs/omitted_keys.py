"""The table of the settings keys that cannot change training, and so are omitted from a run id.

A new key with a row here for its neutral value changes no id.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rsablate.mappings import flatten_mapping
from rsablate.models.slots import SLOTS, SlotKind

FlatSettings = Mapping[str, Any]  # by dotted key
Condition = Callable[[FlatSettings], bool]

LOSSES_PREFIX = "rsablate.losses."
HEADS_PREFIX = "rsablate.models.heads."
# The built-in assigners by their value of `model.loss.assigner`, with the arguments that this key gives them.
ASSIGNER_CONFIGS: dict[str, dict[str, Any]] = {
    "atss": {"_target_": f"{LOSSES_PREFIX}ATSSAssigner", "top_k": 9, "anchor_scale": 5},
    "ratio": {"_target_": f"{LOSSES_PREFIX}RatioAssigner"},
    "simota": {"_target_": f"{LOSSES_PREFIX}SimOTAAssigner"},
    "task_aligned": {"_target_": f"{LOSSES_PREFIX}TaskAlignedAssigner", "top_k": 10, "alpha": 0.5, "beta": 6},
}


def make_equality_condition(key: str, *values: Any) -> Condition:
    """Return the condition that `key` has one of `values`. A missing key has the value None."""
    return lambda settings: settings.get(key) in values


def has_anchor_head(settings: FlatSettings) -> bool:
    """Return whether the head is the model's own and uses anchors. Only its loss chooses an assigner."""
    return "model.loss.assigner" in settings and "head._target_" not in settings


def has_anchor_free_head(settings: FlatSettings) -> bool:
    """Return whether the head is known to use no anchors. The kind of a user's head is unknown."""
    if target := settings.get("head._target_"):
        return str(target).startswith(HEADS_PREFIX) and not target.endswith(".AnchorHead")
    return "model.loss.dfl" in settings


def _has_anchor_assigner(settings: FlatSettings) -> bool:
    """Return whether an anchor head has a built-in assigner that does not read `recipe.small_box_side`."""
    names = ("atss", "ratio", "simota")
    assigner = settings.get("assigner._target_") or settings.get("model.loss.assigner")
    return has_anchor_head(settings) and assigner in (
        *names,
        *(ASSIGNER_CONFIGS[n]["_target_"] for n in names),
    )


def _has_own_assigner(settings: FlatSettings) -> bool:
    """Return whether the `assigner` slot holds the assigner that the model's loss would build."""
    if has_anchor_head(settings):
        config = ASSIGNER_CONFIGS.get(str(settings["model.loss.assigner"]))
    else:
        config = ASSIGNER_CONFIGS["task_aligned"] if has_anchor_free_head(settings) else None
    chosen = {key: value for key, value in settings.items() if key.startswith("assigner.")}
    return config is not None and chosen == flatten_mapping(config, "assigner.")


def _make_box_loss_condition(name: str, key: str, *values: Any) -> Condition:
    """Return the condition that the box loss is built in, starts with `name`, and has `key` in `values`."""
    return lambda settings: (
        str(settings.get("box_loss._target_")).startswith(LOSSES_PREFIX + name)
        and settings.get(f"box_loss.{key}") in values
    )


def _make_null_or_same_condition(key: str, other_key: str) -> Condition:
    return lambda settings: settings.get(key) in (None, settings.get(other_key))


def _has_no_warmup(settings: FlatSettings) -> bool:
    return (
        settings.get("recipe.max_phase_share") == 0
        or settings.get("recipe.warmup_epochs") == settings.get("recipe.warmup_steps") == 0
    )


# Each row is (the keys, the condition under which they are omitted).
OMITTED_KEYS: list[tuple[tuple[str, ...], Condition]] = [
    # Neutral values.
    (("recipe.augment.mixup",), make_equality_condition("recipe.augment.mixup", 0)),
    (("recipe.augment.rare_classes",), make_equality_condition("recipe.augment.rare_classes", 0)),
    (("recipe.nominal_batch",), _make_null_or_same_condition("recipe.nominal_batch", "batch_size")),
    (("recipe.warmup_momentum",), _make_null_or_same_condition("recipe.warmup_momentum", "recipe.momentum")),
    (("box_loss.inner_ratio",), _make_box_loss_condition("", "inner_ratio", 1)),
    (("box_loss.focaler_interval",), _make_box_loss_condition("", "focaler_interval", [0, 1])),
    (("box_loss.nwd_weight", "box_loss.nwd_constant"), _make_box_loss_condition("", "nwd_weight", 0)),
    # Options that are the model's own.
    (("class_loss",), make_equality_condition("class_loss._target_", f"{LOSSES_PREFIX}BCELoss")),
    (("assigner",), _has_own_assigner),
    # Keys without effect. The first two only provide the defaults of recipe and evaluation keys.
    (("model.family", "model.nms_iou"), lambda settings: True),
    (("evaluation.nms_iou",), make_equality_condition("evaluation.nms", "soft")),
    (("recipe.squares_momentum",), make_equality_condition("recipe.optimizer", "sgd")),
    (("recipe.start_box_cells",), has_anchor_head),
    (("recipe.small_box_side",), _has_anchor_assigner),
    (("model.loss.obj", "model.loss.assigner"), has_anchor_free_head),
    (
        ("model.loss.assigner",),
        lambda settings: "assigner._target_" in settings and not _has_own_assigner(settings),
    ),
    (
        ("recipe.warmup_epochs", "recipe.warmup_steps", "recipe.mosaic_off_epochs"),
        make_equality_condition("recipe.max_phase_share", 0),
    ),
    (("recipe.warmup_bias_lr", "recipe.warmup_momentum"), _has_no_warmup),
    (("recipe.schedule", "recipe.schedule_unit"), make_equality_condition("recipe.final_lr_factor", 1)),
    (("recipe.average_ramp",), make_equality_condition("recipe.average_decay", 0)),
    (
        ("recipe.augment.mixup", "recipe.augment.rare_classes", "recipe.mosaic_off_epochs"),
        make_equality_condition("recipe.augment.mosaic", 0),
    ),
    (("box_loss.momentum",), _make_box_loss_condition("WIoU", "version", 1)),
    (("box_loss.gamma",), _make_box_loss_condition("WIoU", "version", 1, 3, None)),
    (("box_loss.alpha", "box_loss.delta"), _make_box_loss_condition("WIoU", "version", 1, 2)),
    (("box_loss.focusing",), _make_box_loss_condition("PIoU", "version", 1)),
    # The stages of a slot that inserts nothing.
    *(
        ((slot.stages_key,), make_equality_condition(f"{name}._target_", slot.default_target))
        for name, slot in SLOTS.items()
        if slot.kind is SlotKind.INSERTION and slot.stages_key
    ),
]


def select_effective_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested `settings` without the keys that OMITTED_KEYS omits."""
    flat_settings = flatten_mapping(settings)
    omitted_keys = {key for keys, applies in OMITTED_KEYS if applies(flat_settings) for key in keys}
    return _remove_keys(settings, omitted_keys, "")


def _remove_keys(node: Mapping[str, Any], dotted_keys: set[str], prefix: str) -> dict[str, Any]:
    return {
        key: _remove_keys(value, dotted_keys, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in node.items()
        if f"{prefix}{key}" not in dotted_keys
    }
