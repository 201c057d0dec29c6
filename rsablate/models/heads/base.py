"""The interface of a detection head, and the order of its predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import StrEnum

import torch
from torch import Tensor, nn

from rsablate.models.builder import get_current_builder

# The published score priors count cells at this image size, regardless of the actual one.
PRIOR_IMAGE_SIZE = 640
DEFAULT_LEVELS = range(3, 6)


class PredictionType(StrEnum):
    """The channel layout of a head's output maps, which selects the criterion."""

    ANCHOR_OFFSETS = "anchor offsets"  # per anchor: x, y, w, h, objectness, then the classes
    DISTANCE_BINS = "distance bins"  # per cell: 4 * BINS box logits, then the classes
    DISTANCES = "distances"  # per cell: the left, top, right and bottom distances in cells, then the classes


class Head(nn.Module, ABC):
    """`forward` maps one feature map per level, finest first, to one (B, C, H, W) map of logits each.

    Attributes:
        prediction_type: the layout of the maps.
        needs_nms: False if the head is trained to predict each object once.
        has_one_to_one_branch: in training mode, `forward` returns the one-to-many maps of all levels, then
            the one-to-one maps.
        anchors: for ANCHOR_OFFSETS only, the buffer (levels, anchors per level, 2) of sizes in pixels.
    """

    prediction_type: PredictionType
    needs_nms: bool = True
    has_one_to_one_branch: bool = False
    anchors: Tensor

    def __init__(self, strides: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.num_classes = num_classes

    @abstractmethod
    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return float32 boxes (B, A, 4), xyxy in input pixels, and scores (B, A, num_classes)."""

    @abstractmethod
    def get_output_layers(self) -> list[nn.Conv2d]:
        """Return the layers that output class or objectness logits."""

    def initialize_box_bias(self, cells: float) -> None:
        """Bias each box side towards a distance of about `cells`. No effect unless the head overrides it."""

    def build_level_modules(
        self, name: str, channels: Sequence[int], make_module: Callable[[int, int], nn.Module]
    ) -> nn.ModuleDict:
        """Return `make_module(channel count, stride)` for each level, finest first, by `get_level_key`.

        An added level draws from a random stream of its own, which is derived from `name`.
        """
        modules, builder = nn.ModuleDict(), get_current_builder()
        for count, stride in zip(channels, self.strides, strict=True):
            level = stride.bit_length() - 1
            with nullcontext() if level in DEFAULT_LEVELS else builder.enter_stage(f"head.p{level}", name):
                modules[get_level_key(level)] = make_module(count, stride)
        return modules


def get_level_key(level: int) -> str:
    """Return the weight key of a level in a head: "0" to "2" for P3 to P5, else such as "p2"."""
    return str(DEFAULT_LEVELS.index(level)) if level in DEFAULT_LEVELS else f"p{level}"


def flatten_levels(maps: Sequence[Tensor], width: int) -> Tensor:
    """Return the predictions of `maps` as (B, A, width), ordered by level, row, column and anchor."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in maps], 1)


def make_cell_grid(maps: Sequence[Tensor], strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each cell's column and row (N, 2) and stride (N, 1), in `flatten_levels` order."""
    levels = []
    for level, stride in zip(maps, strides, strict=True):
        rows, columns = (torch.arange(n, device=level.device, dtype=torch.float32) for n in level.shape[2:])
        x, y = torch.meshgrid(columns, rows, indexing="xy")
        levels.append(torch.stack((x, y, torch.full_like(x, stride)), -1).flatten(0, 1))
    grid = torch.cat(levels)
    return grid[:, :2], grid[:, 2:]


def compute_prior_bias(object_count: float, stride: int) -> float:
    """Return the log probability that a cell at `stride` contains one of `object_count` objects."""
    return math.log(object_count / (PRIOR_IMAGE_SIZE / stride) ** 2)


def make_group_norm(channels: int) -> nn.GroupNorm:
    """Return a normalisation of 16 groups, or of fewer if 16 does not divide `channels`."""
    return nn.GroupNorm(math.gcd(16, channels), channels)
