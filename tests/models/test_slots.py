"""Slot options in complete detectors: initial weights, memory format and validation errors."""

import re

import pytest
import torch
from torch import nn

from rsablate.assembly.detector import assemble_criterion
from rsablate.errors import UserError
from rsablate.losses import Targets
from rsablate.models.detector import fuse_detector

# By slot, the pattern of the weight keys that an option may replace or resize.
REPLACED_KEYS = {
    "backbone": r"backbone|neck",
    "stem": r"stage1\.down",
    "downsampler": r"\.down\.",
    "block": r"\.block\.",
    "bottleneck": r"\.chain\.",
    "pyramid_pooling": r"backbone\.pool",
    "head": r"^head",
    "neck=slim_pan": r"neck\.bottom_up",
    "neck=fpn": r"neck\.bottom_up",
    "neck=bifpn_concat": r"neck\.bottom_up\.p4\.block",
    "neck=bifpn": r"^(neck|head)",
    "neck=asf": r"^neck",
    "neck=afpn": r"^neck",
}


class NotAModule:
    pass


@pytest.fixture(scope="module")
def base_weights(build_detector):
    return build_detector().state_dict()


def test_option_changes_no_other_initial_weight(build_detector, base_weights, slot_option):
    weights = build_detector(slot_option).state_dict()
    pattern = REPLACED_KEYS.get(slot_option) or REPLACED_KEYS.get(slot_option.partition("=")[0])
    for name, tensor in base_weights.items():
        assert (pattern and re.search(pattern, name)) or weights[name].equal(tensor), name


def test_slots_have_independent_random_streams(build_detector):
    alone = build_detector("model=yolov7_tiny attention=se upsampler=carafe").state_dict()
    together = build_detector(
        "model=yolov7_tiny attention=se upsampler=carafe neck=slim_pan attention_stages=[3,5]"
    )
    shared = {name: tensor for name, tensor in together.state_dict().items() if name in alone}
    assert {name.split(".")[0] for name in shared} == {"backbone", "neck", "head"}
    assert "backbone.inserted.stage5.attention.excite.0.weight" in shared
    assert all(alone[name].equal(tensor) for name, tensor in shared.items())


def test_seeds_and_layers_of_equal_shape_differ_and_global_generator_is_unchanged(
    build_detector, base_weights
):
    state = torch.get_rng_state()
    other = build_detector(seed=1).state_dict()
    assert torch.get_rng_state().equal(state)
    convolutions = [name for name in other if name.endswith("conv.weight")]
    assert not any(other[name].equal(base_weights[name]) for name in convolutions)
    assert len({other[name].flatten()[0].item() for name in convolutions}) == len(convolutions)


def test_module_keeps_its_own_initialisation(build_detector):
    upsamplers = build_detector("upsampler=dysample").get_slot_modules("upsampler")
    deviations = [upsampler.offset.weight.std().item() for upsampler in upsamplers]
    assert deviations == pytest.approx([0.001, 0.001], rel=0.1)


def test_option_stays_channels_last_and_bfloat16_and_can_be_captured(
    build_detector, check_settings, slot_option, monkeypatch
):
    # Validation then treats the built-in modules as a user's, and checks their evaluation mode too.
    monkeypatch.setattr("rsablate.assembly.validation.get_revision", lambda target: None)
    detector = build_detector(slot_option).to(memory_format=torch.channels_last)
    outputs = []
    for module in (
        record.module for record in detector.build_records if record.slot not in ("backbone", "neck", "head")
    ):
        module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    with torch.autocast("cpu", torch.bfloat16):
        outputs += detector.features(torch.rand(2, 3, 64, 96).contiguous(memory_format=torch.channels_last))
    assert all(x.dtype == torch.bfloat16 and x.stride(1) == 1 for x in outputs)
    assert check_settings(slot_option) == []


def test_slots_work_together_on_yolov7_tiny(check_settings):
    assert check_settings("preset=scs_yolo neck=slim_pan attention_stages=[1,3,5]") == []


