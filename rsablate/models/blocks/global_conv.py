"""A convolution unit on globally pooled channels."""

from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks.conv import Conv


class GlobalConv(Conv):
    """A 1×1 `Conv` of the channel means: (B, in_channels, H, W) to (B, out_channels, 1, 1).

    A training batch of one image has no batch statistics, so it is normalised by the running ones.
    """

    def forward(self, x: Tensor) -> Tensor:
        means, norm = x.mean((2, 3), keepdim=True), self.norm
        if self.training and len(x) == 1 and isinstance(norm, nn.BatchNorm2d):
            parameters = norm.running_mean, norm.running_var, norm.weight, norm.bias
            return self.activation(F.batch_norm(self.conv(means), *parameters, eps=norm.eps))
        return super().forward(means)
