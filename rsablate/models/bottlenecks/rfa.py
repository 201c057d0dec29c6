"""RFAConv in a bottleneck.

"RFAConv: Innovating Spatial Attention and Standard Convolutional Operation" (Zhang et al., 2023).
"""

from functools import partial

from rsablate.models.bottlenecks.second_conv import SecondConvBottleneck
from rsablate.models.downsamplers import ReceptiveFieldConv


class ReceptiveFieldBottleneck(SecondConvBottleneck):
    """The host's bottleneck with a `ReceptiveFieldConv` as its second convolution."""

    revision = 1
    second_conv = staticmethod(partial(ReceptiveFieldConv, stride=1))
