from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from rsablate.assembly.detector import assemble_criterion, assemble_detector
from rsablate.assembly.validation import check_variant
from rsablate.models.slots import get_placement_defaults, get_slot_names, get_stages_keys

CONF = Path(__file__).resolve().parents[2] / "conf"
# The quick tests take these options one by one, and a pairwise sample of the others (test_combinations.py).
QUICK_OPTIONS = {
    "model": "yolov8n yolov7_tiny yolov6n yolov5n yolov5nu",
    "attention": "none se ca cbam cbam49 smca ema eca simam gam",
    "neck": "pan slim_pan weighted_pan",
    "upsampler": "nearest bilinear transposed subpixel carafe dysample csc",
}


def make_option_parameters(*groups):
    return [
        pytest.param(
            f"{group}={file.stem}",
            marks=[] if file.stem in QUICK_OPTIONS.get(group, "").split() else [pytest.mark.slow],
        )
        for group in groups
        for file in sorted((CONF / group).glob("*.yaml"))
        if file.stem != "model_default"
    ]


def pytest_generate_tests(metafunc):
    """`slot_option` takes every option in conf/, such as "attention=se"; so does `model_option`."""
    if "slot_option" in metafunc.fixturenames:
        groups = [name for name in get_slot_names(inference_only=True) if name != "model"]
        metafunc.parametrize("slot_option", make_option_parameters(*groups))
    if "model_option" in metafunc.fixturenames:
        metafunc.parametrize("model_option", make_option_parameters("model"))


@pytest.fixture(scope="session")
def compose_settings():
    composed = {}

    def compose_settings(overrides="", **replaced):
        if overrides not in composed:
            with initialize_config_dir(str(CONF)):
                composed[overrides] = compose("describe", overrides.split(), return_hydra_config=True)
        config = composed[overrides]
        keys = (
            *get_slot_names(),
            *get_stages_keys(),
            *get_placement_defaults(),
            "recipe",
            "seed",
            "image_size",
        )
        settings = OmegaConf.to_container(
            OmegaConf.masked_copy(config, [key for key in keys if key in config]), resolve=True
        )
        choices = {
            group: option for group, option in config.hydra.runtime.choices.items() if group not in replaced
        }
        return settings | {"choices": choices} | replaced

    return compose_settings


@pytest.fixture(scope="session")
def build_detector(compose_settings):
    def build_detector(overrides="", num_classes=4, device="cpu", **replaced):
        with torch.device(device):
            return assemble_detector(compose_settings(overrides, **replaced), num_classes)

    return build_detector


@pytest.fixture(scope="session")
def check_settings(compose_settings):
    def check_settings(overrides="", image_size=64, **replaced):
        settings = compose_settings(overrides, **replaced)
        detector = assemble_detector(settings, 4)
        return check_variant(detector, assemble_criterion(settings, detector.head), image_size)

    return check_settings
