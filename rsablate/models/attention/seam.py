"""SEAM, of "YOLO-FaceV2: A Scale and Occlusion Aware Face Detector" (Yu et al., 2022)."""

from torch import Tensor, nn

from rsablate.models.blocks import make_channel_mlp


class SEAM(nn.Module):
    """Scale each channel by a gain between 1 and e, computed from depthwise separable convolutions.

    Args:
        reduction: ratio of `channels` to the hidden channel count.
        depth: the number of separable convolutions.
    """

    revision = 1

    def __init__(self, channels: int, reduction: int = 16, depth: int = 1) -> None:
        super().__init__()
        self.depthwise = nn.ModuleList(_make_layer(channels, 3, groups=channels) for _ in range(depth))
        self.pointwise = nn.ModuleList(_make_layer(channels, 1, groups=1) for _ in range(depth))
        self.excite = make_channel_mlp(channels, reduction, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            y = pointwise(y + depthwise(y))
        # Autocast computes `exp` in float32, which would promote the output.
        return x * self.excite(y.mean((2, 3))).sigmoid().exp().to(x.dtype)[..., None, None]


def _make_layer(channels: int, kernel: int, groups: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=groups),
        nn.GELU(),
        nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03),
    )
