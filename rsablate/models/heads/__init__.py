"""Detection heads: from neck features to logits, and from logits to boxes and scores."""

from rsablate.models.heads.anchor_based import AnchorHead, ImplicitConv, decode_anchor_boxes, make_anchor_grid
from rsablate.models.heads.anchor_free import (
    BINS,
    AnchorFreeHead,
    DepthwiseHead,
    DistanceHead,
    decode_bin_boxes,
    decode_distance_boxes,
)
from rsablate.models.heads.base import Head, PredictionType, flatten_levels, get_level_key, make_cell_grid
from rsablate.models.heads.dual import DualHead
from rsablate.models.heads.dyhead import DynamicHead
from rsablate.models.heads.seam import SEAMHead
from rsablate.models.heads.shared_conv import SharedConvHead

__all__ = [
    "BINS",
    "AnchorFreeHead",
    "AnchorHead",
    "DepthwiseHead",
    "DistanceHead",
    "DualHead",
    "DynamicHead",
    "Head",
    "ImplicitConv",
    "PredictionType",
    "SEAMHead",
    "SharedConvHead",
    "decode_anchor_boxes",
    "decode_bin_boxes",
    "decode_distance_boxes",
    "flatten_levels",
    "get_level_key",
    "make_anchor_grid",
    "make_cell_grid",
]
