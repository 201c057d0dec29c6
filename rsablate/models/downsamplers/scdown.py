"""SCDown, of "YOLOv10: Real-Time End-to-End Object Detection" (Wang et al., 2024)."""

from torch import nn

from rsablate.models.blocks import Conv


class SCDown(nn.Sequential):
    """A 1×1 convolution changes the channel count, then a depthwise one without activation the size."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(
            Conv(in_channels, out_channels),
            Conv(out_channels, out_channels, 3, 2, activation=nn.Identity, groups=out_channels),
        )
