"""Pyramid pooling options. Each is built as `Class(in_channels, out_channels, **keys)` and keeps H and W."""

from rsablate.models.pooling.aifi import AIFI
from rsablate.models.pooling.aspp import ASPP
from rsablate.models.pooling.spp import SPP
from rsablate.models.pooling.sppcspc import SPPCSPC
from rsablate.models.pooling.sppf import SPPF, LargeKernelSPPF

__all__ = ["AIFI", "ASPP", "SPP", "SPPCSPC", "SPPF", "LargeKernelSPPF"]
