"""Classes written for Ultralytics, in every slot that takes them, from a YAML file with only `_target_`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rsablate.assembly.detector import assemble_criterion, assemble_detector
from rsablate.assembly.validation import check_variant
from rsablate.evaluation.cost import count_parameters
from rsablate.runs.load import open_run

MODULE_DIRECTORY = Path(__file__).with_name("pasted")
CLASS_NAMES = {
    "attention": "GroupGate",
    "block": "Stack",
    "bottleneck": "Unit",
    "downsampler": "Conv",
    "stem": "SliceDown",
    "pyramid_pooling": "Pool",
    "upsampler": "ShuffleUp",
}


@pytest.fixture(autouse=True)
def import_pasted_modules(monkeypatch):
    monkeypatch.syspath_prepend(MODULE_DIRECTORY)


def make_options(**class_names):
    return {slot: {"_target_": f"pasted_modules.{name}"} for slot, name in class_names.items()}


def test_pasted_classes_receive_their_context_and_pass_validation(compose_settings):
    settings = compose_settings(
        block_stages=[3, "top_down.p3"], attention_stages=[4], **make_options(**CLASS_NAMES)
    )
    detector = assemble_detector(settings, 4)
    assert check_variant(detector, assemble_criterion(settings, detector.head), 64) == []
    stacks = [block for block in detector.get_slot_modules("block") if type(block).__name__ == "Stack"]
    assert [[unit.add for unit in stack.m] for stack in stacks] == [[True, True], [False]]
    convolution = detector.get_slot_modules("downsampler")[0].conv
    assert (convolution.kernel_size, convolution.stride) == ((3, 3), (2, 2))
    assert detector.backbone.pool.m.kernel_size == 5
    # Only the modules that need it leave the channels-last format, and their outputs return to it.
    assert {
        type(module).__name__ for module in detector.modules() if hasattr(module, "needs_contiguous_format")
    } == {"GroupGate", "ShuffleUp"}
    gate = detector.to(memory_format=torch.channels_last).get_slot_modules("attention")[0]
    assert convolution.weight.stride(1) == gate(torch.rand(2, 128, 4, 4)).stride(1) == 1


def test_pasted_bottleneck_has_the_widths_of_the_one_that_it_replaces(build_detector):
    pasted = build_detector(**make_options(bottleneck="Unit"))
    bias_count = sum(2 * unit.cv2.conv.out_channels for unit in pasted.get_slot_modules("bottleneck"))
    assert count_parameters(pasted) - bias_count == count_parameters(build_detector(device="meta"))


def test_parameters_that_are_not_context_keep_their_defaults_and_keys_win(build_detector):
    def build_module(slot, name, **keys):
        option = make_options(**{slot: name})[slot] | keys
        return build_detector(device="meta", **{slot: option}).get_slot_modules(slot)[0]

    assert build_module("attention", "SpatialGate").conv.kernel_size == (7, 7)
    assert build_module("attention", "EnergyGate").e_lambda == 1e-4
    assert not list(build_module("attention", "ArgumentFreeGate").parameters())
    convolution = build_module("downsampler", "RequiredDown", k=5).conv
    assert (convolution.weight.shape, convolution.stride) == ((32, 16, 5, 5), (2, 2))


@pytest.mark.slow
def test_attention_in_block_follows_a_pasted_bottleneck(check_settings):
    options = make_options(bottleneck="Unit", attention="GroupGate")
    assert check_settings(attention_in_block=True, **options) == []


@pytest.mark.slow
def test_pasted_classes_train_and_the_stored_run_opens_and_exports(tmp_path):
    directory = tmp_path / "modules"
    for slot, name in CLASS_NAMES.items():
        (directory / slot).mkdir(parents=True)
        (directory / slot / "pasted.yaml").write_text(f"_target_: pasted_modules.{name}\n")
    (directory / "pasted_modules.py").write_bytes((MODULE_DIRECTORY / "pasted_modules.py").read_bytes())

    def run_command(name, *arguments):
        command = [sys.executable, "-m", f"rsablate.{name}", "--config-dir", str(directory), *arguments]
        subprocess.run(command, cwd=tmp_path, check=True)

    slots = [f"{slot}=pasted" for slot in CLASS_NAMES]
    run_command(
        "train",
        *slots,
        "block_stages=[neck]",
        "levels=[2,3,4]",
        "attention_stages=[4]",
        "epochs=1",
        "image_size=64",
    )
    (weights_file,) = tmp_path.glob("runs/*/weights.pt")
    run_command("export", f"run={weights_file.parent}")
    assert list(tmp_path.rglob("*.onnx"))
    detector = open_run(weights_file.parent, [MODULE_DIRECTORY]).detector
    assert not detector.get_slot_modules("attention")[0].gain.eq(1).all()
