"""Where options are built: levels, stage names, attention inside blocks, and a slot that is filled twice."""

import pytest
import torch
from torch import nn

from rsablate.assembly.weights import load_starting_weights
from rsablate.evaluation.cost import count_parameters
from rsablate.models.activations import GELU
from rsablate.models.blocks import C3k2, Conv, Focus, RepNCSPELAN
from rsablate.models.heads import BINS
from rsablate.models.migration import migrate_weights
from rsablate.models.slots import list_architecture


@pytest.fixture(scope="module")
def base_weights(build_detector):
    return build_detector().state_dict()


def list_options(detector, slot):
    return [
        (record.stage, type(record.module).__name__)
        for record in detector.build_records
        if record.slot == slot and record.option
    ]


@pytest.mark.parametrize(
    ("neck", "expected"),
    [("bifpn", 266_892), ("bifpn_concat", 1_003_273), ("asf", 1_027_723), ("afpn", 508_565)],
)
def test_neck_has_its_reference_parameter_count(build_detector, neck, expected):
    assert count_parameters(build_detector(f"neck={neck}", device="meta").neck) == expected


def test_blocks_have_their_reference_parameter_counts():
    with torch.device("meta"):
        modules = [
            Focus(3, 64),
            C3k2(32, 64, expansion=0.25),
            C3k2(128, 128, nested=True),
            RepNCSPELAN(64, 64, 3),
        ]
    assert list(map(count_parameters, modules)) == [7_040, 6_640, 87_040, 65_216]


def test_focus_equals_a_strided_convolution_of_size_6():
    focus, x = Focus(3, 8), torch.rand(1, 3, 8, 8)
    focus.projection = focus.projection.conv
    # Input channel (2 * column + row) * 3 + c holds the phase (row, column) of channel c.
    kernel = focus.projection.weight.view(8, 2, 2, 3, 3, 3).permute(0, 3, 4, 2, 5, 1).reshape(8, 3, 6, 6)
    torch.testing.assert_close(focus(x), nn.functional.conv2d(x, kernel, stride=2, padding=2))


@pytest.mark.parametrize(("levels", "expected"), [([2, 3, 4, 5], 3_354_144), ([3, 4, 5, 6], 4_984_352)])
def test_levels_give_the_reference_parameter_counts(build_detector, levels, expected):
    detector = build_detector(num_classes=80, device="meta", levels=levels)
    assert count_parameters(detector) == expected - BINS
    assert detector.head.strides == tuple(2**level for level in levels)


def test_added_level_renames_no_weight_and_keeps_initial_weights(build_detector, base_weights):
    weights = build_detector(levels=[2, 3, 4, 5]).state_dict()
    assert base_weights.keys() <= weights.keys()
    # The class branches follow the width of the finest level.
    changed_keys = [key for key, tensor in base_weights.items() if not weights[key].equal(tensor)]
    assert all(key.startswith("head.class_branches") for key in changed_keys)


@pytest.mark.parametrize(
    ("stage_count", "stored", "expected"),
    [
        (5, "0 1 2 3", "p2 0 1 2"),
        (5, "0 1", "1 2"),
        (5, "0 1 2", "0 1 2"),
        (4, "0 1", "0 1"),
        (5, "1 2", "1 2"),
    ],
)
def test_format_1_head_branches_are_migrated_to_their_levels(stage_count, stored, expected):
    def make_weights(keys):
        branches = {f"head.outputs.{key}.bias": index for index, key in enumerate(keys.split())}
        return branches | {f"backbone.stages.stage{stage_count}.down.conv.weight": -1}

    assert migrate_weights(make_weights(stored), make_weights(expected)) == make_weights(expected)
    # A user's head may number its branches as format 1 did.
    assert migrate_weights(make_weights(stored), make_weights(stored)) == make_weights(stored)


def test_custom_head_with_numbered_branches_loads_its_own_weights(build_detector, tmp_path):
    detector = build_detector("levels=[2,3,4,5]")
    detector.head.box_branches = nn.ModuleList(detector.head.box_branches.values())
    detector.head.class_branches = nn.ModuleDict(
        zip("0123", detector.head.class_branches.values(), strict=True)
    )
    torch.save(detector.state_dict(), tmp_path / "weights.pt")
    assert load_starting_weights(detector, tmp_path / "weights.pt") == 1


