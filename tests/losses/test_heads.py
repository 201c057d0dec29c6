import math

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d

from rsablate.models.anchors import refit_anchors
from rsablate.models.heads import ImplicitConv


def compute_coverage(head, sizes):
    ratios = sizes[:, None] / head.anchors.view(-1, 2).numpy()
    return (np.maximum(ratios, 1 / ratios).max(2).min(1) < 4).mean()


def sample_box_sizes(median_side, count=3000):
    random = np.random.default_rng(0)
    sizes = random.lognormal(math.log(median_side), 0.6, (count, 1)) * random.lognormal(0, 0.4, (count, 2))
    return sizes[sizes.min(1) > 2]


def test_implicit_vectors_act_before_and_after_the_convolution():
    layer, x = ImplicitConv(8, 6), torch.randn(2, 8, 3, 5)
    expected = layer.scale[:, None, None] * conv2d(x + layer.shift[:, None, None], layer.weight, layer.bias)
    torch.testing.assert_close(layer(x), expected)


def test_anchor_free_head_starts_from_the_published_priors(make_scene):
    head = make_scene("task_aligned", [0], class_count=4).head
    for layer, branch, cells in zip(
        head.get_output_layers(), head.box_branches.values(), [6400, 1600, 400], strict=True
    ):
        assert layer.bias.tolist() == pytest.approx([math.log(5 / 4 / cells)] * 4)
        assert branch[2].bias.tolist() == [1.0] * 64


def test_anchor_head_adds_the_published_priors_to_the_default_bias(make_scene):
    head = make_scene("simota", [0], class_count=4).head
    for layer, cells in zip(head.get_output_layers(), [6400, 1600, 400], strict=True):
        priors = [0] * 4 + [math.log(8 / cells)] + [math.log(0.6 / 3.01)] * 4
        assert layer.bias.tolist() == pytest.approx(priors * 3, abs=16**-0.5)


@pytest.mark.parametrize("sizes", [sample_box_sizes(40), np.empty((0, 2)), np.zeros((5, 2))])
def test_refit_keeps_anchors_that_cover_the_boxes_or_have_no_valid_boxes(make_scene, sizes):
    head = make_scene("ratio", [0]).head
    before = head.anchors.clone()
    refit_anchors(head, sizes)
    assert torch.equal(head.anchors, before)


def test_refitted_anchors_cover_tiny_boxes_for_any_seed(make_scene):
    sizes, heads = sample_box_sizes(4), [make_scene("ratio", [0], seed=seed).head for seed in (0, 1)]
    assert compute_coverage(heads[0], sizes) < 0.9
    random_state = torch.get_rng_state()
    for head in heads:
        refit_anchors(head, sizes)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(heads[0].anchors, heads[1].anchors)
    assert compute_coverage(heads[0], sizes) > 0.995
    assert (heads[0].anchors.prod(2).flatten().diff() >= 0).all()


def test_fewer_boxes_than_anchors_can_be_fitted(make_scene):
    head, sizes = make_scene("ratio", [0]).head, np.array([[3.0, 200.0], [3.0, 3.0]])
    refit_anchors(head, sizes)
    assert compute_coverage(head, sizes) == 1


def test_refit_leaves_an_anchor_free_head_unchanged(make_scene):
    head = make_scene("task_aligned", [0]).head
    before = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    refit_anchors(head, sample_box_sizes(4))
    torch.testing.assert_close(dict(head.state_dict()), before, rtol=0, atol=0)
