"""Typed views of a head's raw maps, which the criteria and the assigners read.

Shapes: B images, A predictions per image and C classes. A prediction's index is image index * A + its index
in the image, which is ordered by level, row, column and anchor.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from rsablate.losses.assigners.matching import get_level_grids, split_rows
from rsablate.losses.geometry import EPS
from rsablate.models.heads import (
    BINS,
    PredictionType,
    decode_anchor_boxes,
    decode_bin_boxes,
    decode_distance_boxes,
    flatten_levels,
    make_anchor_grid,
    make_cell_grid,
)


class Predictions(ABC):
    """The predictions of one branch of a head for one batch.

    Attributes:
        grids: The grid of each level, finest first.
        batch_size: B.
        count: A.
        per_cell_count: The number of predictions in each cell.
        cells: (A, 2) column and row of each prediction's cell.
        strides: (A, 1) stride of each prediction in input pixels.
        anchors: (levels, `per_cell_count`, 2) widths and heights in input pixels; None without anchors.
    """

    cells: Tensor
    strides: Tensor
    anchors: Tensor | None = None

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int], channel_count: int) -> None:
        self.grids = get_level_grids(maps, strides)
        self.outputs = flatten_levels(maps, channel_count)
        self.batch_size, self.count = self.outputs.shape[:2]
        self.per_cell_count = maps[0].shape[1] // channel_count

    @property
    @abstractmethod
    def boxes(self) -> Tensor:
        """(B, A, 4) float32 xyxy boxes in input pixels, without gradient."""

    @property
    @abstractmethod
    def score_logits(self) -> Tensor:
        """(B, A, C) float32 logits of the scores that the head reports, without gradient."""

    def compute_score_weights(self, ignored_mask: Tensor, index: Tensor, positive: Tensor) -> Tensor | None:
        """Return (B, A) weights: 0 for a negative whose cell overlaps an ignored region, else 1.

        Args:
            ignored_mask: See `Targets`. If it is empty, the result is None.
            index: (N,) prediction indices.
            positive: (N,) bool, whether the prediction at `index` is a positive.
        """
        if not ignored_mask.numel():
            return None
        mask = ignored_mask[:, None].float()
        levels = [F.adaptive_max_pool2d(mask, (grid.height, grid.width)).flatten(1) for grid in self.grids]
        weights = (1 - torch.cat(levels, 1))[..., None].repeat(1, 1, self.per_cell_count).flatten()
        return weights.scatter_reduce_(0, index, positive.float(), "amax").view(self.batch_size, self.count)


class AnchorFreePredictions(Predictions):
    """One prediction per cell: the distances from its centre to a box's sides, and class logits.

    Attributes:
        box_outputs: (B, A, 4 * BINS) bin logits, or (B, A, 4) distances in cells.
        class_logits: (B, A, C) float32.
        decode: Maps box outputs, cells and strides to xyxy boxes in input pixels.
    """

    def __init__(
        self, maps: Sequence[Tensor], strides: Sequence[int], class_count: int, type_: PredictionType
    ) -> None:
        has_bins = type_ == PredictionType.DISTANCE_BINS
        channel_counts = [4 * BINS if has_bins else 4, class_count]
        super().__init__(maps, strides, sum(channel_counts))
        self.decode = decode_bin_boxes if has_bins else decode_distance_boxes
        self.box_outputs, class_logits = self.outputs.split(channel_counts, -1)
        self.class_logits = class_logits.float()
        self.cells, self.strides = make_cell_grid(maps, strides)

    @cached_property
    def boxes(self) -> Tensor:
        outputs = self.box_outputs.detach()
        chunks = split_rows(outputs, outputs[0].numel())
        return torch.cat([self.decode(outputs[chunk], self.cells, self.strides) for chunk in chunks])

    @property
    def score_logits(self) -> Tensor:
        return self.class_logits.detach()


class AnchorPredictions(Predictions):
    """One prediction per cell and anchor: box offsets, an objectness logit and class logits.

    Attributes:
        anchor_sizes: (A, 2) width and height of each prediction's anchor in input pixels.
    """

    anchors: Tensor

    def __init__(
        self, maps: Sequence[Tensor], strides: Sequence[int], class_count: int, anchors: Tensor
    ) -> None:
        super().__init__(maps, strides, 5 + class_count)
        self.anchors = anchors
        self._priors = torch.cat(make_anchor_grid(maps, strides, anchors), 1)
        self.cells, self.strides, self.anchor_sizes = self._priors.split([2, 1, 2], 1)

    @cached_property
    def boxes(self) -> Tensor:
        logits = self.outputs.detach()[..., :4]
        return decode_anchor_boxes(logits, self.cells, self.strides, self.anchor_sizes)

    @cached_property
    def score_logits(self) -> Tensor:
        logits = self.outputs.detach()[..., 4:].float()
        if logits.shape[2] == 2:  # with one class, the score is the objectness
            return logits[..., :1]
        return (logits[..., :1].sigmoid() * logits[..., 1:].sigmoid()).logit(EPS)

    def decode_selected(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes (N, 4) and objectness and class logits (N, 1 + C) at `index`, with gradient."""
        logits = self.outputs.flatten(0, 1).index_select(0, index).float()
        cells, strides, anchors = self._priors.index_select(0, index % self.count).split([2, 1, 2], 1)
        return decode_anchor_boxes(logits[:, :4], cells, strides, anchors), logits[:, 4:]
