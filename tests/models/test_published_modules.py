"""The options of `attention`, `bottleneck`, `downsampler` and `pyramid_pooling`, outside a detector."""

from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.ops import deform_conv2d

from rsablate.evaluation.cost import count_gflops, count_parameters
from rsablate.models.detector import fuse_detector
from rsablate.targets import import_target
from rsablate.yaml_files import load_yaml

CONF = Path(__file__).resolve().parents[2] / "conf"
# Derived from the papers' definitions, for 64 channels; a downsampler has 128 outputs, and psa 256.
PARAMETER_COUNTS = {
    "attention": {
        "lsk": 11_334, "lska": 5_440, "triplet": 300, "shuffle": 24, "mlca": 6, "ela": 576, "caa": 9_984,
        "scsa": 1_024, "seam": 5_568, "psa": 249_728, "biformer": 17_280,
    },
    "bottleneck": {
        "faster": 18_944, "ghost": 3_440, "star": 43_840, "deformable": 89_563, "dynamic": 188_029,
        "rfa": 80_896, "res2": 32_056, "repvit": 17_728,
    },
    "downsampler": {
        "spd": 295_168, "scdown": 9_856, "adown": 20_736, "ghost": 38_720, "gsconv": 38_720, "rfa": 80_896,
        "repvgg": 82_432, "haar": 33_024,
    },
    "pyramid_pooling": {
        "spp": 10_432, "sppf": 10_432, "sppcspc": 111_488, "aspp": 140_032, "sppf_lska": 29_504,
        "aifi": 149_056,
    },
}  # fmt: skip
OPTIONS = [f"{group}={name}" for group, counts in PARAMETER_COUNTS.items() for name in counts]


def build_module(option, channels, out_channels=None, **keys):
    group, name = option.split("=")
    config = load_yaml(CONF / group / f"{name}.yaml") | keys
    has_output_count = group in ("downsampler", "pyramid_pooling")
    context = (channels, out_channels or channels) if has_output_count else (channels,)
    torch.manual_seed(0)
    return import_target(config.pop("_target_"))(*context, **config).to(memory_format=torch.channels_last)


def make_input(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("option", OPTIONS)
def test_parameter_count_matches_definition(option):
    group, name = option.split("=")
    module = build_module(option, 256 if name == "psa" else 64, 128 if group == "downsampler" else 64)
    assert count_parameters(module) == PARAMETER_COUNTS[group][name]


def test_parameter_counts_of_variants_and_folded_modules():
    assert count_parameters(build_module("bottleneck=repvit", 64, squeeze_excite=True)) == 19_856
    assert count_parameters(fuse_detector(build_module("downsampler=repvgg", 64, 128))) == 73_856
    assert count_parameters(fuse_detector(build_module("bottleneck=repvit", 64).token_mixer)) == 64 * 10


@pytest.mark.parametrize("option", OPTIONS)
def test_option_accepts_narrow_widths_and_small_maps(option):
    stride = 2 if option.startswith("downsampler") else 1
    for channels, batch_size, height, width in [(8, 1, 2, 3), (12, 2, 1, 1), (24, 2, 9, 8)]:
        out_channels = 20 if option.startswith(("downsampler", "pyramid_pooling")) else channels
        module = build_module(option, channels, out_channels)
        output = module(make_input(batch_size, channels, stride * height, stride * width))
        assert output.shape == (batch_size, out_channels, height, width)
        output.square().sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_option_keeps_half_precision_and_channels_last(option, dtype):
    module, x = build_module(option, 16), 20 * make_input(2, 16, 4, 6)
    x[:, ::3] = 0  # inactive channels have no variance
    x = x.to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        output = module(x)
    output.float().mean().backward()
    assert (output.dtype, output.stride(1)) == (dtype, 1)
    assert all(tensor.isfinite().all() for tensor in (output, x.grad, *(p.grad for p in module.parameters())))


@pytest.mark.parametrize("option", OPTIONS)
def test_folded_option_has_equal_outputs_for_each_image_alone(option):
    module, x = build_module(option, 16).double(), make_input(3, 16, 4, 6).double()
    for tensor in module.state_dict().values():
        if tensor.ndim == 1:  # scales, biases and running statistics
            tensor.uniform_(0.5, 1.5)
    folded = fuse_detector(module)
    assert_close(torch.cat([folded(image) for image in x.split(1)]), module.eval()(x))
    # Their normalisation follows an activation or a kernel that depends on the image.
    if option not in ("attention=seam", "bottleneck=dynamic"):
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())


