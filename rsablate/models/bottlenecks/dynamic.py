"""ODConv, of "Omni-Dimensional Dynamic Convolution" (Li et al., 2022), at temperature 1."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rsablate.models.blocks import Activation
from rsablate.models.blocks.global_conv import GlobalConv
from rsablate.models.bottlenecks.second_conv import SecondConvBottleneck

KERNEL_COUNT = 4


class DynamicConv(nn.Module):
    """A 3×3 `Conv` whose kernel, for each image, is a mixture of four, gated along each of its axes."""

    def __init__(self, in_channels: int, out_channels: int, activation: Activation = nn.SiLU) -> None:
        super().__init__()
        hidden = max(16, in_channels // 16)
        self.kernels = nn.ParameterList(
            torch.empty(out_channels, in_channels, 3, 3) for _ in range(KERNEL_COUNT)
        )
        self.squeeze = GlobalConv(in_channels, hidden, activation=nn.Identity)
        self.gates = nn.ModuleList(
            nn.Linear(hidden, count) for count in (KERNEL_COUNT, out_channels, 9, in_channels)
        )
        self.norm = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.activation = activation()
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, mode="fan_out")
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def get_weight_names(self) -> list[str]:
        """Return the bare parameters that are optimised as convolution weights."""
        return ["kernels"]

    def compute_kernels(self, x: Tensor) -> Tensor:
        """Return the kernel of each image of `x`, as (B, out_channels, 9 taps, in_channels)."""
        context = self.squeeze(x).flatten(1).relu()
        mixture, outputs, taps, inputs = (gate(context) for gate in self.gates)
        bank = torch.stack([kernel.movedim(1, 3).flatten() for kernel in self.kernels])
        kernels = (mixture.softmax(1) @ bank).unflatten(1, (-1, 9, x.shape[1]))
        window_gate = taps.sigmoid()[:, None, :, None] * inputs.sigmoid()[:, None, None]
        return kernels * window_gate * outputs.sigmoid()[..., None, None]

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        # A matrix product of the windows, because one convolution group per image would fix the batch size.
        pixels = F.pad(x.movedim(1, 3), (0, 0, 1, 1, 1, 1))
        rows = torch.cat([pixels[:, :, start : start + width] for start in range(3)], 3)
        windows = torch.cat([rows[:, start : start + height] for start in range(3)], 3)
        output = windows.flatten(1, 2) @ self.compute_kernels(x).flatten(2).mT
        return self.activation(self.norm(output.unflatten(1, (height, width)).movedim(3, 1)))


class DynamicBottleneck(SecondConvBottleneck):
    """The host's bottleneck with a `DynamicConv` as its second convolution."""

    revision = 1
    second_conv = DynamicConv
