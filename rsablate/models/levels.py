"""Adapt a base model's blueprint to the feature levels that `levels` lists."""

from collections.abc import Sequence
from dataclasses import replace

from rsablate.models.blueprint import Blueprint, get_neck_input_channels

CHANNEL_MULTIPLE = 8


def select_levels(blueprint: Blueprint, levels: Sequence[int]) -> Blueprint:
    """Return `blueprint` with the consecutive `levels`, finest first.

    A finer level has half the width and half the anchor sizes of the next. A dropped coarse level takes its
    backbone stage with it, and pyramid pooling moves to the last remaining stage.
    """
    while len(blueprint.stages) < levels[-1]:
        blueprint = _add_coarser_level(blueprint)
    neck = blueprint.neck
    widths = dict(zip(blueprint.levels, neck.widths, strict=True))
    anchors = dict(zip(blueprint.levels, blueprint.anchors or (), strict=False))
    for level in reversed(range(levels[0], blueprint.levels[0])):
        widths[level] = _round_channels(widths[level + 1] / 2)
        if anchors:
            anchors[level] = _scale_anchors(anchors[level + 1], 0.5)
    stages = blueprint.stages[: levels[-1]]
    pooled_channels = neck.channels[-1] * widths[levels[-1]] // neck.widths[-1]
    neck = replace(
        neck,
        channels=get_neck_input_channels(stages, pooled_channels, len(levels)),
        widths=[widths[level] for level in levels],
        coarsest_level=levels[-1],
    )
    return replace(
        blueprint, stages=stages, neck=neck, anchors=[anchors[level] for level in levels] if anchors else None
    )


def _add_coarser_level(blueprint: Blueprint) -> Blueprint:
    """Repeat the last stage. As in YOLOv8-P6, the former last level narrows to the mean of its neighbours."""
    *_, previous, last = blueprint.stages
    channels = _round_channels((previous.channels + last.channels) / 2)
    narrowed = replace(last, channels=channels, entry_channels=min(last.entry_channels, channels))
    neck = blueprint.neck
    *finer_widths, last_width = neck.widths
    neck = replace(
        neck,
        widths=[*finer_widths, _round_channels((finer_widths[-1] + last_width) / 2), last_width],
        block=neck.p6_block or neck.block,
    )
    anchors = blueprint.anchors and [*blueprint.anchors, _scale_anchors(blueprint.anchors[-1], 2)]
    return replace(blueprint, stages=[*blueprint.stages[:-1], narrowed, last], neck=neck, anchors=anchors)


def _round_channels(channels: float) -> int:
    return max(1, round(channels / CHANNEL_MULTIPLE)) * CHANNEL_MULTIPLE


def _scale_anchors(anchors: Sequence[Sequence[float]], factor: float) -> list[list[float]]:
    return [[side * factor for side in anchor] for anchor in anchors]
