"""Criteria, box losses, class losses and assigners.

A built-in option's `_target_` is `rsablate.losses.<ClassName>`, whichever file defines it. The `revision` of
an option or criterion is raised only when its numerics change; `tests/losses/test_golden.py` checks that.
"""

from rsablate.losses.assigners.atss import ATSSAssigner
from rsablate.losses.assigners.matching import Matches, Targets
from rsablate.losses.assigners.ratio import RatioAssigner
from rsablate.losses.assigners.simota import SimOTAAssigner
from rsablate.losses.assigners.task_aligned import TaskAlignedAssigner
from rsablate.losses.box_losses import (
    CIoULoss,
    DIoULoss,
    EIoULoss,
    GIoULoss,
    IoULoss,
    MPDIoULoss,
    NWDLoss,
    PIoULoss,
    ShapeIoULoss,
    SIoULoss,
)
from rsablate.losses.class_losses import BCELoss, FocalLoss, QualityFocalLoss, SlideLoss, VarifocalLoss
from rsablate.losses.criterion import AnchorCriterion, AnchorFreeCriterion, Criterion, DualCriterion
from rsablate.losses.factory import build_criterion
from rsablate.losses.predictions import Predictions
from rsablate.losses.wiou import WIoULoss

__all__ = [
    "ATSSAssigner",
    "AnchorCriterion",
    "AnchorFreeCriterion",
    "BCELoss",
    "CIoULoss",
    "Criterion",
    "DIoULoss",
    "DualCriterion",
    "EIoULoss",
    "FocalLoss",
    "GIoULoss",
    "IoULoss",
    "MPDIoULoss",
    "Matches",
    "NWDLoss",
    "PIoULoss",
    "Predictions",
    "QualityFocalLoss",
    "RatioAssigner",
    "SIoULoss",
    "ShapeIoULoss",
    "SimOTAAssigner",
    "SlideLoss",
    "Targets",
    "TaskAlignedAssigner",
    "VarifocalLoss",
    "WIoULoss",
    "build_criterion",
]
