"""Starting weights, from a run and from files in Ultralytics' layout."""

import sys
from types import ModuleType

import pytest
import torch
from torch import nn

from rsablate.assembly.checkpoint_files import read_checkpoint
from rsablate.assembly.weights import load_starting_weights
from rsablate.errors import UserError
from rsablate.evaluation.cost import count_parameters


@pytest.fixture(scope="module")
def source_detector(build_detector):
    return build_detector(seed=7)


@pytest.fixture(scope="module")
def run_file(source_detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "权重 [1].pt"
    torch.save(source_detector.state_dict(), path)
    return path


def rename_children(module, **children):
    """Return `module`'s children under new names. The container class is irrelevant: it is never imported."""
    return nn.ModuleDict({new: getattr(module, old) for new, old in children.items()})


def convert_to_ultralytics_layout(backbone):
    def convert_conv(module):
        return rename_children(module, conv="conv", bn="norm")

    def convert_pair(first, second, **more):
        return nn.ModuleDict({"cv1": convert_conv(first), "cv2": convert_conv(second), **more})

    layers = nn.Sequential(convert_conv(backbone.stages["stage1"].down))
    for down, block in list(backbone.stages.values())[1:]:
        layers.append(convert_conv(down))
        layers.append(
            convert_pair(
                block.split, block.join, m=nn.ModuleList(convert_pair(*unit) for unit in block.chain)
            )
        )
    layers.append(convert_pair(backbone.pool[0], backbone.pool[2]))
    return nn.ModuleDict({"model": layers})


def test_inserting_attention_loses_no_tensor(build_detector, source_detector, run_file):
    detector = build_detector("attention=smca attention_stages=[1,2,3,4,5]")
    loaded_fraction = load_starting_weights(detector, run_file)
    assert loaded_fraction == count_parameters(source_detector) / count_parameters(detector)
    loaded = detector.state_dict()
    assert all(loaded[name].equal(tensor) for name, tensor in source_detector.state_dict().items())


def test_format_1_attention_and_refine_weights_are_loaded(build_detector, tmp_path):
    source = build_detector("attention=se upsampler=csc", seed=7).state_dict()
    format_1_weights = {
        key.replace("backbone.inserted.stage5.attention", "attention.stage5").replace(
            "backbone.inserted.pyramid_pooling.", ""
        ): tensor
        for key, tensor in source.items()
    }
    assert {"attention.stage5.excite.0.weight", "refine.gate.0.bias"} <= set(format_1_weights)
    torch.save(format_1_weights, tmp_path / "weights.pt")
    detector = build_detector("attention=se upsampler=csc")
    assert load_starting_weights(detector, tmp_path / "weights.pt") == 1
    torch.testing.assert_close(detector.state_dict(), source, atol=0, rtol=0)


def test_another_class_count_skips_only_the_class_outputs(build_detector, run_file):
    detector = build_detector(num_classes=10)
    skipped = sum(count_parameters(layer) for layer in detector.head.get_output_layers())
    assert load_starting_weights(detector, run_file) == pytest.approx(
        1 - skipped / count_parameters(detector)
    )


@pytest.mark.parametrize("model", ["yolov8s", "yolov5n", "yolov7_tiny"])
def test_file_of_another_model_is_rejected(build_detector, run_file, model):
    with pytest.raises(UserError, match=r"fits only .* Set `model`"):
        load_starting_weights(build_detector(f"model={model}"), run_file)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_modules_load_ema_tensors_and_execute_no_code(build_detector, tmp_path):
    averaged, marker = build_detector(seed=7).backbone.half(), tmp_path / "ran"
    content = {
        "model": convert_to_ultralytics_layout(build_detector(seed=8).backbone),
        "ema": convert_to_ultralytics_layout(averaged),
    }
    torch.save(content | {"extra": Touch(marker)}, tmp_path / "last.pt")
    detector = build_detector()
    loaded_fraction = load_starting_weights(detector, tmp_path / "last.pt")
    assert not marker.exists()
    assert loaded_fraction == count_parameters(averaged) / count_parameters(detector)
    torch.testing.assert_close(detector.backbone.state_dict(), averaged.float().state_dict(), atol=0, rtol=0)


def test_error_names_unreadable_file(source_detector, run_file, tmp_path):
    (tmp_path / "cut.pt").write_bytes(run_file.read_bytes()[:5000])
    (tmp_path / "page.pt").write_text("<html>Not found</html>")
    torch.save([1, 2], tmp_path / "list.pt")
    for name in ("cut.pt", "page.pt", "list.pt", "missing.pt"):
        with pytest.raises(UserError, match=name):
            load_starting_weights(source_detector, tmp_path / name)


def get_class_rows(detector):
    """Return the weights and biases of the output layers as (rows, anchors, outputs per anchor)."""
    anchor_count = len(detector.head.anchors[0]) if hasattr(detector.head, "anchors") else 1
    layers = detector.head.get_output_layers()
    rows = [torch.cat([layer.weight.flatten(1), layer.bias[:, None]], 1).T for layer in layers]
    return torch.cat(rows).unflatten(1, (anchor_count, -1))


@pytest.mark.parametrize("model", ["yolov8n", "yolov5n", pytest.param("yolov10n", marks=pytest.mark.slow)])
def test_classes_are_mapped_by_name(build_detector, tmp_path, model):
    source = build_detector(f"model={model}", seed=7)
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    detector = build_detector(f"model={model}", num_classes=3)
    initial_rows = get_class_rows(detector)
    fraction = load_starting_weights(
        detector,
        tmp_path / "weights.pt",
        ["Storage_Tank", "bridge", "plane"],
        source_class_names=["plane", "ship", "car", "storage tank"],
    )
    rows, source_rows = get_class_rows(detector), get_class_rows(source)
    assert rows[..., [-3, -1]].equal(source_rows[..., [-1, -4]])
    assert rows[..., -2].equal(initial_rows[..., -2])
    assert rows[..., :-3].equal(source_rows[..., :-4])
    assert fraction == pytest.approx(1 - rows[..., -2].numel() / count_parameters(detector))


def test_classes_of_unknown_names_are_not_loaded(build_detector, run_file):
    detector = build_detector()
    initial_rows = get_class_rows(detector)
    assert load_starting_weights(detector, run_file, ["a", "b", "c", "d"]) < 1
    assert get_class_rows(detector).equal(initial_rows)


def test_ultralytics_classes_are_mapped_by_their_stored_names(build_detector, source_detector, tmp_path):
    model, head = convert_to_ultralytics_layout(source_detector.backbone), source_detector.head
    branches = {"cv2": head.box_branches, "cv3": head.class_branches}
    outputs = {
        name: nn.Sequential(*(nn.ModuleDict({"2": branch[2]}) for branch in levels.values()))
        for name, levels in branches.items()
    }
    model["model"].add_module("22", nn.ModuleDict(outputs))
    model.names = {0: "a", 1: "b", 2: "c", 3: "d"}
    torch.save({"model": model}, tmp_path / "best.pt")
    detector = build_detector()
    load_starting_weights(detector, tmp_path / "best.pt", ["d", "c", "b", "a"])
    assert get_class_rows(detector).equal(get_class_rows(source_detector).flip(-1))


def test_replaced_module_is_not_loaded_in_part(build_detector, run_file):
    detector = build_detector("stem=focus")
    stem = detector.backbone.stages["stage1"].down
    expected = 1 - count_parameters(stem) / count_parameters(detector)
    assert load_starting_weights(detector, run_file) == pytest.approx(expected, abs=1e-9)


def test_anchors_of_other_levels_are_not_loaded(build_detector, tmp_path):
    torch.save(build_detector("model=yolov5n").state_dict(), tmp_path / "weights.pt")
    detector = build_detector("model=yolov5n levels=[2,3,4]")
    expected = detector.head.anchors.clone()
    load_starting_weights(detector, tmp_path / "weights.pt")
    assert detector.head.anchors.equal(expected)


class DillSet:
    """Pickles as dill pickles a set: as a call of the type that `dill._dill._load_type` returns."""

    class Type:
        def __call__(self):
            pass

        def __reduce__(self):
            return sys.modules["dill._dill"]._load_type, ("set",)

    def __reduce__(self):
        return self.Type(), ([],)


def test_checkpoint_saved_with_dill_is_read(tmp_path, monkeypatch):
    def _load_type(name):
        raise AssertionError("The reader called dill.")

    _load_type.__module__, _load_type.__qualname__ = "dill._dill", "_load_type"
    for name in ("dill", "dill._dill"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["dill._dill"]._load_type = _load_type
    model = nn.Linear(2, 2)
    model._non_persistent_buffers_set = DillSet()
    torch.save({"model": model}, tmp_path / "dill.pt")
    assert read_checkpoint(tmp_path / "dill.pt").tensors["weight"].equal(model.weight)
