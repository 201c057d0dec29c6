"""Assemble the detector and the criterion that a run's settings describe."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rsablate.assembly.instantiation import instantiate_option, make_whitelist
from rsablate.assembly.size_limit import limit_parameter_count
from rsablate.errors import UserError
from rsablate.losses import Criterion, build_criterion
from rsablate.models.blueprint import Blueprint
from rsablate.models.builder import ModuleBuilder, use_seed
from rsablate.models.detector import Detector
from rsablate.models.heads import Head
from rsablate.models.levels import select_levels
from rsablate.models.slots import (
    SLOTS,
    SlotKind,
    get_slot_names,
    resolve_levels,
    resolve_options,
    resolve_stages,
)


def assemble_detector(
    settings: Mapping[str, Any], num_classes: int, trusted_directories: Sequence[Path] | None = None
) -> Detector:
    """Build the detector with the initial weights of `settings["seed"]`. The global generator is unchanged.

    Args:
        settings: resolved settings.
        num_classes: the number of object classes.
        trusted_directories: required for settings read from a stored run; see `instantiate_option`.
    """
    options = resolve_options(settings, get_slot_names(inference_only=True))
    for option in options.values():  # reject an untrusted target before calling any target
        make_whitelist(option, trusted_directories)
    instantiate = partial(instantiate_option, trusted_directories=trusted_directories)
    model = options.pop("model")
    with use_seed(settings["seed"]), limit_parameter_count():
        blueprint = instantiate(model)
        anchors = model.arguments.get("anchors")
        if anchors and len(anchors) != len(blueprint.levels):
            raise UserError(
                f"model.anchors needs one row for each entry of model.neck_widths: {len(blueprint.levels)}, "
                f"not {len(anchors)}."
            )
        if levels := resolve_levels(settings):
            blueprint = select_levels(blueprint, levels)
        levels_label = f" with levels=[{','.join(map(str, levels))}]" if levels else ""
        builder = ModuleBuilder(options, instantiate, model.label + levels_label)
        _check_blueprint(blueprint, builder, settings.get("image_size"))
        detector = Detector(blueprint, num_classes, builder)
    for name, slot in SLOTS.items():
        if slot.stages_key and name not in options:
            builder.check_stages(name, slot.stages_key, resolve_stages(name, slot, settings))
    return detector


def _check_blueprint(blueprint: Blueprint, builder: ModuleBuilder, image_size: int | None) -> None:
    if image_size and image_size % (stride := blueprint.strides[-1]):
        raise UserError(
            f"image_size={image_size} conflicts with {builder.model_label}: it must be a multiple of the "
            f"largest stride, {stride}, such as {math.ceil(image_size / stride) * stride}."
        )
    # A default option is not in the run id, so it must build the same network for any stages.
    if blueprint.upsampler and (option := builder.options["upsampler"]).is_default and option.stages:
        raise UserError(
            f"upsampler_stages with {option.label} conflicts with {builder.model_label}, which has another "
            "upsampler. Use upsampler@second.upsampler=nearest with second.upsampler_stages instead."
        )


def assemble_criterion(settings: Mapping[str, Any], head: Head) -> Criterion:
    """Build the criterion of `head` with the chosen losses. Call it after any change to the anchors."""
    options = resolve_options(settings, [name for name, slot in SLOTS.items() if slot.kind is SlotKind.LOSS])
    modules = {name: instantiate_option(option) for name, option in options.items()}
    try:
        return build_criterion(head, settings, **modules)
    except UserError as error:
        if not (options := {name: option for name, option in options.items() if name in str(error)}):
            raise
        options |= resolve_options(settings, ["model", "head"])
        labels = ", ".join(option.label for option in options.values())
        raise UserError(f"{str(error).rstrip('.')} (chosen: {labels}).") from error