@pytest.mark.slow
@pytest.mark.parametrize("model", ["yolov8n", "yolov7_tiny"])
def test_every_option_lowers_the_loss(build_detector, compose_settings, model, slot_option):
    overrides = f"model={model} {slot_option} image_size=64"
    if model == "yolov7_tiny" and slot_option.startswith("bottleneck="):
        overrides += " block=c3"  # ELAN has no bottlenecks
    detector = build_detector(overrides)
    criterion = assemble_criterion(compose_settings(overrides), detector.head)
    boxes = torch.tensor([[8.0, 8, 40, 32], [24, 16, 56, 60]])
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    targets = Targets(boxes, torch.tensor([0, 1]), torch.tensor([0, 1]), torch.ones(2, dtype=torch.bool))
    optimizer = torch.optim.Adam(detector.parameters(), 1e-3, fused=True)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        loss = criterion(detector(images), targets).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    "overrides", ["preset=ema_slim_yolo attention=ca", pytest.param("model=yolov7", marks=pytest.mark.slow)]
)
def test_fusing_changes_no_output(build_detector, overrides):
    detector = build_detector(overrides).double()
    images = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)).double()
    norms = [module for module in detector.modules() if isinstance(module, nn.BatchNorm2d)]
    assert {(norm.eps, norm.momentum) for norm in norms} == {(1e-3, 0.03)}
    with torch.no_grad():
        # Real statistics: under the initial ones the activations vanish, and any folding would pass.
        for norm in norms:
            norm.momentum = 1.0
        detector(images)
        folded = fuse_detector(detector)
        assert detector.training
        torch.testing.assert_close(folded(images), detector.eval()(images))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())


def test_fourth_neck_width_adds_a_stride_4_level(build_detector, check_settings):
    overrides = "model.neck_widths=[32,64,128,256] neck=slim_pan"
    detector = build_detector(overrides)
    assert detector.head.strides == (4, 8, 16, 32)
    features = detector.extract_features(torch.rand(2, 3, 64, 64))
    assert {level: x.shape[1:3] for level, x in features.items()} == {
        2: (32, 16),
        3: (64, 8),
        4: (128, 4),
        5: (256, 2),
    }
    assert check_settings(overrides) == []


def test_yolov6_upsamples_by_transposed_convolution_unless_overridden(compose_settings):
    assert compose_settings("model=yolov6n")["upsampler"]["_target_"].endswith("Transposed")
    assert compose_settings("model=yolov6n upsampler=nearest")["upsampler"]["_target_"].endswith("Nearest")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=yolov3 neck=slim_pan", "slim_pan replaces the bottom-up path.*neck.extent=whole"),
        ("neck=slim_pan neck.extent=all", "bottom_up or whole, not 'all'"),
        ("attention=ema attention.groups=7", "attention.*groups=7 must divide the stage's 256"),
        ("attention=se +attention.ratio=4", "attention.*SqueezeExcite.*ratio"),
        ("attention=se attention._target_=nowhere.Module", "attention nowhere.Module.*No module named"),
        ("upsampler=csc upsampler.refine.order=random", "upsampler.*slices or unshuffle"),
        ("upsampler=carafe upsampler.window=4", "window=4 and kernel=3 must both be odd"),
        (f"attention._target_={__name__}.NotAModule", "must derive from torch.*Module"),
        ("model.neck_widths=[64]", "neck_widths needs 2 to 5 entries"),
        ("attention_stages=[6]", "attention_stages: 6 matches no stage.*backbone.stage5"),
        ("attention_stages=[4,4]", "distinct stages"),
        ("attention=se attention_stages=[]", "attention=none"),
        ("attention_stages=5", r"such as attention_stages=\[3,4,5\]"),
        ("model=yolov5n model.neck_widths=[32,64,128,256]", "model.anchors needs one row for each"),
        (
            "model=yolov7_tiny attention=se attention_in_block=true",
            "attention=se with attention_in_block=true conflicts with model=yolov7_tiny",
        ),
        ("neck=afpn upsampler=carafe", "upsampler=carafe conflicts with neck=afpn on model=yolov8n"),
        (
            "attention=se levels=[2,3,4]",
            r"5 matches no stage of model=yolov8n with levels=\[2,3,4\]. attention=se",
        ),
        ("block_stages=[top_down.p2]", r"block_stages: top_down\.p2 matches no stage"),
        ("levels=[3,5]", "consecutive levels from 2 to 6"),
        ("levels=[3,4,5,6] image_size=96", r"image_size=96 conflicts with .*levels=\[3,4,5,6\].*such as 128"),
        ("block@second.block=c3", r"needs its stages, such as second\.block_stages"),
        (
            "block=c2f block_stages=[3] block@second.block=c3 second.block_stages=[backbone]",
            "block=c2f conflicts with second.block=c3: both select backbone.stage3",
        ),
    ],
)
def test_invalid_settings_are_rejected_by_name(build_detector, overrides, message):
    with pytest.raises(UserError, match=message):
        build_detector(overrides, device="meta")
