"""`backbone=timm`. No test uses the network: the checkpoints are saved from randomly initialised models."""

import pytest
import torch

from rsablate.assembly import backbone_weights
from rsablate.assembly.backbone_weights import locate_backbone_weights
from rsablate.assembly.detector import assemble_detector
from rsablate.assembly.weights import load_starting_weights
from rsablate.errors import UserError
from rsablate.evaluation.cost import count_parameters
from rsablate.models.backbones import TimmBackbone

timm = pytest.importorskip("timm")
NAME = "mobilenetv4_conv_small_035"
OVERRIDES = f"backbone=timm backbone.name={NAME}"


@pytest.fixture(autouse=True)
def hub_requests(monkeypatch):
    """The repositories requested from the hub, which is unreachable and has an empty cache."""
    requests = []

    def fail_download(repository, *arguments, local_files_only=False, **keywords):
        requests.extend([] if local_files_only else [repository])
        raise ConnectionError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", fail_download)
    backbone_weights._download_weights.cache_clear()
    return requests


@pytest.fixture(scope="module")
def classifier():
    return timm.create_model(NAME, num_classes=7).eval()


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_local_file_loads_with_the_normalisation_of_its_weights(build_detector, classifier, tmp_path, suffix):
    from safetensors.torch import save_file

    path = tmp_path / f"model{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(classifier.state_dict(), path)
    detector = build_detector(OVERRIDES).eval()
    body = detector.backbone.body
    fraction = load_starting_weights(detector, None, backbone_file=path)
    assert fraction == count_parameters(body) / count_parameters(detector)
    mean, std = (torch.tensor(classifier.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    images = torch.rand(1, 3, 64, 64)
    expected = classifier.blocks[:2](classifier.bn1(classifier.conv_stem((images - mean) / std)))
    torch.testing.assert_close(body(images)[3], expected, atol=0, rtol=1e-4)


def test_file_of_another_network_is_rejected(build_detector, tmp_path):
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match=rf"other\.pth does not hold the weights of backbone.name={NAME}"):
        load_starting_weights(build_detector(OVERRIDES), None, backbone_file=tmp_path / "other.pth")


def test_failed_download_explains_the_local_file(compose_settings):
    backbone = compose_settings("backbone=timm")["backbone"]
    with pytest.raises(UserError, match=r"model\.safetensors on another machine .*backbone\.pretrained=FILE"):
        locate_backbone_weights(backbone)
    assert locate_backbone_weights(backbone | {"pretrained": False}) is None
    with pytest.raises(UserError, match=r"backbone\.pretrained=missing\.pth must be"):
        locate_backbone_weights(backbone | {"pretrained": "missing.pth"})


def test_only_pretrained_weights_lower_the_learning_rate():
    networks = [TimmBackbone([2, 3], NAME, pretrained).network for pretrained in (True, False)]
    assert [network.learning_rate_factor for network in networks] == [0.1, 1]


@pytest.mark.parametrize(
    "backbone",
    [
        {"name": "hf-hub:timm/resnet18.a1_in1k"},
        {"name": "local-dir:weights"},
        {"name": "resnet18.a1_in1k/resnet34"},
        {"checkpoint_path": "weights.pth"},
        {"_target_": "timm.create_model", "model_name": "resnet18"},
        {"_target_": "timm.task.DistillationTeacher"},
    ],
)
def test_stored_settings_cannot_make_timm_load_weights(compose_settings, hub_requests, backbone):
    settings = compose_settings(OVERRIDES)
    with pytest.raises(
        UserError, match=r"not the name of a timm model|checkpoint_path|not a built-in module"
    ):
        assemble_detector(settings | {"backbone": settings["backbone"] | backbone}, 4, [])
    assert not hub_requests


def test_stored_settings_build_without_the_pretrained_file(compose_settings, hub_requests):
    settings = compose_settings(OVERRIDES)
    for pretrained in (True, "missing.pth"):
        assemble_detector(settings | {"backbone": settings["backbone"] | {"pretrained": pretrained}}, 4, [])
    assert not hub_requests


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "levels"),
    [
        *((NAME, levels) for levels in ("[2,3,4]", "[2,3,4,5]", "[3,4,5,6]")),
        *((name, "[2,3,4]") for name in ("resnet18", "efficientnet_b0")),
        *(
            (name, "[3,4,5]")
            for name in ("convnext_atto", "fasternet_t0", "repvit_m0_9", "swin_tiny_patch4_window7_224")
        ),
    ],
)
def test_networks_train_with_any_levels_and_attention(check_settings, name, levels):
    overrides = f"backbone=timm backbone.name={name} levels={levels} attention=se attention_stages=[3,4]"
    assert check_settings(overrides, image_size=128) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", "Did you mean resnet18"),
        ("resnet18.a1", "not the name"),
        ("vit_tiny_patch16_224", "has no feature maps|strides"),
    ],
)
def test_unsuitable_name_is_rejected(build_detector, name, message):
    with pytest.raises(UserError, match=message):
        build_detector(f"backbone=timm backbone.name={name}")
