"""The anchor-free heads of YOLOv8 and YOLO11.

Box distributions: "Generalized Focal Loss" (Li et al., 2020).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation, Conv
from rsablate.models.heads.base import (
    Head,
    PredictionType,
    compute_prior_bias,
    flatten_levels,
    make_cell_grid,
)

# Each side of a box is a distribution over distances of 0 to 15 cells.
BINS = 16


def decode_distance_boxes(distances: Tensor, cells: Tensor, strides: Tensor) -> Tensor:
    """Return float32 boxes (..., 4), xyxy in input pixels.

    Args:
        distances: (..., 4) left, top, right and bottom distances from the cell's centre, in cells.
        cells: (..., 2) column and row of each prediction.
        strides: (..., 1) stride of each prediction.
    """
    distances, centres = distances.float(), cells + 0.5
    return torch.cat((centres - distances[..., :2], centres + distances[..., 2:]), -1) * strides


def decode_bin_boxes(logits: Tensor, cells: Tensor, strides: Tensor) -> Tensor:
    """Like `decode_distance_boxes`, for the (..., 4 * BINS) `logits` of the four distances."""
    bins = torch.arange(BINS, device=logits.device, dtype=torch.float32)
    distances = (logits.float().unflatten(-1, (4, BINS)).softmax(-1) * bins).sum(-1)
    return decode_distance_boxes(distances, cells, strides)


def make_output_layer(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    """Return a 1×1 convolution whose biases all equal `bias`."""
    layer = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.constant_(layer.get_parameter("bias"), bias)
    return layer


class DistanceHead(Head):
    """Base class of the heads whose maps hold the distances from a cell to a box's sides, then the classes.

    With `bins`, a distance is BINS logits; without, it is one value.
    """

    def __init__(self, strides: Sequence[int], num_classes: int, bins: bool = True) -> None:
        super().__init__(strides, num_classes)
        self.bins = bins
        self.prediction_type = PredictionType.DISTANCE_BINS if bins else PredictionType.DISTANCES
        self.box_channels = 4 * BINS if bins else 4

    def get_box_layers(self) -> list[nn.Conv2d]:
        """Return the layers that output the distances."""
        return []

    @torch.no_grad()
    def initialize_box_bias(self, cells: float) -> None:
        """Bias each box side towards a distance of about `cells`. Uniform bins give 7.5 cells."""
        geometric = -math.log1p(1 / cells) * torch.arange(BINS)
        side_bias = geometric - geometric.mean() if self.bins else torch.tensor([cells])
        for layer in self.get_box_layers():
            layer.get_parameter("bias").copy_(side_bias.repeat(4))

    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        outputs = flatten_levels(maps, self.box_channels + self.num_classes)
        decode_boxes = decode_bin_boxes if self.bins else decode_distance_boxes
        boxes = decode_boxes(outputs[..., : self.box_channels], *make_cell_grid(maps, self.strides))
        return boxes, outputs[..., self.box_channels :].float().sigmoid()


class AnchorFreeHead(DistanceHead):
    """YOLOv8's decoupled head: a box branch and a class branch per level.

    A subclass overrides the `make_*` methods.

    Args:
        channels: the channel count of each level, finest first.
        strides: the stride of each level.
        num_classes: the number of object classes.
        activation: builds the activation of the hidden layers.
        bins: see `DistanceHead`.
    """

    revision = 1

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        activation: Activation = nn.SiLU,
        bins: bool = True,
    ) -> None:
        super().__init__(strides, num_classes, bins)
        self.activation = activation
        box_width = max(16, self.box_channels, channels[0] // 4)
        class_width = max(channels[0], min(num_classes, 100))

        def make_box_branch(in_channels: int, stride: int) -> nn.Sequential:
            layers = self.make_box_layers(in_channels, box_width)
            return nn.Sequential(*layers, make_output_layer(box_width, self.box_channels, 1 if bins else 2))

        def make_class_branch(in_channels: int, stride: int) -> nn.Sequential:
            layers = self.make_class_layers(in_channels, class_width)
            bias = compute_prior_bias(5 / num_classes, stride)
            return nn.Sequential(*layers, make_output_layer(class_width, num_classes, bias))

        self.box_branches = self.build_level_modules("box_branch", channels, make_box_branch)
        self.class_branches = self.build_level_modules("class_branch", channels, make_class_branch)

    def make_box_layers(self, in_channels: int, width: int) -> list[nn.Module]:
        """Return the hidden layers of a box branch, which output `width` channels."""
        return [Conv(count, width, 3, activation=self.activation) for count in (in_channels, width)]

    def make_class_layers(self, in_channels: int, width: int) -> list[nn.Module]:
        """Return the hidden layers of a class branch. By default they are built like a box branch's."""
        return self.make_box_layers(in_channels, width)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels = zip(features, self.box_branches.values(), self.class_branches.values(), strict=True)
        return [torch.cat((box(x), classes(x)), 1) for x, box, classes in levels]

    def get_box_layers(self) -> list[nn.Conv2d]:
        return _get_last_layers(self.box_branches)

    def get_output_layers(self) -> list[nn.Conv2d]:
        return _get_last_layers(self.class_branches)


class DepthwiseHead(AnchorFreeHead):
    """YOLO11's head: the convolutions of the class branches are depthwise separable."""

    revision = 1

    def make_class_layers(self, in_channels: int, width: int) -> list[nn.Module]:
        return [
            nn.Sequential(
                Conv(count, count, 3, activation=self.activation, groups=count),
                Conv(count, width, activation=self.activation),
            )
            for count in (in_channels, width)
        ]


def _get_last_layers(branches: nn.ModuleDict) -> list[nn.Conv2d]:
    layers = (layer for branch in branches.values() for layer in branch.children())
    return [layer for layer in layers if isinstance(layer, nn.Conv2d)]
