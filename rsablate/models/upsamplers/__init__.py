"""Upsampler options. Each is built as `Class(channels, **keys)` and maps (B, C, H, W) to (B, C, 2H, 2W).

`CSC` keeps the shape: it is built for the key `upsampler.refine`.
"""

from rsablate.models.upsamplers.bilinear import Bilinear
from rsablate.models.upsamplers.carafe import CARAFE
from rsablate.models.upsamplers.csc import CSC
from rsablate.models.upsamplers.dysample import DySample
from rsablate.models.upsamplers.nearest import Nearest
from rsablate.models.upsamplers.subpixel import SubPixel
from rsablate.models.upsamplers.transposed import Transposed

__all__ = ["CARAFE", "CSC", "Bilinear", "DySample", "Nearest", "SubPixel", "Transposed"]
