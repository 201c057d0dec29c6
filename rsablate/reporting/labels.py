"""Display names of options, keys, metrics and rows. An unlisted name keeps its config spelling."""

import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from rsablate.models.slots import SECOND_KEY, SLOTS, SlotKind
from rsablate.runs.study import format_config_value

_TRAIN_DEFAULTS = yaml.safe_load((files("rsablate.conf") / "train.yaml").read_bytes())["defaults"]
# The option of each slot in the unmodified detector, and the models that differ from it.
DEFAULT_OPTIONS: dict[str, str] = {
    name: entry[name]
    for name, slot in SLOTS.items()
    for entry in _TRAIN_DEFAULTS
    if slot.kind is not SlotKind.BASE and isinstance(entry, dict) and name in entry
}
_MODEL_DEFAULT_OPTIONS = {"yolov6n": {"upsampler": "transposed"}}
# The slot of each config group that fills one a second time.
SECOND_GROUPS = {f"{name}@{SECOND_KEY}.{name}": name for name, slot in SLOTS.items() if slot.stages_key}
# The values, in command-line syntax, with which a key leaves the detector unmodified.
_NEUTRAL_VALUES = {
    "levels": ("null", "[3,4,5]"),
    **{group: ("null", DEFAULT_OPTIONS[name]) for group, name in SECOND_GROUPS.items()},
    f"upsampler@{SECOND_KEY}.upsampler": ("null",),  # its default option is built too
    **{slot.in_block_key: ("null", "false") for slot in SLOTS.values() if slot.in_block_key},
    **{slot.stages_key: ("null",) for slot in SLOTS.values() if slot.stages_key and not slot.default_stages},
    **{f"{SECOND_KEY}.{SLOTS[name].stages_key}": ("null",) for name in SECOND_GROUPS.values()},
}

METRIC_LABELS = {"precision": "P", "recall": "R", "map50": "mAP50", "map": "mAP50:95"}
CORRUPTED_MAP50 = "map50_corrupted"

_DATASET_LABELS = {"demo": "Demo data", "nwpu": "NWPU VHR-10", "aitod": "AI-TOD", "hrsc": "HRSC2016"} | {
    name.lower(): name for name in ("RSOD", "DIOR", "VisDrone", "SSDD", "HRSID")
}
_KEY_LABELS = {
    **{name: name.replace("_", " ").capitalize() for name in (*SLOTS, "recipe", "levels")},
    **{group: f"Second {name}" for group, name in SECOND_GROUPS.items()},
    "preset": "Model",
    "data": "Dataset",
}
# The noun after an option's name in a label without a heading, since groups share names such as `ghost`.
_OPTION_NOUNS = {"class_loss": "loss"} | {
    name: name for name in ("backbone", "stem", "downsampler", "block", "bottleneck", "head", "assigner")
}
# The published spellings of options, in any config group.
_OPTION_SPELLINGS = (
    "YOLOv3 YOLOv4 YOLOv5n YOLOv5s YOLOv6n YOLOv7 YOLOv7-tiny YOLOv8n YOLOv8s SCS-YOLO EMA-Slim-YOLO",
    "YOLOv3u YOLOv5m YOLOv8m YOLOv9t YOLOv10n YOLO11n YOLO11s YOLO12n YOLO26n",
    "SE CA CBAM SMCA EMA ECA SimAM GAM LSK LSKA Triplet Shuffle MLCA ELA CAA SCSA SEAM PSA BiFormer",
    "PAN Slim-PAN Weighted-PAN FPN BiFPN ASF AFPN Decoupled Depthwise Shared-conv DyHead",
    "Nearest Transposed CSC Bilinear Subpixel CARAFE DySample",
    "Focus SPD SCDown ADown Ghost GSConv RFA RepVGG Haar SPP SPPF SPPCSPC ASPP SPPF-LSKA AIFI",
    "C2f C3 C3k2 ELAN RepNCSPELAN VoVGSCSP Faster Star Deformable Dynamic Res2 RepViT",
    "SiLU ReLU LeakyReLU Mish Hardswish GELU",
    "IoU GIoU DIoU CIoU EIoU SIoU WIoU NWD MPDIoU PIoU Shape-IoU BCE Focal Varifocal Quality-focal Slide",
    "Task-aligned SimOTA ATSS Ratio Fast Reference",
)
_OPTION_LABELS = {"modeldefault": "Default"} | {
    spelling.lower().replace("-", ""): spelling for line in _OPTION_SPELLINGS for spelling in line.split()
}


