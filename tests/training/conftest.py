import pytest
import torch

from rsablate.config.composition import compose_settings
from rsablate.data.dataset import load_dataset
from rsablate.data.views import load_views
from rsablate.runs.variant import build_variant
from rsablate.training.batches import Batches
from rsablate.training.module import DetectorModule


@pytest.fixture
def make_settings(tiny_run):
    def make(*overrides):
        narrow = not any(text.startswith(("model=", "preset=")) for text in overrides)
        base = [text for text in tiny_run if narrow or not text.startswith("model.")]
        return compose_settings([*base, *overrides])

    return make


@pytest.fixture
def make_module(make_settings):
    def make(*overrides, recorder=None, device="cpu", dtype=torch.float32):
        settings = make_settings(*overrides)
        dataset = load_dataset(settings.data)
        views = load_views(dataset, "train", settings.image_size)
        variant = build_variant(settings, dataset.class_names, views)
        batches = Batches(
            views, settings.recipe, batch_size=settings.batch_size, epochs=settings.epochs, seed=settings.seed
        )
        detector = variant.detector.to(device, memory_format=torch.channels_last)
        return DetectorModule(detector, variant.criterion.to(device), batches, dtype, recorder)

    return make
