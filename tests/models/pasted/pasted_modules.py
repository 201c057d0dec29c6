"""Classes in the style that users paste from Ultralytics forks: their signatures, and `view` on maps."""

import torch
from torch import nn


class Conv(nn.Module):
    def __init__(self, c1, c2, k=1, s=1, g=1):
        super().__init__()
        self.conv, self.bn, self.act = (
            nn.Conv2d(c1, c2, k, s, k // 2, groups=g),
            nn.BatchNorm2d(c2),
            nn.SiLU(),
        )

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Unit(nn.Module):
    def __init__(self, c1, c2, shortcut=True, g=1, k=(3, 3), e=0.5):
        super().__init__()
        self.cv1, self.cv2 = Conv(c1, int(c2 * e), k[0]), Conv(int(c2 * e), c2, k[1], g=g)
        self.add = shortcut and c1 == c2

    def forward(self, x):
        y = self.cv2(self.cv1(x))
        return x + y if self.add else y


class Stack(nn.Module):
    def __init__(self, c1, c2, n=1, shortcut=False, g=1, e=0.5):
        super().__init__()
        self.cv1, self.m = Conv(c1, c2), nn.Sequential(*(Unit(c2, c2, shortcut, g, e=e) for _ in range(n)))

    def forward(self, x):
        return self.m(self.cv1(x))


class SliceDown(nn.Module):
    def __init__(self, c1, c2, k=1, s=1):
        super().__init__()
        self.conv = Conv(4 * c1, c2, k, s)

    def forward(self, x):
        return self.conv(nn.functional.pixel_unshuffle(x, 2))


class RequiredDown(Conv):
    def __init__(self, inc, ouc, k, s):
        super().__init__(inc, ouc, k, s)


class Pool(nn.Module):
    def __init__(self, c1, c2, k=5):
        super().__init__()
        self.m, self.cv = nn.MaxPool2d(k, 1, k // 2), Conv(2 * c1, c2)

    def forward(self, x):
        return self.cv(torch.cat((x, self.m(x)), 1))


class GroupGate(nn.Module):
    """Calls `view` on its input, on a convolution's output and on a weight, and has a 5-D weight."""

    def __init__(self, channel=512, groups=4):
        super().__init__()
        self.groups, self.conv = groups, nn.Conv2d(channel, channel, 3, padding=1, groups=groups)
        self.gain = nn.Parameter(torch.ones(1, 1, 1, 1, 1))

    def forward(self, x):
        b, c, h, w = x.size()
        gate = self.conv(x).view(b * self.groups, -1, h, w).sigmoid() + self.conv.weight.view(-1).mean()
        return (x.view(b * self.groups, -1, h, w) * gate * self.gain[0]).view(b, c, h, w)


class SpatialGate(nn.Module):
    def __init__(self, kernel_size=7):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, kernel_size, padding=kernel_size // 2)

    def forward(self, x):
        return x * self.conv(x.mean(1, keepdim=True)).sigmoid()


class EnergyGate(nn.Module):
    def __init__(self, e_lambda=1e-4):
        super().__init__()
        self.e_lambda = e_lambda

    def forward(self, x):
        return x * (x.square() / (x.square().mean((2, 3), keepdim=True) + self.e_lambda)).sigmoid()


class ArgumentFreeGate(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class ShuffleUp(nn.Module):
    def __init__(self, in_channels, scale=2):
        super().__init__()
        self.scale, self.conv = scale, nn.Conv2d(in_channels, in_channels * scale**2, 1)

    def forward(self, x):
        b, c, h, w = x.shape
        y = self.conv(x).view(b * c, self.scale**2, h, w)
        return nn.functional.pixel_shuffle(y, self.scale).view(b, c, h * self.scale, w * self.scale)