@pytest.mark.parametrize(
    ("option", "channels", "keys", "message"),
    [
        ("attention=lska", 8, {"kernel": 9}, r"kernel=9 must be one of \[7, 11"),
        ("attention=caa", 8, {"kernel": 4}, "kernel=4 must be odd"),
        ("attention=scsa", 10, {}, "10 channels must be a multiple of 4"),
        ("attention=shuffle", 8, {"groups": 0}, "groups=0 must be a positive integer"),
        ("attention=biformer", 8, {"regions": 2, "routes": 5}, "routes=5 must be at most regions² = 4"),
        ("bottleneck=ghost", 6, {}, "6 channels must be a multiple of 4"),
        ("bottleneck=faster", 8, {"expansion": 0.5}, "expansion=0.5 must be a positive integer"),
        ("bottleneck=res2", 8, {"groups": 1}, "groups=1 must be at least 2"),
        ("pyramid_pooling=spp", 8, {"kernels": [3, 4]}, r"kernels=\[3, 4\] must be odd"),
        ("pyramid_pooling=aspp", 8, {"dilations": [0]}, "dilations=0 must be a positive integer"),
    ],
)
def test_invalid_keys_are_rejected_by_name(option, channels, keys, message):
    with pytest.raises(ValueError, match=message):
        build_module(option, channels, **keys)


@pytest.fixture
def x():
    return make_input(2, 16, 6, 8).double()


def build_random_module(option, channels=16, **keys):
    """Return `option` in float64 and eval mode, with random values in zero-initialised layers too."""
    module = build_module(option, channels, **keys).double().eval()
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


def test_triplet_averages_one_gate_for_each_axis(x):
    module = build_random_module("attention=triplet")
    expected = 0
    for gate, order in zip(module.gates, [(0, 2, 3, 1), (0, 3, 2, 1), (0, 1, 2, 3)], strict=True):
        rotated = x.permute(order)
        gated = rotated * gate(torch.stack([rotated.amax(1), rotated.mean(1)], 1))
        expected += gated.movedim((0, 1, 2, 3), order) / 3
    assert_close(module(x), expected)


def test_shuffle_gates_each_half_of_each_group_then_interleaves(x):
    module = build_random_module("attention=shuffle", groups=2)
    halves = []
    for group in x.chunk(2, 1):
        first, second = group.chunk(2, 1)
        normalised = F.group_norm(second, 4, module.norm_scale, module.norm_bias).movedim(1, 3)
        channel_logits = module.channel_scale * first.mean((2, 3)) + module.channel_bias
        spatial_logits = module.spatial_scale * normalised + module.spatial_bias
        halves += [first * channel_logits.sigmoid()[..., None, None]]
        halves += [second * spatial_logits.sigmoid().movedim(3, 1)]
    assert_close(module(x), F.channel_shuffle(torch.cat(halves, 1), 2))


@pytest.mark.parametrize("size", [(2, 3), (13, 10)])
def test_mlca_uses_adaptive_pooling_windows(size):
    module, x = build_random_module("attention=mlca"), make_input(2, 16, *size).double()
    grid = F.adaptive_avg_pool2d(x, 5)
    local_logits = module.local_gate(grid.movedim(1, 3).reshape(2, 1, -1)).reshape(2, 5, 5, 16).movedim(3, 1)
    global_logits = module.global_gate(grid.mean((2, 3))[:, None]).reshape(2, 16, 1, 1)
    gate = F.adaptive_avg_pool2d((local_logits.sigmoid() + global_logits.sigmoid()) / 2, size)
    assert_close(module(x), x * gate)


def test_ela_gates_rows_and_columns_with_shared_weights(x):
    module = build_random_module("attention=ela")
    rows, columns = (module.gate(x.mean(axis)).sigmoid().unsqueeze(axis) for axis in (3, 2))
    assert_close(module(x), x * rows * columns)


