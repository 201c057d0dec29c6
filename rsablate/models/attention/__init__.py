"""Attention options. Each is built as `Class(channels, **keys)` and keeps the shape (B, channels, H, W)."""

from rsablate.models.attention.biformer import BiLevelRoutingAttention
from rsablate.models.attention.ca import CoordinateAttention
from rsablate.models.attention.caa import ContextAnchorAttention
from rsablate.models.attention.cbam import CBAM
from rsablate.models.attention.eca import EfficientChannelAttention
from rsablate.models.attention.ela import EfficientLocalAttention
from rsablate.models.attention.ema import EfficientMultiScaleAttention
from rsablate.models.attention.gam import GlobalAttention
from rsablate.models.attention.lsk import LargeSelectiveKernel
from rsablate.models.attention.lska import LargeSeparableKernelAttention
from rsablate.models.attention.mlca import MixedLocalChannelAttention
from rsablate.models.attention.none import NoAttention
from rsablate.models.attention.psa import PartialSelfAttention
from rsablate.models.attention.scsa import SCSA
from rsablate.models.attention.se import SqueezeExcite
from rsablate.models.attention.seam import SEAM
from rsablate.models.attention.shuffle import ShuffleAttention
from rsablate.models.attention.simam import SimAM
from rsablate.models.attention.smca import SMCA
from rsablate.models.attention.triplet import TripletAttention

__all__ = [
    "CBAM",
    "SCSA",
    "SEAM",
    "SMCA",
    "BiLevelRoutingAttention",
    "ContextAnchorAttention",
    "CoordinateAttention",
    "EfficientChannelAttention",
    "EfficientLocalAttention",
    "EfficientMultiScaleAttention",
    "GlobalAttention",
    "LargeSelectiveKernel",
    "LargeSeparableKernelAttention",
    "MixedLocalChannelAttention",
    "NoAttention",
    "PartialSelfAttention",
    "ShuffleAttention",
    "SimAM",
    "SqueezeExcite",
    "TripletAttention",
]
