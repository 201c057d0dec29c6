"""Layers and blocks that backbones, necks and heads share, and the options of `block` and `stem`."""

from rsablate.models.blocks.aggregation import (
    C2,
    C3,
    ELAN,
    Bottleneck,
    C2f,
    C3k2,
    CrossStage,
    ELANBlock,
    RepNCSPELAN,
    build_bottleneck,
    build_narrow_bottleneck,
    make_c3k,
)
from rsablate.models.blocks.channels import make_channel_mlp, shuffle_channels, shuffle_pixels
from rsablate.models.blocks.conv import Activation, Conv, RepConv, leaky_relu, make_strided_conv
from rsablate.models.blocks.focus import Focus, stack_pixel_phases
from rsablate.models.blocks.gsconv import GSConv, VoVGSCSP
from rsablate.models.blocks.pooling import SPPF, PoolPyramid

__all__ = [
    "C2",
    "C3",
    "ELAN",
    "SPPF",
    "Activation",
    "Bottleneck",
    "C2f",
    "C3k2",
    "Conv",
    "CrossStage",
    "ELANBlock",
    "Focus",
    "GSConv",
    "PoolPyramid",
    "RepConv",
    "RepNCSPELAN",
    "VoVGSCSP",
    "build_bottleneck",
    "build_narrow_bottleneck",
    "leaky_relu",
    "make_c3k",
    "make_channel_mlp",
    "make_strided_conv",
    "shuffle_channels",
    "shuffle_pixels",
    "stack_pixel_phases",
]
