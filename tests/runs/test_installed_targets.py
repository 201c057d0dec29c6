"""Training accepts a target only if the stored run can be opened with it."""

import sys

import pytest

from rsablate.assembly.detector import assemble_detector
from rsablate.errors import UserError


@pytest.fixture
def build_attention(make_settings):
    settings = make_settings().model_dump()

    def build_attention(attention, trusted_directories):
        detector = assemble_detector(settings | {"attention": attention}, 2, trusted_directories)
        return type(detector.get_slot_modules("attention")[0]).__name__

    return build_attention


@pytest.fixture
def installed_package(tmp_path, monkeypatch):
    directory = tmp_path / "site-packages" / "installed_gates"
    directory.mkdir(parents=True)
    (directory / "__init__.py").write_text(
        "from torch import nn\nclass Gate(nn.Identity): ...\ndef make_gate(channels): return Gate()"
    )
    monkeypatch.syspath_prepend(directory.parent)
    yield directory
    sys.modules.pop("installed_gates", None)


def test_torchvision_module_class_is_trusted_but_its_factory_is_not(build_attention):
    attention = {"_target_": "torchvision.ops.SqueezeExcitation", "squeeze_channels": 4}
    assert build_attention(attention, None) == build_attention(attention, []) == "SqueezeExcitation"
    with pytest.raises(UserError, match="not a built-in"):
        build_attention({"_target_": "torchvision.models.resnet18"}, [])


def test_installed_package_is_trusted_through_its_directory(build_attention, installed_package):
    attention = {"_target_": "installed_gates.Gate"}
    with pytest.raises(UserError) as error:
        build_attention(attention, [])
    assert str(error.value).endswith(f"--config-dir {installed_package}")
    assert "installed_gates" not in sys.modules
    assert build_attention(attention, [installed_package]) == build_attention(attention, None) == "Gate"


@pytest.mark.parametrize(
    "target", ["installed_gates.make_gate", "argparse.Namespace", "rsablate.errors.UserError"]
)
def test_training_rejects_a_target_that_could_not_be_opened(build_attention, installed_package, target):
    with pytest.raises(UserError, match="stored run could not be opened"):
        build_attention({"_target_": target}, None)
