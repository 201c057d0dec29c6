""" "RFAConv: Innovating Spatial Attention and Standard Convolutional Operation" (Zhang et al., 2023)."""

from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Activation, Conv

TAP_COUNT = 9


class ReceptiveFieldConv(nn.Module):
    """Compute 9 features from each channel's 3×3 window, weight them by a softmax, and project them.

    The authors arrange each 9 features as a 3×3 tile and convolve at stride 3, which is the same operation.
    """

    revision = 1

    def __init__(
        self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU, stride: int = 2
    ) -> None:
        super().__init__()
        self.stride, expanded = stride, TAP_COUNT * in_channels
        self.logits = nn.Conv2d(in_channels, expanded, 1, groups=in_channels, bias=False)
        self.features = Conv(in_channels, expanded, 3, stride, groups=in_channels, activation=nn.Identity)
        self.projection = Conv(expanded, out_channels, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.logits(F.avg_pool2d(x, 3, self.stride, 1)).movedim(1, 3)
        weights = logits.unflatten(3, (-1, TAP_COUNT)).softmax(4).flatten(3).movedim(3, 1)
        return self.projection(self.features(x).relu() * weights.to(logits.dtype))
