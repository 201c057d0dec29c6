from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings
from rsablate.data.views import Views, load_views
from rsablate.scoring.corruptions import (
    CORRUPTION_REVISION,
    CORRUPTIONS,
    Condition,
    apply_fog,
    apply_low_light,
    apply_occlusion,
    apply_rain,
    corrupt_view,
    open_corrupted_views,
)

NO_BOXES = np.empty((0, 4), np.float32)
# Per CORRUPTION_REVISION, the mean of each quadrant and the standard deviation. Never edit a revision's
# numbers: raise the revision, which invalidates cached scores, and add its own.
GOLDEN = {
    1: {
        "fog": [174.74, 171.771, 171.141, 169.767, 34.766],
        "low_light": [112.662, 110.513, 113.363, 112.845, 65.059],
        "rain": [154.22, 152.507, 155.038, 154.524, 49.413],
        "occlusion": [125.363, 124.635, 128.015, 125.554, 67.444],
    }
}


def make_uniform_image(value, height=200, width=320):
    return np.full((height, width, 3), value, np.uint8)


def to_linear(pixels):
    return (pixels / 255) ** 2.2


@pytest.fixture(scope="module")
def dataset_and_views(tiny_data):
    dataset = load_dataset(DataSettings(kind="yolo", root=tiny_data))
    return dataset, load_views(dataset, "val", 64)


def test_fog_has_the_stated_optical_depth():
    black, white = (
        to_linear(apply_fog(make_uniform_image(value), NO_BOXES, 1, np.random.default_rng(0)))
        for value in (0, 255)
    )
    depth = -np.log(white - black)
    assert 0.68 < depth.min() < depth.mean() - 0.1 and depth.max() < 1.33
    assert black / (1 - np.exp(-depth)) == pytest.approx(0.7, abs=0.02)


def test_low_light_has_the_stated_exposure_and_noise():
    electrons = 2000 * to_linear(
        apply_low_light(make_uniform_image(200), NO_BOXES, 4, np.random.default_rng(0))
    )
    expected = 2000 * to_linear(200) / 16
    assert electrons.mean() == pytest.approx(expected, rel=0.01)
    assert electrons.var() == pytest.approx(expected + 9, rel=0.03)


@pytest.mark.parametrize("fraction", [0.05, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_rain_covers_the_stated_fraction_in_any_direction_and_at_any_size(fraction, seed):
    for height, width in (400, 640), (100, 160):
        linear = to_linear(
            apply_rain(make_uniform_image(0, height, width), NO_BOXES, fraction, np.random.default_rng(seed))
        )
        assert linear.mean() / (0.7 * 0.4) == pytest.approx(fraction, rel=0.06)


def test_occlusion_fills_the_stated_fraction_of_each_box_and_nothing_else():
    boxes = np.array([[10 + 35 * i, 20, 40 + 35 * i, 70] for i in range(8)], np.float32)
    image = make_uniform_image(90)
    for x1, y1, x2, y2 in boxes.astype(int):
        image[y1:y2, x1:x2] = 255
    occluded = apply_occlusion(image, boxes, 0.4, np.random.default_rng(0))
    masks = [occluded[y1:y2, x1:x2] == 90 for x1, y1, x2, y2 in boxes.astype(int)]
    assert [mask.mean() for mask in masks] == pytest.approx([0.4] * 8)
    assert len({mask.tobytes() for mask in masks}) > 2
    assert (occluded[image == 90] == 90).all()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corrupted_pixels_do_not_depend_on_the_other_images_of_the_split(dataset_and_views, name):
    dataset, views = dataset_and_views
    condition = Condition(name, 0.3)
    all_views = load_views(replace(dataset, images=dataset.images.assign(split="val")), "val", 64)
    view_index = int(np.flatnonzero(all_views.image_index == views.image_index[1])[0])
    with open_corrupted_views(dataset, views, condition) as corrupted_views:
        assert np.array_equal(
            corrupted_views.pixels[1], corrupt_view(dataset, all_views, condition, view_index)
        )
        assert not np.array_equal(corrupted_views.pixels[1], views.pixels[1])


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_stronger_condition_changes_more_and_leaves_padding_unchanged(dataset_and_views, name):
    dataset, views = dataset_and_views
    padded_views = replace(views, sizes=views.sizes - [16, 0])
    mild, strong = (
        corrupt_view(dataset, padded_views, Condition(name, s), 0).astype(int) for s in (0.1, 0.6)
    )
    assert abs(mild - views.pixels[0]).sum() < abs(strong - views.pixels[0]).sum()
    assert np.array_equal(strong[:, -16:], views.pixels[0][:, -16:])


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_pixels_match_the_revision(name):
    pixels = np.random.RandomState(0).randint(256, size=(1, 64, 64, 3)).astype(np.uint8)
    boxes = np.array([[4, 6, 40, 30], [30, 34, 60, 62]], np.float32)
    zeros = np.zeros(2, int)
    views = Views(
        pixels, np.array([[64, 64]]), zeros[:1], np.array([[8.0, 0]]), np.ones((1, 2)), boxes, zeros, [0, 2]
    )
    dataset = SimpleNamespace(images=pd.DataFrame({"digest": ["abc"]}))
    corrupted = corrupt_view(dataset, views, Condition(name, 0.4), 0)
    actual = [*corrupted.reshape(2, 32, 2, -1).mean(axis=(1, 3)).ravel(), corrupted.std()]
    assert actual == pytest.approx(GOLDEN[CORRUPTION_REVISION][name], abs=0.01)
