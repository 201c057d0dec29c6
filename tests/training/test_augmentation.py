import numpy as np
import pytest
import torch

from rsablate.data.augment.plan import draw_epoch_order
from rsablate.data.views import PAD_VALUE, Views
from rsablate.training.batches import Batches, DeviceBatches, compute_box_capacity

SIDE = 96
CPU = torch.device("cpu")
NO_COLOR_JITTER = ("recipe.augment.hue=0", "recipe.augment.saturation=0", "recipe.augment.value=0")


def make_views(boxes_of_view, sizes):
    """Black views in which an object of class c is a rectangle of full intensity in channel c."""
    pixels = np.full((len(sizes), SIDE, SIDE, 3), PAD_VALUE, np.uint8)
    for view, (width, height), boxes in zip(pixels, sizes, boxes_of_view, strict=True):
        view[:height, :width] = 0
        for x1, y1, x2, y2, label in boxes:
            view[y1:y2, x1:x2, label] = 255
    rows = np.array([box for boxes in boxes_of_view for box in boxes]).reshape(-1, 5)
    starts = np.cumsum([0, *map(len, boxes_of_view)])
    ones = np.ones((len(sizes), 2), np.float32)
    boxes, labels = rows[:, :4].astype(np.float32), rows[:, 4].astype(np.int64)
    return Views(pixels, np.array(sizes), np.arange(len(sizes)), 0 * ones, ones, boxes, labels, starts)


@pytest.fixture(scope="module")
def views():
    rng = np.random.default_rng(0)
    sizes = [(SIDE, 64), (70, SIDE), (SIDE, SIDE)] * 3
    scenes = [
        [(x, y, x + rng.integers(12, 22), y + rng.integers(12, 22), rng.integers(3)) for x, y in corners]
        for corners in [[(4, 6), (40, 8), (20, 36)]] * 8 + [[]]
    ]
    return make_views(scenes, sizes)


def make_renderers(views, recipe, seed=0, batch_size=6):
    run = {"batch_size": batch_size, "epochs": 100, "seed": seed}
    on_device = [
        DeviceBatches(views, recipe, device=CPU, resident=resident, **run) for resident in (True, False)
    ]
    return [Batches(views, recipe, **run), *on_device]


@pytest.mark.parametrize("extra", ["seed=0", "recipe.augment.mosaic=0", "recipe=reference"])
def test_boxes_stay_on_their_objects(views, make_settings, extra):
    checked = 0
    for batches in make_renderers(views, make_settings(extra, *NO_COLOR_JITTER).recipe):
        for images, targets in [batch for _ in range(4) for batch in batches]:
            for box, label, image in zip(*(part[targets.valid] for part in targets[:3]), strict=True):
                x1, y1, x2, y2 = box.tolist()
                if min(x2 - x1, y2 - y1) < 4:
                    continue
                left, top = max(0, int(x1) - 1), max(0, int(y1) - 1)
                around = images[image, :, top : int(y2) + 2, left : int(x2) + 2]
                rows, columns = (around[label] - around[label - 1] > 0.5).nonzero().T
                actual = [
                    columns.min() + left,
                    rows.min() + top,
                    columns.max() + left + 1,
                    rows.max() + top + 1,
                ]
                assert box.tolist() == pytest.approx([float(edge) for edge in actual], abs=1.01)
                checked += 1
    assert checked > 200


@pytest.mark.parametrize("mixup", [0, 1])
def test_every_visible_object_has_box(views, make_settings, mixup):
    for batches in make_renderers(
        views, make_settings(f"recipe.augment.mixup={mixup}", *NO_COLOR_JITTER).recipe
    ):
        for images, targets in batches:
            unexplained = images.amax(1) - images.amin(1) > 0.15
            assert unexplained.any()
            for (x1, y1, x2, y2), image in zip(targets.boxes.int().tolist(), targets.image, strict=True):
                unexplained[image, max(0, y1 - 1) : y2 + 2, max(0, x1 - 1) : x2 + 2] = False
            # Slivers cut by the edge of the input are left out on purpose.
            assert not unexplained[:, 11:-11, 11:-11].any()
            assert targets.image[targets.valid].diff().ge(0).all()


