"""Ignored regions and crowd boxes, from a dataset through tiling and augmentation to the step."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from rsablate.data.augment.plan import IGNORED_MASK_STRIDE
from rsablate.data.dataset import load_dataset
from rsablate.data.views import PAD_VALUE, IgnoredRegions, Views, load_views
from rsablate.training.batches import Batches, DeviceBatches

SIDE = 64
REGIONS = np.array([[5, 9, 30, 22], [41, 30, 46, 62], [0, 40, 20, 64]])
REGION_STARTS = np.array([0, 2, 2, 3])


def make_views():
    """Three views without targets, in which only the ignored regions differ from the padding."""
    pixels = np.full((3, SIDE, SIDE, 3), PAD_VALUE, np.uint8)
    for view, (x1, y1, x2, y2) in zip([0, 0, 2], REGIONS, strict=True):
        pixels[view, y1:y2, x1:x2] = 255
    ones, no_boxes = np.ones((3, 2), np.float32), np.empty((0, 4), np.float32)
    return Views(
        *(pixels, np.full((3, 2), SIDE), np.arange(3), 0 * ones, ones),
        *(no_boxes, np.empty(0, np.int64), np.zeros(4, np.int64)),
        IgnoredRegions(REGIONS.astype(np.float32), REGION_STARTS),
    )


@pytest.mark.parametrize("changed", [{}, {"mosaic": 0}, {"mixup": 1}])
def test_mask_follows_the_pixels_through_augmentation(make_settings, changed):
    recipe = make_settings().recipe
    augment = recipe.augment.model_copy(update={"hue": 0, "saturation": 0, "value": 0} | changed)
    recipe, run = recipe.model_copy(update={"augment": augment}), {"batch_size": 48, "epochs": 100, "seed": 0}
    on_device = DeviceBatches(make_views(), recipe, device=torch.device("cpu"), resident=True, **run)
    for batches in (Batches(make_views(), recipe, **run), on_device):
        [(images, targets)] = batches
        brightness = images[:, :1] * 255 - PAD_VALUE
        cell_maxima = torch.nn.functional.max_pool2d(brightness, IGNORED_MASK_STRIDE)[:, 0]
        mask = targets.ignored_mask
        # Interpolation blurs an edge, so a cell that is just outside a region can be slightly bright.
        assert mask[cell_maxima > (60 if changed.get("mixup") else 45)].all()
        assert (cell_maxima[mask] > 2).float().mean() > 0.95
        assert mask.sum() > 500
        assert not targets.valid.any()


@pytest.mark.parametrize("tiling", [[], ["data.tile_size=96"]])
def test_views_hold_regions_and_crowd_boxes_in_every_tile_that_they_overlap(make_settings, tiling):
    dataset = load_dataset(make_settings(*tiling).data)
    default = load_views(dataset, "train", SIDE)
    assert default.ignored_regions is None
    first, last = dataset.get_split_boxes("train").index[[0, -1]]
    boxes = dataset.boxes.assign(crowd=dataset.boxes.index == last)
    region = {"image_index": boxes["image_index"][first], "x1": 3.0, "y1": 5.0, "x2": 150.0, "y2": 120.0}
    views = load_views(replace(dataset, boxes=boxes, ignored_regions=pd.DataFrame([region])), "train", SIDE)
    assert len(views.boxes) < len(default.boxes)

    expected_regions = pd.DataFrame([region, boxes.loc[last, list(region)].to_dict()]).to_numpy()
    for view, (origin, scale) in enumerate(zip(views.origin, views.scale, strict=True)):
        corners = expected_regions[expected_regions[:, 0] == views.image_index[view], 1:].reshape(-1, 2, 2)
        expected = ((corners - origin) * scale).clip(0, views.sizes[view])
        expected = expected[(expected[:, 1] > expected[:, 0]).all(1)].reshape(-1, 4)
        actual = views.ignored_regions.boxes[slice(*views.ignored_regions.starts[view : view + 2])]
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_step_has_no_class_loss_where_everything_is_ignored(make_module):
    module = make_module()
    images, targets = next(iter(module.batches))
    assert targets.ignored_mask.numel() == 0
    targets = targets._replace(valid=targets.valid & False)
    module.step.accumulate_gradient(images, *targets._replace(ignored_mask=torch.ones(4, 16, 16).bool()))
    assert not module.step.gradient.any()
    module.step.accumulate_gradient(images, *targets)
    assert module.step.gradient.any()


@pytest.mark.parametrize("exponent", [0, 1])
def test_sampling_cdf_reproduces_numpy_choice(make_settings, exponent):
    views = load_views(load_dataset(make_settings().data), "train", SIDE)
    weights = np.minimum(views.rarity**exponent, 8)
    expected = np.random.default_rng(0).choice(len(views), 200, p=weights / weights.sum())
    cdf = views.get_sampling_cdf(exponent)
    assert cdf is views.get_sampling_cdf(exponent)
    assert cdf.searchsorted(np.random.default_rng(0).random(200), side="right").tolist() == expected.tolist()
