"""A head whose convolutions are shared by all levels (LSCD).

It follows "FCOS: Fully Convolutional One-Stage Object Detection" (Tian et al., 2019).
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsablate.models.blocks import Activation
from rsablate.models.heads.anchor_free import DistanceHead, make_output_layer
from rsablate.models.heads.base import compute_prior_bias, make_group_norm

PRIOR_STRIDE = 16


class SharedConvHead(DistanceHead):
    """Project each level to the finest level's channel count, then apply the same layers to every level.

    Group normalisation replaces batch normalisation, which would mix the statistics of the levels.
    The arguments are those of `AnchorFreeHead`.
    """

    revision = 1

    def __init__(
        self,
        channels: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        activation: Activation = nn.SiLU,
    ) -> None:
        super().__init__(strides, num_classes)
        width = channels[0]

        def make_layer(in_channels: int, kernel: int) -> nn.Sequential:
            conv = nn.Conv2d(in_channels, width, kernel, padding=kernel // 2, bias=False)
            return nn.Sequential(OrderedDict(conv=conv, norm=make_group_norm(width), activation=activation()))

        self.projections = self.build_level_modules(
            "projection", channels, lambda count, _: make_layer(count, 1)
        )
        self.shared = nn.Sequential(make_layer(width, 3), make_layer(width, 3))
        self.box_output = make_output_layer(width, self.box_channels, 1.0)
        class_bias = compute_prior_bias(5 / num_classes, PRIOR_STRIDE)
        self.class_output = make_output_layer(width, num_classes, class_bias)
        self.box_scales = nn.Parameter(torch.ones(len(channels)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        maps = [
            self.shared(project(x)) for project, x in zip(self.projections.values(), features, strict=True)
        ]
        return [
            torch.cat((self.box_output(x) * scale, self.class_output(x)), 1)
            for x, scale in zip(maps, self.box_scales.unbind(), strict=True)
        ]

    def get_box_layers(self) -> list[nn.Conv2d]:
        return [self.box_output]

    def get_output_layers(self) -> list[nn.Conv2d]:
        return [self.class_output]
