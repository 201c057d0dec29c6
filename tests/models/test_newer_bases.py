"""The bases since YOLOv9, and the larger sizes: their reference sizes, and slots and levels on them."""

import pytest
import torch

from rsablate.evaluation.cost import count_gflops, count_parameters
from rsablate.models.detector import fuse_detector
from rsablate.models.heads import BINS

# Parameters and fused GFLOPs with 4 classes, then parameters with 80, as trained and fused.
# The references store the 16 bins of a head as weights.
REFERENCE = {
    "yolo11n": (2_590_620 - BINS, 6.375, 2_624_080 - BINS, 2_616_248 - BINS),
    "yolo11s": (9_429_340 - BINS, 21.426, 9_458_752 - BINS, 9_443_760 - BINS),
    "yolo12n": (2_568_828 - BINS, 7.304, 2_602_288 - BINS, 2_590_824 - BINS),
    "yolov10n": (2_708_600 - BINS, 6.590, 2_775_520 - BINS, 2_299_264 - BINS),
    "yolo26n": (2_505_360, 5.313, 2_572_280, 2_408_932),
    "yolov9t": (2_006_188 - BINS, 7.600, 2_128_720 - BINS, 2_094_000 - BINS),
    "yolov8m": (25_858_636 - BINS, 78.692, 25_902_640 - BINS, 25_886_080 - BINS),
    "yolov5m model.anchors=null": (25_067_452 - BINS, 63.961, 25_111_456 - BINS, 25_091_536 - BINS),
    "yolov3u": (103_695_548 - BINS, 282.222, 103_754_144 - BINS, 103_725_920 - BINS),
    "yolo26n levels=[2,3,4,5]": (2_516_768, 6.559, 2_662_400, 2_474_296),
}
SMALL_MODELS = ("yolo11n", "yolo12n", "yolov10n", "yolo26n", "yolov9t")


@pytest.mark.parametrize("model", SMALL_MODELS)
def test_small_bases_have_their_reference_parameters(build_detector, model):
    assert count_parameters(build_detector(f"model={model}")) == REFERENCE[model][0]


@pytest.mark.slow
@pytest.mark.parametrize("model", REFERENCE)
def test_bases_have_their_reference_sizes(build_detector, model):
    parameter_count, gflops, *coco_counts = REFERENCE[model]
    detector = build_detector(f"model={model}", device="meta")
    assert count_parameters(detector) == parameter_count
    # The references include 0.001 GFLOPs for the expectation over the bins.
    assert count_gflops(fuse_detector(detector), 640) == pytest.approx(gflops, abs=1.6e-3)
    coco = build_detector(f"model={model}", num_classes=80, device="meta")
    assert [count_parameters(coco), count_parameters(fuse_detector(coco))] == coco_counts


@pytest.mark.slow
def test_yolov5m_has_its_reference_parameters(build_detector):
    counts = [count_parameters(build_detector("model=yolov5m", count, "meta")) for count in (4, 80)]
    assert counts == [20_883_441, 21_190_557]


@pytest.mark.slow
@pytest.mark.parametrize("model", SMALL_MODELS)
@torch.no_grad()
def test_fusing_keeps_the_outputs(build_detector, model):
    detector, images = build_detector(f"model={model}").double(), torch.rand(2, 3, 64, 96).double()
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    detector(images)
    torch.testing.assert_close(fuse_detector(detector)(images), detector.eval()(images))


@pytest.mark.slow
@pytest.mark.parametrize("model", [*SMALL_MODELS, "yolov3u"])
@pytest.mark.parametrize(
    "overrides",
    [
        "levels=[2,3,4] attention=se attention_stages=[backbone] attention_in_block=true activation=relu",
        "levels=[3,4,5,6] head=seam upsampler=subpixel",
        "levels=[2,3,4,5] block=c2f stem=focus neck=weighted_pan",
        "backbone=timm backbone.pretrained=false head=shared_conv",
    ],
)
def test_slots_and_levels_train_on_the_fast_path(check_settings, model, overrides):
    assert check_settings(f"model={model} {overrides}", image_size=128) == []


@pytest.mark.slow
@pytest.mark.parametrize("head", ["decoupled", "depthwise", "shared_conv", "dyhead", "seam"])
def test_head_options_replace_an_anchor_head(check_settings, head):
    assert check_settings(f"model=yolov5n head={head}") == []


def test_added_level_keeps_the_keys_and_initial_weights_of_the_other_box_branches(build_detector):
    baseline = build_detector().head.box_branches.state_dict()
    extended = build_detector("levels=[2,3,4,5]").head.box_branches.state_dict()
    torch.testing.assert_close({key: extended[key] for key in baseline}, baseline, atol=0, rtol=0)