def test_dropped_level_takes_its_stage_and_anchors_follow_the_levels(build_detector):
    detector = build_detector("model=yolov7_tiny", levels=[2, 3, 4])
    assert list(detector.backbone.stages) == ["stage1", "stage2", "stage3", "stage4"]
    assert detector.head.anchors[:, 0].tolist() == [[5, 6.5], [10, 13], [30, 61]]


@pytest.mark.slow
@pytest.mark.parametrize("levels", [[2, 3, 4, 5], [2, 3, 4], [3, 4, 5, 6], [2, 3, 4, 5, 6], [4, 5]], ids=str)
def test_every_base_takes_other_levels(build_detector, model_option, levels):
    detector = build_detector(model_option, device="meta", levels=levels).eval()
    maps = detector(torch.empty(1, 3, 128, 192, device="meta"))
    assert [x.shape[2:] for x in maps] == [(128 >> level, 192 >> level) for level in levels]


def test_placement_is_in_the_architecture_unless_it_is_neutral(compose_settings):
    def get_architecture(**replaced):
        return list_architecture(compose_settings("attention=se", **replaced))

    baseline, second = get_architecture(), {"attention": compose_settings("attention=se")["attention"]}
    assert get_architecture(levels=[3, 4, 5], block_stages=["neck"], second={"block_stages": [3]}) == baseline
    variants = [
        get_architecture(levels=[2, 3, 4, 5]),
        get_architecture(levels=[2, 3, 4]),
        get_architecture(attention_in_block=True),
        get_architecture(second=second | {"attention_stages": ["neck"]}),
        get_architecture(second=second | {"attention_stages": ["head"]}),
    ]
    assert len({str(architecture) for architecture in [baseline, *variants]}) == 6


def test_slots_filled_twice_at_named_stages_change_no_other_weight(
    build_detector, check_settings, base_weights
):
    overrides = (
        "attention=se attention_stages=[pyramid_pooling,head] attention@second.attention=eca "
        "second.attention_stages=[top_down.p3,bottom_up,head.p3] "
        "upsampler=bilinear upsampler@second.upsampler=nearest second.upsampler_stages=top_down.p4"
    )
    detector = build_detector(overrides)
    se, eca = "SqueezeExcite", "EfficientChannelAttention"
    assert list_options(detector, "attention") == [
        ("pyramid_pooling", se), ("top_down.p3", eca), ("bottom_up.p4", eca), ("bottom_up.p5", eca),
        ("head.p3", se), ("head.p3", eca), ("head.p4", se), ("head.p5", se),
    ]  # fmt: skip
    assert list_options(detector, "upsampler") == [("top_down.p4", "Nearest"), ("top_down.p3", "Bilinear")]
    weights = detector.state_dict()
    assert all(weights[key].equal(tensor) for key, tensor in base_weights.items())
    assert check_settings(overrides) == []


def test_attention_in_block_scales_the_residual_branch_of_each_bottleneck(build_detector, base_weights):
    detector = build_detector("attention=se", attention_stages=[3], attention_in_block=True).eval()
    assert list_options(detector, "attention") == [("backbone.stage3", "SqueezeExcite")] * 2
    weights = detector.state_dict()
    assert all(weights[key].equal(tensor) for key, tensor in base_weights.items())
    bottleneck, x = detector.backbone.stages["stage3"].block.chain[0], torch.rand(1, 32, 4, 4)
    attention = detector.get_slot_modules("attention")[0]
    torch.testing.assert_close(bottleneck(x), x + attention(bottleneck[1](bottleneck[0](x))))


def test_activation_replaces_every_function_except_those_of_attention(build_detector):
    detector = build_detector("model=yolov7_tiny activation=gelu attention=ca", device="meta")
    types = {
        name: type(module.activation) for name, module in detector.named_modules() if isinstance(module, Conv)
    }
    assert types.pop("backbone.inserted.stage5.attention.squeeze") is nn.Hardswish
    assert set(types.values()) == {GELU}
