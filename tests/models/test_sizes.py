"""Parameter counts and GFLOPs of the reference implementations, and of the two papers' variants."""

import pytest

from rsablate.evaluation.cost import count_gflops, count_parameters
from rsablate.models.detector import fuse_detector
from rsablate.models.heads import BINS

# Parameters and GFLOPs with 4 classes, then parameters with 80, as trained and fused.
# The references store the 16 bins of the anchor-free head as weights.
REFERENCE = {
    "yolov8n": (3_011_628 - BINS, 8.085, 3_157_200 - BINS, 3_151_904 - BINS),
    "yolov8s": (11_137_148 - BINS, 28.438, 11_166_560 - BINS, 11_156_544 - BINS),
    "yolov7_tiny": (6_023_106, 13.047, 6_228_762, 6_221_370),
    "yolov7": (37_212_738, 104.462, 37_622_682, 36_907_898),
    "yolov6n": (4_238_540 - BINS, 11.698, 4_500_080 - BINS, 4_495_392 - BINS),
    "yolov5n": (1_769_329, 4.141, 1_872_157, 1_867_405),
    "yolov5s": (7_030_417, 15.780, 7_235_389, 7_225_885),
    "yolov5nu": (2_509_244 - BINS, 7.066, 2_654_816 - BINS, 2_649_200 - BINS),
    "yolov4": (63_953_841, 140.952, 64_363_101, 64_329_949),
    "yolov3": (61_539_889, 154.584, 61_949_149, 61_922_845),
}
PAPER_BASES = ("yolov8n", "yolov7_tiny")


@pytest.mark.parametrize("model", REFERENCE)
def test_base_models_have_their_reference_parameters(build_detector, model):
    assert count_parameters(build_detector(f"model={model}", device="meta")) == REFERENCE[model][0]


@pytest.mark.parametrize(
    "model",
    [name if name in PAPER_BASES else pytest.param(name, marks=pytest.mark.slow) for name in REFERENCE],
)
def test_base_models_have_their_reference_gflops_and_fused_sizes(build_detector, model):
    _, gflops, coco_params, fused_params = REFERENCE[model]
    assert count_gflops(build_detector(f"model={model}", device="meta"), 640) == pytest.approx(
        gflops, abs=5e-4
    )
    coco = build_detector(f"model={model}", num_classes=80, device="meta")
    assert (count_parameters(coco), count_parameters(fuse_detector(coco))) == (coco_params, fused_params)


@pytest.mark.parametrize(
    ("overrides", "params"),
    [
        ("model=yolov7_tiny upsampler=csc", 6_548_674),
        ("model=yolov7_tiny upsampler=csc attention=se", 6_581_442),
        ("preset=scs_yolo attention=ca", 6_574_322),
        ("preset=scs_yolo attention=cbam49", 6_586_245),
        ("preset=scs_yolo", 6_876_386),
    ],
)
def test_kuang_variants(build_detector, overrides, params):
    assert count_parameters(build_detector(overrides, device="meta")) == params


@pytest.mark.parametrize(
    ("overrides", "params", "extra_gflops"),
    [
        ("preset=ema_slim_yolo", 2_653_996, -0.295),
        ("preset=ema_slim_yolo neck=pan", 3_025_292, 0.178),
        ("neck=slim_pan", 2_640_332, -0.474),
        ("neck=slim_pan neck.extent=whole", 2_571_244, -0.825),
    ],
)
def test_cheng_variants(build_detector, overrides, params, extra_gflops):
    detector = build_detector(overrides, device="meta")
    assert count_parameters(detector) == params - BINS
    assert count_gflops(detector, 640) - REFERENCE["yolov8n"][1] == pytest.approx(extra_gflops, abs=1e-3)


def test_count_gflops_uses_image_size_and_does_not_modify_the_detector(build_detector):
    detector = build_detector()
    assert count_gflops(detector, 64) == pytest.approx(8.085 / 100, rel=1e-3)
    assert detector.training
    assert detector.backbone.stages["stage1"].down.norm.num_batches_tracked == 0
