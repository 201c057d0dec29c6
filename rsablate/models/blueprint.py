"""The blueprint of a base model: the factories and channel counts of its parts, before any is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from rsablate.models.blocks import Activation, make_strided_conv
from rsablate.models.heads import Head

Layer = Callable[[int, int], nn.Module]  # (in_channels, out_channels)
ChannelLayer = Callable[[int], nn.Module]  # (channels), the same for input and output
Anchors = Sequence[Sequence[Sequence[float]]]  # for each level, (width, height) pairs in pixels


@dataclass(frozen=True)
class StagePlan:
    """Backbone stage n: `down` outputs `entry_channels` at stride 2**n, and `block` outputs `channels`."""

    down: Layer
    entry_channels: int
    block: Layer
    channels: int
    depth: int = 1  # the bottleneck count of a `block` option
    activation: Activation | None = None  # of this stage's options; None for that of the neck
    keeps_input_channels: bool = False  # `down` cannot change the channel count, as with max pooling


@dataclass(frozen=True)
class NeckPlan:
    """A base model's default neck. Sequences run from the finest level to the coarsest."""

    channels: Sequence[int]  # of the input maps; the last comes from pyramid pooling
    widths: Sequence[int]  # output channels of the fusion blocks
    activation: Activation
    block: Layer  # fuses two concatenated maps
    down: Layer | None  # the downsampler of the bottom-up path; None if there is no such path
    depth: int = 1  # bottlenecks per fusion block
    reduce: Layer | None = None  # reduces a map's channels before upsampling
    lateral: Layer | None = None  # reduces a backbone map's channels before concatenation
    widen: Layer | None = None  # doubles each output's channels for the head
    down_widens: bool = False  # `down` outputs the coarser level's width instead of its input's
    joins_reduced: bool = False  # the bottom-up path takes top-down maps after `reduce` instead of before
    coarsest_level: int = 5  # determines the neck's stage names, weight keys and random streams
    residual: bool = False  # whether the bottlenecks of a `block` option add their input
    # Replace `block` and `down` at single stages, such as "bottom_up.p5".
    stage_blocks: Mapping[str, Layer] = field(default_factory=dict)
    stage_downs: Mapping[str, Layer] = field(default_factory=dict)
    # (finer width, coarser width) -> the output channels of `down`; overrides `down_widens`
    down_width: Callable[[int, int], int] | None = None
    p6_block: Layer | None = None  # replaces `block` when `levels` adds P6
    # The channels of each backbone stage's output by level, before pyramid pooling. The detector sets them.
    stage_channels: Mapping[int, int] = field(default_factory=dict)

    @property
    def levels(self) -> list[int]:
        return list(range(self.coarsest_level + 1 - len(self.widths), self.coarsest_level + 1))

    @property
    def block_hints(self) -> dict[str, Any]:
        """What a `block` option receives besides the channel counts."""
        return {"depth": self.depth, "residual": self.residual}

    def get_block(self, stage: str) -> Layer:
        """Return the base model's fusion block at `stage`, such as "top_down.p3"."""
        return self.stage_blocks.get(stage, self.block)

    def get_down(self, stage: str) -> Layer:
        """Return the base model's downsampler at `stage`; a strided convolution if it has none."""
        return self.stage_downs.get(
            stage, self.down or partial(make_strided_conv, activation=self.activation)
        )


@dataclass(frozen=True)
class Blueprint:
    """A base model. The neck reads one of the last stages for each of its widths."""

    stages: Sequence[StagePlan]
    pool: Layer | None  # None if the model has no pyramid pooling
    neck: NeckPlan
    head: Callable[[Sequence[int], Sequence[int], int], Head]  # (channels, strides, num_classes)
    anchors: Anchors | None = None  # passed to `head` as the keyword `anchors`, with one row per level
    after_pool: Layer | None = None  # follows the pyramid pooling at equal channels, as YOLO11's PSA does
    upsampler: ChannelLayer | None = None  # at the stages that `upsampler_stages` omits; None for nearest

    @property
    def levels(self) -> list[int]:
        """The levels that the neck and the head read. Level n has stride 2**n."""
        return list(range(1, len(self.stages) + 1))[-len(self.neck.widths) :]

    @property
    def strides(self) -> list[int]:
        return [2**level for level in self.levels]


def get_neck_input_channels(stages: Sequence[StagePlan], pooled_channels: int, level_count: int) -> list[int]:
    """Return the channel counts of the last `level_count` stages, with `pooled_channels` for the last."""
    if not 2 <= level_count <= len(stages):
        raise ValueError(f"neck_widths needs 2 to {len(stages)} entries, one per level, not {level_count}")
    return [*(stage.channels for stage in stages[-level_count:-1]), pooled_channels]


def set_revision[F: Callable[..., Blueprint]](revision: int) -> Callable[[F], F]:
    """Return a decorator that sets a base model's `revision`. Raise it whenever the numerics change."""

    def decorate_function(function: F) -> F:
        vars(function)["revision"] = revision
        return function

    return decorate_function
