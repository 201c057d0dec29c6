"""SPPCSPC, the pyramid pooling of YOLOv7.

"YOLOv7: Trainable Bag-of-Freebies Sets New State-of-the-Art for Real-Time Object Detectors"
(Wang et al., 2023).
"""

from functools import partial

from torch import nn

from rsablate.models.blocks import Activation, Conv, CrossStage, PoolPyramid


class SPPCSPC(CrossStage):
    """A CSP block whose main branch has pyramid pooling between convolutions, all at `out_channels`."""

    revision = 1

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        make_conv = partial(Conv, out_channels=out_channels, activation=activation)
        body = [
            make_conv(out_channels, kernel=3),
            make_conv(out_channels),
            PoolPyramid(),
            make_conv(4 * out_channels),
            make_conv(out_channels, kernel=3),
        ]
        super().__init__(in_channels, out_channels, out_channels, body, activation)
