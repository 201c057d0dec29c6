"""The describe command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rsablate.describe import main
from rsablate.reporting.figures.network import group_layers

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_json_is_one_object_whose_layer_parameters_sum_to_the_total(capsys):
    main(
        ["preset=scs_yolo", "num_classes=4", "image_size=64", "attention_stages=5", "data=nwpu", "json=true"]
    )
    description = json.loads(capsys.readouterr().out)
    assert description["params"] == sum(layer["params"] for layer in description["layers"]) == 6_876_386
    assert description["gflops"] == pytest.approx(0.137, abs=1e-3)
    assert description["attention_stages"] == [5]
    layers = [(layer["stage"], layer["slot"], layer["type"]) for layer in description["layers"]]
    assert layers[0] == ("backbone.stage1", "stem", "Conv")
    assert layers[9:12] == [
        ("backbone.stage5", "attention", "SMCA"),
        ("pyramid_pooling", "pyramid_pooling", "CrossStage"),
        ("pyramid_pooling", "upsampler.refine", "CSC"),
    ]
    assert description["slots"]["upsampler"] == "csc"
    assert description["layers"][-1]["outputs"] == [[27, 8, 8], [27, 4, 4], [27, 2, 2]]


@pytest.mark.slow
def test_changed_layers_and_stage_names_are_listed_and_drawn(capsys, tmp_path):
    overrides = ["levels=[2,3,4,5]", "attention=se", "attention_in_block=true", "image_size=64"]
    main([*overrides, f"out={tmp_path}", "json=true"])
    description = json.loads(capsys.readouterr().out)
    changed_stages = {layer["stage"] for layer in description["layers"] if layer["changed"]}
    assert changed_stages == {"backbone.stage5", "top_down.p2", "bottom_up.p3"}
    assert description["stage_names"]["upsampler_stages"] == ["top_down.p4", "top_down.p3", "top_down.p2"]
    nodes = {node.stage: node for node in group_layers(description["layers"])}
    assert nodes["backbone.stage5"].lines == [("Conv", False), ("C2f-SE", True)]
    assert {source.stage for source in nodes["bottom_up.p5"].sources} == {"bottom_up.p4", "pyramid_pooling"}
    assert "C2f-SE" in (tmp_path / "network.svg").read_text(encoding="utf-8")
    assert (tmp_path / "network.pdf").read_bytes().startswith(b"%PDF")


def test_text_lists_second_stages_and_marks_a_head_with_other_levels(capsys):
    main(["levels=[3,4]", "attention@second.attention=se", "second.attention_stages=[neck]", "image_size=64"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["second.attention_stages", "['neck']"] in rows
    assert ["*", "head", "head"] in [row[:3] for row in rows]


@pytest.mark.parametrize("override", ["num_classes=0", "image_size=100", "image_size=32", "seed=-1"])
def test_invalid_number_is_rejected(capsys, override):
    with pytest.raises(SystemExit) as exit_info:
        main([override])
    assert exit_info.value.code == 2
    assert override in capsys.readouterr().err


def test_custom_modules_are_found_from_any_working_directory(tmp_path):
    slots = ["attention=strip_gate", "neck=summed_pyramid", "upsampler=smoothed", "box_loss=power_iou"]
    command = [
        sys.executable,
        "-B",
        "-m",
        "rsablate.describe",
        "--config-dir",
        EXAMPLES,
        *slots,
        "image_size=64",
    ]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert all(
        text in output for text in ("StripGate", "SmoothedNearest", "neck.exits.2", "power_iou", "gflops")
    )
    assert not list(tmp_path.iterdir())
