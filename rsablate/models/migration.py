"""Load-time migration of run format 1: its `_target_` paths and the keys of its weights.pt.

Every function leaves current names unchanged, so callers need not know the format. Imports no torch.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from rsablate.targets import replace_targets

# Format 1 named the file: `<package>.<file>.<Name>`. Each row is (package, its files, the public package).
FORMAT_1_PACKAGES = (
    ("rsablate.models.attention", "ca cbam eca ema gam none se simam smca", "rsablate.models.attention"),
    (
        "rsablate.models.bases",
        "yolov3 yolov4 yolov5 yolov6 yolov7 yolov7_tiny yolov8",
        "rsablate.models.bases",
    ),
    ("rsablate.losses.box", "ciou diou eiou giou iou mpdiou nwd siou wiou", "rsablate.losses"),
    ("rsablate.models.necks", "pan slim_pan weighted_pan", "rsablate.models.necks"),
    (
        "rsablate.models.upsamplers",
        "bilinear carafe csc dysample nearest subpixel transposed",
        "rsablate.models.upsamplers",
    ),
)
# Each row is (a pattern for the start of a format-1 key, its replacement).
FORMAT_1_WEIGHT_PREFIXES = (
    (r"attention\.(stage\d+)\.", r"backbone.inserted.\1.attention."),
    (r"refine\.", "backbone.inserted.pyramid_pooling.refine."),
)
HEAD_BRANCH_KEY = re.compile(r"(head\.(?:box_branches|class_branches|outputs)\.)(\w+)(\..+)")


def migrate_target(target: str) -> str:
    """Return the public name of a format-1 `_target_`. Any other path is returned unchanged."""
    module, _, name = target.rpartition(".")
    package, _, file = module.rpartition(".")
    for old_package, files, public_package in FORMAT_1_PACKAGES:
        if package == old_package and file in files.split():
            return f"{public_package}.{name}"
    return target


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `settings` with public `_target_` names at every depth."""
    return replace_targets(dict(settings), migrate_target)


def migrate_weights[T](state_dict: Mapping[str, T], detector_keys: Iterable[str] = ()) -> dict[str, T]:
    """Return `state_dict` under the current keys.

    Args:
        state_dict: a detector's weights, in any run format.
        detector_keys: the keys of the detector that will load them. If its head numbers its branches from
            the finest level, as a user's head may, the head's keys are unchanged.
    """
    migrated = {_migrate_weight_key(key): tensor for key, tensor in state_dict.items()}
    keys = dict.fromkeys(detector_keys)
    return _migrate_head_levels(migrated) if _migrate_head_levels(keys) == keys else migrated


def _migrate_head_levels[T](state_dict: dict[str, T]) -> dict[str, T]:
    """Format 1 numbered a head's branches from its finest level, which `model.neck_widths` could move."""
    matches = {key: match for key in state_dict if (match := HEAD_BRANCH_KEY.fullmatch(key))}
    indices = {match[2] for match in matches.values()}
    # Format 1 always ended at P5. Today the keys 0, 1 and 2 mean P3 to P5, so 0 and 1 alone mean P3 and P4.
    has_stage_5 = any(key.startswith("backbone.stages.stage5.") for key in state_dict)
    level_keys = ["p1", "p2", "0", "1", "2"][-len(indices) :]
    if not (has_stage_5 and indices == set(map(str, range(len(level_keys))))):
        return state_dict
    new_keys = {key: f"{match[1]}{level_keys[int(match[2])]}{match[3]}" for key, match in matches.items()}
    return {new_keys.get(key, key): tensor for key, tensor in state_dict.items()}


def _migrate_weight_key(key: str) -> str:
    for pattern, replacement in FORMAT_1_WEIGHT_PREFIXES:
        key = re.sub(f"^{pattern}", replacement, key)
    return key
