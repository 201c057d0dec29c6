"""The anchor-based head of YOLOv3 to v7, with YOLOv5's box decoding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rsablate.models.heads.base import (
    Head,
    PredictionType,
    compute_prior_bias,
    flatten_levels,
    make_cell_grid,
)


def make_anchor_grid(
    maps: Sequence[Tensor], strides: Sequence[int], anchors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each prediction's cell (A, 2), stride (A, 1) and anchor (A, 2), in `flatten_levels` order."""
    sizes = torch.cat(
        [anchors[index].repeat(level.shape[2] * level.shape[3], 1) for index, level in enumerate(maps)]
    )
    cells, cell_strides = (
        values[:, None].expand(-1, anchors.shape[1], -1).flatten(0, 1)
        for values in make_cell_grid(maps, strides)
    )
    return cells, cell_strides, sizes


def decode_anchor_boxes(logits: Tensor, cells: Tensor, strides: Tensor, anchors: Tensor) -> Tensor:
    """Return boxes (..., 4), xyxy in input pixels.

    Args:
        logits: (..., 4) logits of the centre's offset and of the size relative to the anchor.
        cells: (..., 2) column and row of each prediction.
        strides: (..., 1) stride of each prediction.
        anchors: (..., 2) anchor width and height in input pixels.
    """
    offsets = logits.float().sigmoid() * 2
    centres = (offsets[..., :2] - 0.5 + cells) * strides
    half_sizes = offsets[..., 2:].square() * anchors / 2
    return torch.cat((centres - half_sizes, centres + half_sizes), -1)


class ImplicitConv(nn.Conv2d):
    """YOLOv7's output layer, scale * conv(x + shift), with both vectors folded into the 1×1 convolution."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1) -> None:
        super().__init__(in_channels, out_channels, kernel_size)
        self.shift = nn.Parameter(torch.randn(in_channels) * 0.02)
        self.scale = nn.Parameter(torch.randn(out_channels) * 0.02 + 1)

    def forward(self, x: Tensor) -> Tensor:
        bias = (self.weight * self.shift[:, None, None]).sum((1, 2, 3)) + self.get_parameter("bias")
        return nn.functional.conv2d(x, self.weight * self.scale[:, None, None, None], bias * self.scale)


class AnchorHead(Head):
    """A 1×1 convolution per level. For each anchor, a map holds x, y, w, h, objectness and class logits."""

    prediction_type = PredictionType.ANCHOR_OFFSETS

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        anchors: Sequence[Sequence[Any]],
        implicit: bool = False,
    ) -> None:
        super().__init__(strides, num_classes)
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32).view(len(strides), -1, 2))
        anchors_per_level = self.anchors.shape[1]
        layer = ImplicitConv if implicit else nn.Conv2d
        self.outputs = self.build_level_modules(
            "output", channels, lambda count, _: layer(count, anchors_per_level * (5 + num_classes), 1)
        )
        for output, stride in zip(self.outputs.values(), strides, strict=True):
            bias = output.get_parameter("bias").detach().view(anchors_per_level, -1)
            bias[:, 4] += compute_prior_bias(8, stride)
            bias[:, 5:] += math.log(0.6 / (num_classes - 0.99))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [output(x) for x, output in zip(features, self.outputs.values(), strict=True)]

    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        outputs = flatten_levels(maps, 5 + self.num_classes).float()
        boxes = decode_anchor_boxes(outputs[..., :4], *make_anchor_grid(maps, self.strides, self.anchors))
        objectness = outputs[..., 4:5].sigmoid()
        # With one class there is no class term in the loss, so the class logit is untrained.
        return boxes, objectness if self.num_classes == 1 else objectness * outputs[..., 5:].sigmoid()

    def get_output_layers(self) -> list[nn.Conv2d]:
        return [layer for layer in self.outputs.values() if isinstance(layer, nn.Conv2d)]
