"""Downsampler options. Each is built as `Class(in_channels, out_channels, **keys)` and halves H and W."""

from rsablate.models.downsamplers.adown import AConv, ADown
from rsablate.models.downsamplers.ghost import StridedGhostConv
from rsablate.models.downsamplers.gsconv import StridedGSConv
from rsablate.models.downsamplers.haar import HaarDownsampler
from rsablate.models.downsamplers.repvgg import StridedRepConv
from rsablate.models.downsamplers.rfa import ReceptiveFieldConv
from rsablate.models.downsamplers.scdown import SCDown
from rsablate.models.downsamplers.spd import SpaceToDepthConv

__all__ = [
    "AConv",
    "ADown",
    "HaarDownsampler",
    "ReceptiveFieldConv",
    "SCDown",
    "SpaceToDepthConv",
    "StridedGSConv",
    "StridedGhostConv",
    "StridedRepConv",
]
