"""The newer bases, head options and starting weights through `train` and the ONNX export."""

import json
import shutil

import pytest
import torch
import yaml

from rsablate import train
from rsablate.runs.load import open_run

pytestmark = pytest.mark.slow
TIMM_NAME = "mobilenetv4_conv_small_035"


def train_results(arguments, runs_directory):
    """Train, and return the results in `runs_directory` by their directory."""
    train.main([*arguments, f"runs_dir={runs_directory}", f"reports_dir={runs_directory.parent / 'reports'}"])
    return {path.parent: json.loads(path.read_bytes()) for path in runs_directory.glob("*/result.json")}


@pytest.fixture
def run_arguments(tiny_run):
    return [argument for argument in tiny_run if not argument.startswith(("runs_dir", "reports_dir"))]


@pytest.mark.parametrize(
    "overrides",
    [
        "model=yolo12n head=seam",
        "model=yolov10n",
        "model=yolo26n",
        "model=yolov9t head=shared_conv",
        "backbone=timm head=dyhead head.depth=1",
    ],
)
def test_onnx_export_agrees_with_torch(build_detector, overrides):
    onnx_export = pytest.importorskip("rsablate.deployment.onnx_export")
    detector, images = build_detector(overrides), torch.rand(8, 3, 96, 96)
    with torch.no_grad():
        for module in detector.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        for name, parameter in detector.named_parameters():
            if ".offsets." in name:
                parameter.normal_(std=0.05)
        detector(images)
    model = onnx_export.convert_to_onnx(detector.eval(), 96, {})
    errors = onnx_export.measure_output_errors(model, detector, images[:3])
    assert errors.boxes < 96 * onnx_export.TOLERANCE
    assert errors.scores < onnx_export.TOLERANCE


def test_timm_run_is_identified_by_its_weights_and_opens_without_them(run_arguments, tmp_path):
    timm = pytest.importorskip("timm")
    files = [tmp_path / f"{name}.pth" for name in ("first", "second", "copy")]
    for file in files[:2]:
        torch.save(timm.create_model(TIMM_NAME).state_dict(), file)
    shutil.copy(files[0], files[2])
    arguments = [*run_arguments, "epochs=1", "backbone=timm", f"backbone.name={TIMM_NAME}"]
    run_counts = []
    for file in files:
        results = train_results([*arguments, f"backbone.pretrained={file}"], tmp_path / "runs")
        run_counts.append(len(results))
        file.unlink()
    assert run_counts == [1, 2, 2]
    for directory, result in results.items():
        assert 0.1 < result["pretrained_share"] < 1
        assert str(tmp_path) not in json.dumps(result["settings"])
        assert open_run(directory).detector.backbone.body.name == TIMM_NAME


def test_fine_tuning_on_reversed_class_indices_keeps_each_class(run_arguments, tiny_data, tmp_path):
    (source_directory,) = train_results(run_arguments, tmp_path / "source")
    source = open_run(source_directory)
    root, last_index = shutil.copytree(tiny_data, tmp_path / "reversed"), len(source.class_names) - 1
    description = yaml.safe_load((root / "data.yaml").read_text()) | {"names": source.class_names[::-1]}
    (root / "data.yaml").write_text(yaml.safe_dump(description))
    for path in root.glob("labels/*/*.txt"):
        rows = [line.split(maxsplit=1) for line in path.read_text().splitlines()]
        path.write_text("".join(f"{last_index - int(index)} {box}\n" for index, box in rows))
    overrides = [f"data.root={root}", f"weights={source_directory}", "epochs=1", "recipe.lr=1e-9"]
    ((directory, result),) = train_results([*run_arguments, *overrides], tmp_path / "tuned").items()
    assert result["pretrained_share"] == 1
    actual, expected = (run.detector.head.get_output_layers()[0] for run in (open_run(directory), source))
    torch.testing.assert_close(actual.weight, expected.weight.flip(0), atol=1e-3, rtol=0)


def test_pretrained_mobilenet_reaches_70_map50_in_10_epochs(shared_data, tmp_path):
    arguments = ["data=yolo", f"data.root={shared_data / 'nwpu-640'}", "image_size=320", "epochs=10"]
    arguments += ["backbone=timm", "backbone.name=mobilenetv4_conv_small.e2400_r224_in1k"]
    (result,) = train_results(arguments, tmp_path / "runs").values()
    assert result["metrics"]["map50"] >= 0.70
