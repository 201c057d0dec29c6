"""A row changes only what its label says."""

import torch


def collect_first_epoch(module):
    return [(batch.images, *batch.targets) for batch in module.batches]


def test_variants_of_one_seed_share_batches_and_starting_weights(make_module):
    base = make_module()
    torch.rand(7)  # whatever else has drawn from the global generator
    variant = make_module("attention=smca", "neck=slim_pan", "upsampler=csc", "box_loss=wiou")
    torch.testing.assert_close(collect_first_epoch(variant), collect_first_epoch(base), rtol=0, atol=0)
    actual, reference_value = variant.detector.state_dict(), base.detector.state_dict()
    shared = [name for name in reference_value if name.startswith(("backbone.", "head.", "neck.top_down"))]
    assert {name.partition(".")[0] for name in shared} == {"backbone", "neck", "head"}
    assert all(torch.equal(actual[name], reference_value[name]) for name in shared)


def test_seeds_and_epochs_differ(make_module):
    zero, one = make_module("seed=0"), make_module("seed=1")
    assert not torch.equal(zero.step.weights.values, one.step.weights.values)
    first, second, other_seed = (collect_first_epoch(module)[0][0] for module in (zero, zero, one))
    assert not torch.equal(first, second)
    assert not torch.equal(first, other_seed)