@pytest.mark.parametrize(("option", "keys", "size"), [("lsk", {}, 29), ("lska", {"kernel": 23}, 23)])
def test_large_kernel_has_its_receptive_field(option, keys, size):
    x = (0.01 * make_input(1, 4, 33, 33).double()).requires_grad_()
    build_random_module(f"attention={option}", 4, **keys)(x)[0, :, 16, 16].sum().backward()
    assert x.grad.ne(0).any(1).sum() == size**2


def test_scsa_attends_between_channels(x):
    module = build_random_module("attention=scsa", window=2, heads=2)
    gated = x
    for axis, norm in [(3, module.row_norm), (2, module.column_norm)]:
        quarters = [conv(part) for conv, part in zip(module.filters, x.mean(axis).chunk(4, 1), strict=True)]
        gated = gated * norm(torch.cat(quarters, 1)).sigmoid().unsqueeze(axis)
    tokens = module.pooled_norm(F.avg_pool2d(gated, 2)).flatten(2)
    qkv = [(tokens * scale).reshape(2, 2, 8, 12) for scale in module.qkv_scales]
    logits = F.scaled_dot_product_attention(*qkv, scale=8**-0.5).mean(3).reshape(2, 16, 1, 1)
    assert_close(module(x), gated * logits.sigmoid())


