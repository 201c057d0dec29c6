"""Neck options. Each is built as `Class(plan, upsampler, **keys)` and sets `out_channels`.

A neck maps a list with one (B, C, H, W) map per level, finest first, to a list of the same spatial sizes.
One that sets `reads_stage_maps` also receives every backbone stage's output by level, before pyramid pooling.
"""

from rsablate.models.necks.afpn import AFPN
from rsablate.models.necks.asf import ASF
from rsablate.models.necks.bifpn import BiFPN, ConcatBiFPN
from rsablate.models.necks.fpn import FPN
from rsablate.models.necks.pan import PathAggregation
from rsablate.models.necks.slim_pan import SlimPAN
from rsablate.models.necks.weighted_pan import WeightedPAN

__all__ = ["AFPN", "ASF", "FPN", "BiFPN", "ConcatBiFPN", "PathAggregation", "SlimPAN", "WeightedPAN"]
