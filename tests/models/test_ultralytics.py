"""The base models against the Ultralytics package, used as a black box. Skipped unless that is installed."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import box_convert

from rsablate.assembly.detector import assemble_criterion
from rsablate.assembly.weights import load_starting_weights
from rsablate.evaluation.cost import count_parameters
from rsablate.losses import Targets

pytestmark = pytest.mark.slow
IMAGE_SIZE, CLASS_COUNT = 128, 10
# The overrides that build each of the reference's models.
MODELS = {
    **{
        name: f"model={name}"
        for name in [
            "yolov8n",
            "yolo11n",
            "yolo12n",
            "yolov10n",
            "yolo26n",
            "yolov9t",
            "yolov6n",
            "yolo11s",
            "yolov8s",
            "yolov8m",
        ]
    },
    "yolov5n": "model=yolov5nu",
    "yolov5m": "model=yolov5m model.anchors=null ~model.loss +model.loss={box:7.5,cls:0.5,dfl:1.5}",
    "yolov3": "model=yolov3u",
    "yolov8n-p2": "levels=[2,3,4,5]",
    "yolov8n-p6": "levels=[3,4,5,6]",
    "yolo26n-p2": "model=yolo26n levels=[2,3,4,5]",
}
LARGE_MODELS = ("yolo11s", "yolov8s", "yolov8m", "yolov5m", "yolov3")
# (model, optimiser steps). An untrained model's assignments are too uniform to test the loss alone.
CASES = [(name, 2 if name in LARGE_MODELS else 12) for name in MODELS] + [("yolov8n", 0)]


@pytest.fixture(scope="module")
def batch(shared_data):
    files = sorted((shared_data / "nwpu-640" / "images" / "train").iterdir())[::130]
    pixels = [np.array(Image.open(file).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE))) for file in files]
    labels = [
        np.loadtxt(file.parents[2] / "labels" / "train" / f"{file.stem}.txt", ndmin=2) for file in files
    ]
    rows = torch.tensor(np.concatenate(labels), dtype=torch.float32)
    return {
        "img": torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255,
        "batch_idx": torch.cat([torch.full((len(boxes),), float(i)) for i, boxes in enumerate(labels)]),
        "cls": rows[:, :1],
        "bboxes": rows[:, 1:],
    }


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    """The package, with its telemetry, downloads and installs turned off before it is imported."""
    directory = tmp_path_factory.mktemp("yolo")
    (directory / "Ultralytics").mkdir()
    (directory / "Ultralytics" / "settings.json").write_text(json.dumps({"sync": False}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "1")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(directory))
        package = pytest.importorskip("ultralytics", minversion="8.4")
        assert not package.settings["sync"]
        yield package


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0]}, {case[1]} steps")
def case(request):
    return request.param


@pytest.fixture(scope="module")
def reference_model(ultralytics, case, batch):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    name, step_count = case
    torch.manual_seed(0)
    model = DetectionModel(f"{name}.yaml", nc=CLASS_COUNT, verbose=False)
    model.args = get_cfg()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(step_count):
        optimizer.zero_grad()
        model.loss(batch)[0].sum().backward()
        optimizer.step()
    # Real running statistics, or the activations vanish in eval mode and any network would agree.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(batch["img"])
    return model


@pytest.fixture(scope="module")
def checkpoint_file(reference_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "reference_model.pt"
    reference_model.names = {index: f"class {index}" for index in range(CLASS_COUNT)}
    torch.save({"model": reference_model, "ema": None}, path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def loaded_detector(case, checkpoint_file, reference_model, build_detector):
    detector = build_detector(MODELS[case[0]], num_classes=CLASS_COUNT)
    assert load_starting_weights(detector, checkpoint_file, list(reference_model.names.values())) == 1
    return detector


def assert_outputs_close(maps, expected):
    logits = torch.cat([level.flatten(2) for level in maps], 2)
    torch.testing.assert_close(
        logits, torch.cat([expected["boxes"], expected["scores"]], 1), atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_outputs_agree(reference_model, loaded_detector, batch):
    expected, raw = reference_model.eval()(batch["img"])
    head = loaded_detector.eval().head
    maps = loaded_detector(batch["img"])
    if head.has_one_to_one_branch:
        assert_outputs_close(maps, raw["one2one"])
        # By default the reference decodes its one-to-many branch.
        maps, raw = head.one_to_many(loaded_detector.features(batch["img"])), raw["one2many"]
    assert_outputs_close(maps, raw)
    boxes, scores = head.decode(maps)
    decoded = torch.cat([box_convert(boxes, "xyxy", "cxcywh"), scores], 2)
    torch.testing.assert_close(decoded, expected.transpose(1, 2), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_loss_terms_agree(case, reference_model, loaded_detector, batch, compose_settings):
    expected = reference_model.train().loss(batch)[0] / len(batch["img"])
    boxes = box_convert(batch["bboxes"] * IMAGE_SIZE, "cxcywh", "xyxy")
    valid = torch.ones(len(boxes), dtype=torch.bool)
    targets = Targets(boxes, batch["cls"][:, 0].long(), batch["batch_idx"].long(), valid)
    settings = compose_settings(f"{MODELS[case[0]]} recipe.small_box_side={loaded_detector.head.strides[1]}")
    actual = assemble_criterion(settings, loaded_detector.head)(
        loaded_detector.train()(batch["img"]), targets
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_swapped_slots_lose_only_their_own_weights(case, checkpoint_file, build_detector):
    overrides = f"{MODELS[case[0]]} attention=se stem=focus block=elan block_stages=[3]"
    detector = build_detector(overrides, num_classes=CLASS_COUNT)
    records = [record for record in detector.build_records if record.option]
    replaced = [record.module for record in records if record.slot in ("attention", "stem", "block")]
    expected = 1 - sum(map(count_parameters, replaced)) / count_parameters(detector)
    assert load_starting_weights(detector, checkpoint_file) == pytest.approx(expected)
