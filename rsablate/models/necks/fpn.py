"""The top-down path alone.

"Feature Pyramid Networks for Object Detection" (Lin et al., 2017).
"""

from dataclasses import replace

from rsablate.models.blueprint import ChannelLayer, NeckPlan
from rsablate.models.necks.pan import PathAggregation


class FPN(PathAggregation):
    """The base model's neck without its bottom-up path: it concatenates, as YOLOv3 does, and does not add."""

    revision = 1

    def __init__(self, plan: NeckPlan, upsampler: ChannelLayer) -> None:
        super().__init__(replace(plan, down=None, joins_reduced=False), upsampler)