def is_default_value(key: str, value: Any) -> bool:
    """Return whether `value`, which may be in command-line syntax, leaves the detector unmodified."""
    return format_config_value(value) in _NEUTRAL_VALUES.get(key, [DEFAULT_OPTIONS.get(key)])


def format_dataset_label(option: str, root: Path | str) -> str:
    """Return the name of a known dataset `option`, or else the last component of `root`."""
    # PureWindowsPath splits on both separators, so `root` may come from any operating system.
    return _DATASET_LABELS.get(option) or PureWindowsPath(root).name or option


def format_metric_label(metric: str) -> str:
    """Return the heading of a metric: `mAP50:95` for `map`."""
    return "mean corrupted mAP50" if metric == CORRUPTED_MAP50 else METRIC_LABELS[metric]


def format_key_label(key: str) -> str:
    """Return the heading of a config key: `Box loss` for `box_loss`."""
    return _KEY_LABELS.get(key, key)


def format_option_label(key: str, value: Any) -> str:
    """Return the label of `value` under a heading that names `key`: `SE`, `0.01`."""
    text = format_config_value(value)
    if key not in _KEY_LABELS:
        return text
    if key == "levels":
        levels = sorted(re.findall(r"\d", text))
        return f"P{levels[0]}-P{levels[-1]}" if levels else "Default"
    if key in SECOND_GROUPS and is_default_value(key, text):
        return "None"
    if text == "none":
        return f"No {key.replace('_', ' ')}"
    return _OPTION_LABELS.get(text.replace("_", ""), text)


def format_setting_label(key: str, value: Any) -> str:
    """Return a label of `value` that needs no heading: `SE`, `Faster bottleneck`, `recipe.lr=0.01`."""
    if key not in _KEY_LABELS:
        return f"{key}={format_config_value(value)}"
    if slot_name := SECOND_GROUPS.get(key):
        is_default = is_default_value(key, value)
        return (
            f"No second {slot_name}" if is_default else f"{format_setting_label(slot_name, value)} (second)"
        )
    label = format_option_label(key, value)
    noun = _KEY_LABELS[key].lower() if label == "Default" else _OPTION_NOUNS.get(key, "")
    return label if label.lower().endswith(noun) else f"{label} {noun}"


def format_changes_label(values: Mapping[str, Any], model: str | None = None) -> str:
    """Return the `values` that differ from the unmodified `model`, as in `SMCA + CSC`; empty if none do."""
    model_defaults = _MODEL_DEFAULT_OPTIONS.get(str(values.get("model", model)), {})
    # With a preset, a default option removes one of the preset's modules, which is a change.
    has_preset = values.get("preset", "none") != "none"
    return " + ".join(
        format_setting_label(key, value)
        for key, value in values.items()
        if (has_preset and key in DEFAULT_OPTIONS)
        or not (value == model_defaults[key] if key in model_defaults else is_default_value(key, value))
    )


def format_detector_label(options: Mapping[str, Any]) -> str:
    """Return the model and its changes in `options`, as `Run.options` gives them: `YOLOv8n + SE`."""
    keys = (*SLOTS, *SECOND_GROUPS, "levels")
    return format_changes_label({key: options[key] for key in keys if key in options})


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`: `1 image`, `1,200 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_unique(values: Iterable[Any], separator: str = " or ") -> str:
    """Join the distinct `values` in order of first occurrence, without None: `320 or 640`."""
    return separator.join(dict.fromkeys(str(value) for value in values if value is not None))
