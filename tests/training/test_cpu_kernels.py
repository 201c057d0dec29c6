from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn

from rsablate.training.cpu_kernels import DenseSlices, EmulatedHalfConvolution, speed_up_weight_gradients


@pytest.mark.parametrize(
    ("shape", "replaced"),
    [
        ({"kernel_size": 3, "padding": 1}, True),
        ({"kernel_size": 3, "padding": 1, "stride": 2}, True),
        ({"kernel_size": (1, 5), "padding": (0, 2), "stride": (2, 1)}, True),
        ({"kernel_size": 1}, True),
        ({"kernel_size": 3, "dilation": 2}, False),
        ({"kernel_size": 3, "groups": 2}, False),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, False),
    ],
)
def test_gradients_are_torch(monkeypatch, shape, replaced):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    torch.manual_seed(0)
    baseline = nn.Conv2d(256, 8, bias=False, **shape).double()
    patched = deepcopy(baseline)
    speed_up_weight_gradients(patched)
    assert ("forward" in vars(patched)) == replaced
    x = torch.randn(5, 256, 13, 18, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(c(x).sin().sum(), [x, c.weight]) for c in (patched, baseline))
    )


def compute_input_gradients(mode):
    torch.manual_seed(0)
    maps = [torch.randn(2, count, 5, 5).to(memory_format=torch.channels_last) for count in (16, 64, 8)]
    inputs = [part.requires_grad_() for part in maps[:2]]
    with mode:
        joined = torch.cat(maps, 1)
    return torch.autograd.grad(joined.sin().sum(), inputs)


def test_narrow_slices_arrive_dense_with_same_values():
    baseline, (narrow, wide) = compute_input_gradients(nullcontext()), compute_input_gradients(DenseSlices())
    torch.testing.assert_close((narrow, wide), baseline, rtol=0, atol=0)
    dense = [part.is_contiguous(memory_format=torch.channels_last) for part in (baseline[0], narrow, wide)]
    assert dense == [False, True, False]


@pytest.mark.parametrize(("loss_scale", "is_finite"), [(1, True), (2**15, False)])
def test_emulated_half_convolution_rounds_and_overflows_like_native_one(loss_scale, is_finite):
    torch.manual_seed(0)
    layer, images, results = nn.Conv2d(4, 4, 3), torch.rand(2, 4, 8, 8), []
    for mode in (EmulatedHalfConvolution(), nullcontext()):
        with torch.autocast("cpu", torch.float16), mode:
            output = layer(images)
        results.append([output, *torch.autograd.grad(loss_scale * output.float().sum(), layer.weight)])
    torch.testing.assert_close(*results, rtol=5e-3, atol=2e-3)
    assert results[0][1].isfinite().all() == is_finite