def test_biformer_equals_dense_attention_masked_to_its_routes(x):
    module = build_random_module("attention=biformer", regions=3, routes=2, heads=4)
    padded = F.pad(x, (0, 1))
    query, key, value = module.query(padded), module.key(padded), module.value(padded)
    affinity = F.avg_pool2d(query, (2, 3)).flatten(2).mT @ F.avg_pool2d(key, (2, 3)).flatten(2)
    is_route = affinity >= affinity.topk(2).values[..., -1:]
    regions = [row // 2 * 3 + column // 3 for row, column in product(range(6), range(9))]
    mask = is_route[:, None, regions][..., regions]
    heads = [y.reshape(2, 4, 4, 54).mT for y in (query, key, value)]
    attended = F.scaled_dot_product_attention(*heads, mask, scale=0.25).mT.reshape(padded.shape)
    assert_close(module(x), module.output(attended + module.local(value))[..., :8])


def test_flops_include_the_attention_products_of_biformer():
    detector = nn.Sequential(nn.Conv2d(3, 16, 1), build_module("attention=biformer", 16))
    convolutions, routing, attention = 196 * 16 * (3 + 4 * 16 + 9), 49**2 * 16, 2 * 196 * 16 * 16
    assert count_gflops(detector, 14) == pytest.approx(2e-9 * (convolutions + routing + attention))


def test_deformable_unit_matches_torchvision(x):
    unit = build_random_module("bottleneck=deformable")[1]
    projection, offsets = unit.deformable.conv, unit.offsets(x)
    kernel = projection.conv.weight.reshape(16, 16, 3, 3)
    convolved = deform_conv2d(x, offsets[:, :18], kernel, padding=1, mask=offsets[:, 18:].sigmoid())
    assert_close(unit(x), F.silu(projection.norm(convolved)))


def test_dynamic_unit_convolves_each_image_with_its_own_kernel(x):
    unit = build_random_module("bottleneck=dynamic")[1]
    for image, actual in zip(x.split(1), unit(x).split(1), strict=True):
        mixture, outputs, taps, inputs = (gate(unit.squeeze(image).flatten().relu()) for gate in unit.gates)
        kernel = sum(weight * kernel for weight, kernel in zip(mixture.softmax(0), unit.kernels, strict=True))
        gated = image * inputs.sigmoid()[:, None, None]
        convolved = F.conv2d(gated, kernel * taps.sigmoid().reshape(3, 3), padding=1)
        assert_close(actual, F.silu(unit.norm(convolved * outputs.sigmoid()[:, None, None])))


def test_rfa_equals_a_stride_3_convolution_of_tiles(x):
    module = build_random_module("downsampler=rfa")
    logits = module.logits(F.avg_pool2d(x, 3, 2, 1))
    weighted = module.features(x).relu() * logits.reshape(2, 16, 9, 3, 4).softmax(2).flatten(1, 2)
    kernel = module.projection.conv.weight.reshape(16, 16, 3, 3)
    convolved = F.conv2d(F.pixel_shuffle(weighted, 3), kernel, stride=3)
    assert_close(module(x), F.silu(module.projection.norm(convolved)))


def test_haar_concatenates_the_four_bands(x):
    module = build_random_module("downsampler=haar")
    p, q, r, t = (x[:, :, row::2, column::2] for row, column in product((0, 1), repeat=2))
    bands = torch.cat([p + q + r + t, p + q - r - t, p - q + r - t, p - q - r + t], 1) / 2
    assert_close(module(x), module.projection(bands))


def test_res2_chains_its_groups_and_activates_after_the_sum(x):
    module = build_random_module("bottleneck=res2")
    expand, hierarchy, project = module.branch
    groups = expand(x).chunk(4, 1)
    first = hierarchy.chain[0](groups[0])
    second = hierarchy.chain[1](groups[1] + first)
    third = hierarchy.chain[2](groups[2] + second)
    assert_close(module(x), F.silu(x + project(torch.cat([first, second, third, groups[3]], 1))))


@pytest.mark.parametrize("name", ["deformable", "dynamic", "rfa"])
def test_second_conv_bottleneck_keeps_the_host_shortcut_and_first_convolution(name, x):
    residual, direct = (
        build_random_module(f"bottleneck={name}", hidden=8, kernel=1, residual=flag) for flag in (True, False)
    )
    assert residual[0].conv.weight.shape == (8, 16, 1, 1)
    assert_close(residual(x), x + direct(x))


def test_spp_equals_sppf_with_the_same_weights():
    x = make_input(1, 16, 14, 15).double()
    assert_close(*(build_random_module(f"pyramid_pooling={name}")(x) for name in ("spp", "sppf")))


def test_aifi_adds_the_position_code_to_queries_and_keys_only(x):
    module = build_random_module("pyramid_pooling=aifi", heads=2, feed_forward_channels=8)
    frequencies = torch.tensor([1, 0.1, 0.01, 0.001])
    code = torch.stack(
        [
            torch.cat([wave(index * frequencies) for index in position for wave in (torch.sin, torch.cos)])
            for position in product(range(6), range(8))
        ]
    )
    tokens = x.flatten(2).mT
    hidden = module.attention_norm(tokens + module.attention(tokens + code, tokens + code, tokens)[0])
    expected = module.output_norm(hidden + module.feed_forward(hidden)).mT.reshape(x.shape)
    assert_close(module(x), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("option", [option for option in OPTIONS if not option.startswith("attention")])
def test_activation_slot_replaces_the_model_activation(build_detector, option):
    detector = build_detector(f"{option} activation=mish", device="meta")
    assert not any(isinstance(layer, nn.SiLU) for layer in detector.modules())


class ParallelModules(nn.ModuleList):
    def forward(self, x):
        return [module(x) for module in self]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", PARAMETER_COUNTS)
def test_options_export_to_onnx_with_a_dynamic_batch(group):
    onnxruntime = pytest.importorskip("onnxruntime")
    from rsablate.deployment.onnx_export import OPSET_VERSION

    options = [f"{group}={path.stem}" for path in sorted((CONF / group).glob("*.yaml"))]
    options = [option for option in options if not option.endswith(("=model_default", "=none"))]
    modules = fuse_detector(ParallelModules(map(build_random_module, options)).float())
    x = make_input(3, 16, 12, 18).contiguous()
    program = torch.onnx.export(
        modules, (x[:2],), input_names=["x"], dynamic_shapes=({0: "batch"},), opset_version=OPSET_VERSION
    )
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), session_options, providers=["CPUExecutionProvider"]
    )
    for batch in (x, x[:1]):
        outputs = session.run(None, {"x": batch.numpy()})
        for option, actual, expected in zip(options, outputs, modules(batch), strict=True):
            assert actual.shape == expected.shape, option
            assert (torch.from_numpy(actual) - expected).abs().max() < 1e-4 * expected.abs().max(), option
