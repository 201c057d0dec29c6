"""Backbones: from (B, 3, H, W) images to feature maps keyed by level."""

from rsablate.models.backbones.staged import Backbone
from rsablate.models.backbones.timm_backbone import TimmBackbone

__all__ = ["Backbone", "TimmBackbone"]
