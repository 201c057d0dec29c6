"""Slot modules against their definitions, computed by direct reference implementations."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from rsablate.evaluation.cost import count_parameters
from rsablate.models.attention import (
    CBAM,
    SMCA,
    CoordinateAttention,
    EfficientChannelAttention,
    EfficientMultiScaleAttention,
    GlobalAttention,
    SimAM,
    SqueezeExcite,
)
from rsablate.models.blocks import PoolPyramid
from rsablate.models.necks.slim_pan import GSConv, VoVGSCSP
from rsablate.models.necks.weighted_pan import WeightedConcat
from rsablate.models.upsamplers import CARAFE, CSC, DySample, SubPixel


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 32, 5, 7).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("module", "arguments", "params"),
    [
        (SqueezeExcite, (512,), 32_768),
        (CoordinateAttention, (512,), 25_648),
        (CBAM, (512,), 33_412),
        (EfficientChannelAttention, (512,), 5),
        (SimAM, (512,), 0),
        (GlobalAttention, (1024,), 26_219_520),
        (GlobalAttention, (1024, 4, 7, 4), 6_951_936),
        (EfficientMultiScaleAttention, (512,), 10 * 64**2 + 4 * 64),
        (SMCA, (512,), 327_712),
        (GSConv, (64, 64, 3, 1, nn.SiLU), 19_360),
        (VoVGSCSP, (192, 128, 1, nn.SiLU), 68_032),
        (SubPixel, (64,), 4 * 64**2 + 4 * 64),
        (CARAFE, (64,), 64 * 64 + 57_764),
        (DySample, (64,), 32 * 64 + 32),
        (CSC, (256,), 525_568),
    ],
)
def test_parameter_counts(module, arguments, params):
    with torch.device("meta"):
        assert count_parameters(module(*arguments)) == params


def test_repeated_pooling_gives_the_large_windows():
    x = torch.randn(1, 2, 20, 17)
    assert_close(PoolPyramid()(x), torch.cat([F.max_pool2d(x, k, 1, k // 2) for k in (1, 5, 9, 13)], 1))


def test_coordinate_attention_gates_rows_and_columns(x):
    module = CoordinateAttention(32).eval()
    rows = module.row_gate(module.squeeze(x.mean(3, keepdim=True))).sigmoid()
    columns = module.column_gate(module.squeeze(x.mean(2, keepdim=True))).sigmoid()
    assert_close(module(x), x * rows * columns)


def test_ema_processes_each_group_independently(x):
    module = EfficientMultiScaleAttention(32, groups=8)
    nn.init.normal_(module.norm.bias)
    expected = []
    for group in x.chunk(8, 1):
        rows, columns = (module.profile(group.mean(axis, keepdim=True)).sigmoid() for axis in (3, 2))
        first, second = module.norm(group * rows * columns), module.local(group)
        logits = sum(
            torch.einsum("bc,bchw->bhw", a.mean((2, 3)).softmax(1), b)
            for a, b in ((first, second), (second, first))
        )
        expected.append(group * logits.sigmoid()[:, None])
    assert_close(module(x), torch.cat(expected, 1))


def test_simam_gates_by_the_standard_score(x):
    squares = (x - x.mean((2, 3), keepdim=True)) ** 2
    assert_close(SimAM(32)(x), x * torch.sigmoid(squares / (4 * (x.var((2, 3), keepdim=True) + 1e-4)) + 0.5))


def test_smca_is_quadratic_once_gate_and_biases_are_constant(x):
    module = SMCA(32)
    for name, parameter in module.named_parameters():
        if name.endswith("bias") or name.startswith("pooled_gate"):
            nn.init.zeros_(parameter)
    assert module(x).abs().max() > 0.01
    assert_close(module(3 * x), 9 * module(x))


def test_gsconv_puts_even_channels_first(x):
    module = GSConv(32, 12, 3, 2, nn.SiLU).eval()
    dense = module.dense(x)
    concatenated = torch.cat([dense, module.depthwise(dense)], 1)
    assert_close(module(x), torch.cat([concatenated[:, 0::2], concatenated[:, 1::2]], 1))


def test_weighted_concat_normalises_and_drops_negative_weights(x):
    module = WeightedConcat(3)
    module.weights.data = torch.tensor([3.0, -1.0, 1.0])
    assert_close(module([x, x, x]), torch.cat([3 * x, 0 * x, x], 1) / 4.0001)


def test_subpixel_is_a_pixel_shuffle_that_starts_as_nearest(x):
    module = SubPixel(32)
    assert_close(module(x), F.interpolate(module.expand(x)[:, ::4], scale_factor=2))
    module.expand.reset_parameters()
    assert_close(module(x), F.pixel_shuffle(module.expand(x), 2))


def test_carafe_reassembles_the_window_around_each_source(x):
    module = CARAFE(32)
    nn.init.normal_(module.encode.weight, std=0.1)
    weights = F.pixel_shuffle(module.encode(module.compress(x)), 2).softmax(1)
    padded, output = F.pad(x, (2, 2, 2, 2)), module(x)
    for i, j in product(range(10), range(14)):
        window = padded[:, :, i // 2 : i // 2 + 5, j // 2 : j // 2 + 5].flatten(2)
        assert_close(output[:, :, i, j], (window * weights[:, None, :, i, j]).sum(2))


def test_dysample_is_bilinear_until_an_offset_moves_its_group(x):
    module = DySample(32)
    nn.init.zeros_(module.offset.weight)
    bilinear = F.interpolate(x, scale_factor=2, mode="bilinear")
    assert_close(module(x), bilinear)
    module.offset.bias.data[:4] = 4  # the first group, one input pixel to the right
    assert_close(module(x)[:, :8, :, :-2], bilinear[:, :8, :, 2:])
    assert_close(module(x)[:, 8:], bilinear[:, 8:])


def test_csc_follows_the_focus_slicing_on_a_size_that_needs_padding(x):
    def slice_pixels(x, s):
        return torch.cat([x[:, :, dy::s, dx::s] for dx in range(s) for dy in range(s)], 1)

    padded = F.pad(x, (0, 1, 0, 3), mode="replicate")
    branches = [F.pixel_shuffle(slice_pixels(padded, s), s)[:, :, :5, :7] for s in (4, 2)]
    concatenated = torch.cat(branches + [slice_pixels(F.pixel_shuffle(x, s), s) for s in (2, 4)], 1)
    module = CSC(32)
    gated = concatenated * module.gate(concatenated.movedim(1, 3)).sigmoid().movedim(3, 1)
    assert_close(module(x), sum(gated.chunk(4, 1)))


def test_csc_branches_are_the_identity_in_unshuffle_order(x):
    pixels = x.movedim(1, 3)
    assert all(branch.equal(pixels) for branch in CSC(32, order="unshuffle").compute_branches(pixels))
