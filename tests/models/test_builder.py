"""The slot table, the build records, and the architecture list that run ids are computed from."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from rsablate.describe import main as run_describe_command
from rsablate.errors import UserError
from rsablate.models.attention import SqueezeExcite
from rsablate.models.bases import yolov8
from rsablate.models.builder import get_current_builder
from rsablate.models.migration import migrate_target
from rsablate.models.necks import PathAggregation
from rsablate.models.slots import (
    SLOTS,
    Slot,
    SlotKind,
    get_map_shape,
    get_slot_names,
    list_architecture,
    resolve_options,
)
from rsablate.models.upsamplers import Nearest
from rsablate.runs.omitted_keys import select_effective_settings

TOY_OPTION = {"_target_": f"{__name__}.ToyConv"}


class ToyConv(nn.Conv2d):
    def __init__(self, in_channels, out_channels=None, stride=1):
        super().__init__(in_channels, out_channels or in_channels, 1, stride)


@pytest.fixture
def toy_slots(monkeypatch):
    """A new row of the slot table."""
    monkeypatch.setitem(SLOTS, "toy", Slot(SlotKind.INSERTION, get_map_shape, stages_key="toy_stages"))


@pytest.fixture
def settings(compose_settings):
    """Default settings. Request it before `toy_slots`, whose keys conf/ does not have."""
    return select_effective_settings(compose_settings())


def list_stages(detector, slot):
    return [record.stage for record in detector.build_records if record.slot == slot and record.option]


def test_records_state_what_was_built_where(build_detector):
    detector = build_detector("attention=se attention_stages=[3,5] upsampler=csc", device="meta")
    records = [record for record in detector.build_records if record.option]
    assert [(record.slot, record.stage, record.target.split(".")[-1]) for record in records] == [
        ("attention", "backbone.stage3", "SqueezeExcite"),
        ("attention", "backbone.stage5", "SqueezeExcite"),
        ("upsampler.refine", "pyramid_pooling", "CSC"),
        ("upsampler", "top_down.p4", "Nearest"),
        ("upsampler", "top_down.p3", "Nearest"),
        ("neck", "neck", "PathAggregation"),
    ]
    assert (records[0].context, records[0].arguments) == ((64,), {"reduction": 16})
    assert {record.module for record in detector.build_records} <= set(detector.modules())


def test_new_slot_needs_only_a_table_row_and_a_config_group(toy_slots, tmp_path, capsys):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "conv.yaml").write_text(json.dumps(TOY_OPTION))
    (tmp_path / "preset").mkdir()
    (tmp_path / "preset" / "toy.yaml").write_text(
        "# @package _global_\ndefaults: [/toy: conv]\ntoy_stages: [4, pyramid_pooling]\n"
    )
    run_describe_command(["--config-dir", str(tmp_path), "preset=toy", "image_size=64", "json=true"])
    description = json.loads(capsys.readouterr().out)
    assert (description["slots"]["toy"], description["toy_stages"]) == ("conv", [4, "pyramid_pooling"])
    assert [
        (layer["stage"], layer["outputs"]) for layer in description["layers"] if layer["slot"] == "toy"
    ] == [
        ("backbone.stage4", [[128, 4, 4]]),
        ("pyramid_pooling", [[256, 2, 2]]),
    ]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ([3, "bottom_up.p5"], ["backbone.stage3", "bottom_up.p5"]),
        (["neck"], ["bottom_up.p4", "bottom_up.p5"]),
        (["backbone"], [f"backbone.stage{number}" for number in (2, 3, 4, 5)]),
    ],
)
def test_option_replaces_only_the_selected_parts(build_detector, selectors, expected):
    baseline = build_detector().state_dict()
    detector = build_detector(downsampler=TOY_OPTION | {"stride": 2}, downsampler_stages=selectors)
    assert list_stages(detector, "downsampler") == expected
    weights = detector.state_dict()
    assert all(".down." in key for key in baseline.keys() ^ weights.keys())
    assert all(weights[key].equal(baseline[key]) for key in baseline.keys() & weights.keys())


def test_option_skips_stages_without_that_part(build_detector):
    stages = list_stages(build_detector(block=TOY_OPTION), "block")
    assert (stages[0], len(stages)) == ("backbone.stage2", 8)


def test_option_is_validated_against_its_contract(check_settings):
    assert check_settings(downsampler=TOY_OPTION | {"stride": 2}) == []
    with pytest.raises(UserError, match=r"downsampler ToyConv returned \(1, 32, 32, 32\).*\(1, 32, 16, 16\)"):
        check_settings(downsampler=TOY_OPTION | {"stride": 1})
    with pytest.raises(UserError, match=r"downsampler_stages: top_down\.p3 matches no stage"):
        check_settings(downsampler=TOY_OPTION, downsampler_stages=["top_down.p3"])


def test_new_slot_is_in_the_architecture_only_when_filled(settings, toy_slots):
    assert [entry["slot"] for entry in list_architecture(settings | {"toy": {}})] == ["model"]
    assert list_architecture(settings | {"toy": TOY_OPTION, "toy_stages": [4, 3]})[1] == {
        "slot": "toy",
        "stages": ["backbone.stage3", "backbone.stage4"],
        "target": TOY_OPTION["_target_"],
        "arguments": {},
        "revisions": {TOY_OPTION["_target_"]: None},
    }


def test_architecture_has_public_names_and_revisions(compose_settings, monkeypatch):
    monkeypatch.setattr(SqueezeExcite, "revision", 7)
    settings = compose_settings("attention=se upsampler=csc box_loss=siou")
    entries = {entry["slot"]: entry for entry in list_architecture(settings)}
    assert list(entries) == ["attention", "box_loss", "model", "upsampler.refine"]
    assert entries["attention"]["revisions"] == {"rsablate.models.attention.SqueezeExcite": 7}
    assert set(entries["model"]["arguments"]) == {"widths", "depths", "neck_widths", "neck_depth"}
    assert "box_loss" not in [entry["slot"] for entry in list_architecture(settings, inference_only=True)]
    format_1_option = {"_target_": "rsablate.models.attention.se.SqueezeExcite", "reduction": 16}
    assert list_architecture(settings | {"attention": format_1_option}) == list(entries.values())


def test_default_option_enters_the_architecture_with_a_new_revision_or_an_argument(settings, monkeypatch):
    monkeypatch.setattr(Nearest, "revision", 2)
    settings = settings | {"neck": settings["neck"] | {"width": 1}, "attention_stages": [3]}
    assert [entry["slot"] for entry in list_architecture(settings)] == ["model", "neck", "upsampler"]


def test_table_defaults_equal_config_defaults(settings):
    options = resolve_options(settings, get_slot_names())
    assert [name for name, option in options.items() if not option.is_default] == ["model"]
    assert resolve_options({"model": settings["model"]}, get_slot_names()) == options


def test_migration_keeps_targets_that_format_1_did_not_ship():
    assert (
        migrate_target("rsablate.models.bases.yolov7_tiny.yolov7_tiny") == "rsablate.models.bases.yolov7_tiny"
    )
    for target in ("rsablate.models.attention.custom.Gate", "rsablate.models.bases.yolov8", "se.Gate"):
        assert migrate_target(target) == target


def test_path_aggregation_can_be_built_without_a_detector(build_detector):
    build_detector(device="meta")
    assert get_current_builder().records == []
    plan = yolov8([8, 8, 8, 16, 16], [1, 1, 1, 1], [8, 24], 1).neck
    outputs = PathAggregation(plan, Nearest)([torch.rand(2, 16, 4, 4), torch.rand(2, 16, 2, 2)])
    assert [x.shape for x in outputs] == [(2, 8, 4, 4), (2, 24, 2, 2)]


def test_slot_table_imports_no_torch():
    code = "import sys, rsablate.models.slots; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
