import json
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
import pytest
import torch

# Neither has a build for Python 3.15.
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from rsablate import export
from rsablate.assembly.detector import assemble_detector
from rsablate.config.composition import compose_config
from rsablate.config.help import CONFIG_ROOT, list_option_names
from rsablate.data.images import read_image
from rsablate.data.views import compute_view_sizes, resize_and_pad
from rsablate.deployment import onnx_export
from rsablate.deployment.onnx_export import OutputErrors, convert_to_onnx, measure_output_errors
from rsablate.errors import UserError
from rsablate.evaluation.inference import convert_to_images
from rsablate.models.slots import get_slot_names
from rsablate.runs.load import open_run

LIMITS = OutputErrors(boxes=0.01, scores=1e-4)
# These groups constrain each other's options, so they are not combined with the remaining ones.
SEPARATE_GROUPS = [["model"], ["backbone"], ["block", "neck"]]


def list_variants():
    """Return lists of overrides that together select every option of every slot."""
    remaining = [name for name in get_slot_names(inference_only=True) if name not in chain(*SEPARATE_GROUPS)]
    variants = []
    for groups in [*SEPARATE_GROUPS, remaining]:
        overrides = [
            [f"{group}={name}" for name in list_option_names(group, [CONFIG_ROOT]) if name != "model_default"]
            for group in groups
        ]
        variants += [list(filter(None, variant)) for variant in zip_longest(*overrides)]
    return [
        [*variant, "backbone.pretrained=false"] if "backbone=timm" in variant else variant
        for variant in variants
    ]


def build_calibrated_detector(overrides):
    torch.manual_seed(0)
    detector = assemble_detector(compose_config("train", overrides), 3)
    # With initial BatchNorm statistics the activations vanish before the head, so any graph would pass.
    # Without a bias, a deep random network amplifies rounding errors 100 times, in torch too.
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.ones_(module.bias)
    with torch.no_grad():
        detector(torch.rand(8, 3, 96, 96))
    return detector.eval()


@pytest.fixture(scope="module")
def onnx_model(stored_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("导出")
    export.main([f"run={stored_run}", f"out={out}"])
    return (out / "model.onnx").read_bytes()


def test_model_is_fused_has_dynamic_batch_size_and_stores_class_names(onnx_model, stored_run):
    run = open_run(stored_run)
    session = onnxruntime.InferenceSession(onnx_model, providers=["CPUExecutionProvider"])
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    expected = {
        "class_names": run.class_names,
        "image_size": 64,
        "confidence": 0.25,
        "nms_iou": 0.7,
        "needs_nms": True,
    }
    assert metadata.items() >= (expected | {"run": stored_run.name, "tile_size": None}).items()
    boxes, scores = session.run(["boxes", "scores"], {"images": np.zeros((5, 3, 64, 64), np.float32)})
    assert (boxes.shape, scores.shape) == ((5, 84, 4), (5, 84, len(run.class_names)))
    assert "BatchNormalization" not in {node.op_type for node in onnx.load_from_string(onnx_model).graph.node}
    assert b"detector.py" not in onnx_model


def test_model_that_differs_from_torch_is_not_written(onnx_model, stored_run, monkeypatch, tmp_path, capsys):
    run = open_run(stored_run)
    monkeypatch.setattr(onnx_export, "convert_to_onnx", lambda *_: onnx_model)
    run.detector.head.get_output_layers()[0].bias.data += 5
    monkeypatch.setattr("rsablate.runs.load.open_run", lambda *_: run)
    monkeypatch.setattr(onnx_export, "_find_failing_option", lambda *_: None)
    (tmp_path / "model.onnx").write_text("previous model")
    with pytest.raises(SystemExit):
        export.main([f"run={stored_run}", f"out={tmp_path}"])
    assert "differs from torch" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous model"]


def test_earlier_models_are_kept(run, monkeypatch, capsys):
    monkeypatch.setattr("rsablate.runs.load.open_run", lambda *_: None)
    monkeypatch.setattr(onnx_export, "export_run", lambda _, side: (str(side).encode(), LIMITS))
    for arguments in ([], ["image_size=256"], [], ["image_size=96", f"out={run / 'model.onnx'}"]):
        export.main([f"run={run}", *arguments])
    actual = {path.relative_to(run).as_posix(): path.read_text() for path in run.rglob("*.onnx")}
    assert actual == {"model.onnx": "96", "model-256.onnx": "256", "backup-1/model.onnx": "64"}
    assert capsys.readouterr().out.count(str(run / "backup-1")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [lambda x: x * 2 if x.mean() > 0 else x, lambda x: x + 9 * torch.rand_like(x)],
    ids=["branch", "random"],
)
def test_error_names_the_option_that_cannot_be_exported(stored_run, monkeypatch, forward):
    choices = {"attention": "se", "upsampler": "bilinear"}
    detector = build_calibrated_detector([f"{group}={name}" for group, name in choices.items()])
    monkeypatch.setattr(type(detector.get_slot_modules("attention")[0]), "forward", lambda _, x: forward(x))
    run = open_run(stored_run)
    run = replace(run, detector=detector, result=run.result.model_copy(update={"choices": choices}))
    with pytest.raises(
        UserError, match=r"cannot be exported: attention=se \(\w+ at .* does not support ONNX"
    ):
        onnx_export.export_run(run, 64)


@pytest.mark.slow
def test_metadata_of_a_head_without_nms(stored_run):
    run = replace(open_run(stored_run), detector=build_calibrated_detector(["model=yolov10n"]))
    model, _ = onnx_export.export_run(run, 64)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load_from_string(model).metadata_props}
    assert (metadata["needs_nms"], metadata["nms_iou"]) == (False, None)


@pytest.mark.slow
@pytest.mark.parametrize("variant", list_variants(), ids="-".join)
def test_every_option_exports(variant):
    detector = build_calibrated_detector(variant)
    model, images = convert_to_onnx(detector, 96, {}), torch.rand(3, 3, 96, 96)
    errors = measure_output_errors(model, detector, images)
    print(variant, errors)
    assert np.less_equal(errors, LIMITS).all()
    with torch.no_grad():
        boxes, _ = detector.head.decode(detector(images))
    assert (boxes[0] - boxes[1]).abs().max() > 100 * LIMITS.boxes


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["scs_yolo", "ema_slim_yolo"])
def test_presets_match_torch_on_real_images(get_nwpu_run, shared_data, tmp_path, preset):
    run = open_run(get_nwpu_run(epochs=3, preset=preset))
    export.main([f"run={run.directory.path}", f"out={tmp_path / 'a.onnx'}"])
    side, views = run.image_size, []
    for image in map(read_image, sorted(shared_data.glob("nwpu-640/images/val/*"))[::8]):
        views.append(
            resize_and_pad(image, compute_view_sizes(np.array([image.shape[1::-1]]), None, side)[0], side)
        )
    errors = measure_output_errors(
        (tmp_path / "a.onnx").read_bytes(), run.detector, convert_to_images(np.stack(views), "cpu")
    )
    print(f"{preset}, {len(views)} images at {side} px, mAP50 {run.result.metrics['map50']:.3f}: {errors}")
    assert max(errors.boxes / side, errors.scores) <= 1e-3
