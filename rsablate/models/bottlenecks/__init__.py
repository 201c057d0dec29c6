"""Bottleneck options. Each is built as `Class(channels, **keys)` and keeps the shape (B, channels, H, W).

A constructor that names `hidden`, `kernel`, `residual` or `activation` receives the host block's value.
"""

from rsablate.models.bottlenecks.deformable import DeformableBottleneck
from rsablate.models.bottlenecks.dynamic import DynamicBottleneck
from rsablate.models.bottlenecks.faster import FasterBottleneck
from rsablate.models.bottlenecks.ghost import GhostBottleneck
from rsablate.models.bottlenecks.repvit import RepViTBottleneck
from rsablate.models.bottlenecks.res2 import Res2Bottleneck
from rsablate.models.bottlenecks.rfa import ReceptiveFieldBottleneck
from rsablate.models.bottlenecks.star import StarBottleneck

__all__ = [
    "DeformableBottleneck",
    "DynamicBottleneck",
    "FasterBottleneck",
    "GhostBottleneck",
    "ReceptiveFieldBottleneck",
    "RepViTBottleneck",
    "Res2Bottleneck",
    "StarBottleneck",
]
