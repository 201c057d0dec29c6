"""The head options, the dual head and the modules that they are built from."""

import pytest
import torch
from torchvision.ops import deform_conv2d

from rsablate.evaluation.cost import count_parameters
from rsablate.models import heads
from rsablate.models.attention.psa import PartialSelfAttention, SelfAttention
from rsablate.models.attention.seam import SEAM
from rsablate.models.blocks.deformable import DeformableConv
from rsablate.models.downsamplers import ADown, SCDown

CHANNELS, STRIDES = (16, 32, 32), (8, 16, 32)


def make_features():
    return [torch.rand(2, count, 8 >> index, 8 >> index) for index, count in enumerate(CHANNELS)]


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (heads.AnchorFreeHead, 897_648),
        (heads.DepthwiseHead, 464_912 - heads.BINS),
        (heads.SharedConvHead, 112_403),
        (heads.DynamicHead, 858_952),
        (heads.SEAMHead, 655_296),
    ],
)
def test_heads_have_their_reference_parameters(head, expected):
    assert count_parameters(head((64, 128, 256), STRIDES, 80)) == expected


def test_modules_have_their_reference_parameters():
    modules = [SEAM(64), PartialSelfAttention(256), SCDown(64, 128), ADown(64, 128)]
    assert list(map(count_parameters, modules)) == [5_568, 249_728, 9_856, 20_736]


@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_conv_equals_torchvision(stride):
    torch.manual_seed(0)
    layer, x = DeformableConv(3, 5, stride), torch.randn(2, 3, 6, 10)
    offsets = 2 * torch.randn(2, 27, 6 // stride, 10 // stride)
    weight, mask = layer.conv.weight.view(5, 3, 3, 3), offsets[:, 18:].sigmoid()
    expected = deform_conv2d(x, offsets[:, :18], weight, stride=stride, padding=1, mask=mask)
    torch.testing.assert_close(layer(x, offsets), expected)


def test_area_attention_does_not_cross_areas():
    attention = SelfAttention(8, kernel=1, areas=4).eval()
    x = torch.rand(1, 8, 4, 6)
    edited = x.clone()
    edited[..., 1, 0] += 1
    is_changed = (attention(x) != attention(edited)).any(1)[0]
    assert is_changed.sum(1).tolist() == [0, 6, 0, 0]


@pytest.mark.parametrize("bins", [True, False])
def test_one_to_one_branch_starts_as_a_copy_and_does_not_train_the_features(bins):
    head = heads.DualHead(CHANNELS, STRIDES, 3, bins)
    head.initialize_box_bias(2)
    features = [x.requires_grad_() for x in make_features()]
    maps = head(features)
    torch.testing.assert_close(maps[:3], maps[3:])
    sum(level.sum() for level in maps[3:]).backward()
    assert all(x.grad is None for x in features)
    assert len(head.eval()(features)) == 3
    assert not head.needs_nms


@pytest.mark.parametrize("bins", [True, False])
def test_box_bias_sets_the_initial_box_size(bins):
    head = heads.DepthwiseHead(CHANNELS, STRIDES, 3, bins=bins).eval()
    head.initialize_box_bias(2)
    boxes, _ = head.decode(head(make_features()))
    assert (boxes[0, 0, 2:] - boxes[0, 0, :2]).tolist() == pytest.approx([32, 32], abs=2)