def test_host_and_device_render_same_batch(make_module):
    batches = make_module("recipe.augment.mixup=0.5").batches
    host, resident, streamed = (list(each) for each in make_renderers(batches.views, batches.recipe))
    for on_host, resident_batch, streamed_batch in zip(host, resident, streamed, strict=True):
        assert torch.equal(resident_batch.images, streamed_batch.images)
        assert resident_batch.images.is_contiguous(memory_format=torch.channels_last)
        assert on_host.images.is_contiguous(memory_format=torch.channels_last)
        assert (on_host.images - resident_batch.images).abs().mean() < 0.005  # OpenCV rounds to 8 bits twice
        assert torch.equal(on_host.targets.boxes, resident_batch.targets.boxes[resident_batch.targets.valid])


def test_all_eight_orientations_occur_in_fast_and_two_in_reference(views, make_settings):
    def count_orientations(recipe):
        batches = Batches(views, recipe, batch_size=200, epochs=100, seed=0)
        return len(np.unique(np.sign(next(batches.plan_epoch(0)).mosaics.matrices[:, :, :2]), axis=0))

    assert count_orientations(make_settings().recipe) == 8
    assert count_orientations(make_settings("recipe=reference").recipe) == 2


@pytest.mark.parametrize(("count", "batch_size"), [(33, 16), (32, 16), (3, 16)])
def test_epoch_holds_every_image_in_full_batches(count, batch_size):
    order = draw_epoch_order(count, batch_size, seed=0, epoch=0)
    assert order.shape == (-(-count // batch_size), batch_size)
    assert set(order.ravel()) == set(range(count))


def test_no_box_is_dropped_to_fit_shape(make_settings):
    grid = [(x, y, x + 3, y + 3, 0) for x in range(0, 75, 3) for y in range(0, 72, 3)]
    still = ["mosaic=0", "scale_min=1", "scale_max=1", "translate=0"]
    recipe = make_settings(*(f"recipe.augment.{text}" for text in still)).recipe
    for batches in make_renderers(make_views([grid], [(SIDE, SIDE)]), recipe, batch_size=2):
        [batch] = batches
        assert batch.targets.valid.sum() == 2 * 600
    assert [compute_box_capacity(count) for count in (0, 128, 129, 1200)] == [128, 128, 256, 2048]


def test_batch_without_boxes_is_all_padding(make_settings):
    for batches in make_renderers(make_views([[]], [(SIDE, SIDE)]), make_settings().recipe):
        [batch] = batches
        assert len(batch.targets.valid) >= 1
        assert not batch.targets.valid.any()


def test_mosaic_stops_for_last_epochs(make_settings):
    recipe = make_settings("recipe=reference").recipe
    assert [recipe.get_augmentation(epoch, 200).mosaic for epoch in (0, 189, 190, 199)] == [1, 1, 0, 0]


@pytest.mark.parametrize(("power", "odds"), [(0, 1), (0.5, 16**0.5), (1, 8)])
def test_rare_classes_fill_more_mosaics_up_to_limit(make_settings, power, odds):
    common, rare = (4, 6, 20, 20, 0), (30, 30, 50, 50, 2)
    views = make_views([[common, rare, rare], *[[common]] * 15, []], [(SIDE, SIDE)] * 17)
    recipe = make_settings(f"recipe.augment.rare_classes={power}").recipe
    [plan] = Batches(views, recipe, batch_size=17 * 200, epochs=100, seed=0).plan_epoch(0)
    assert np.bincount(plan.mosaics.sources[:, 0]).tolist() == [200] * 17
    drawn = np.bincount(plan.mosaics.sources[:, 1:].ravel())
    assert drawn[0] / drawn[1:].mean() == pytest.approx(odds, rel=0.15)
