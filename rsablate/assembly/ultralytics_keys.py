"""Convert the keys of an Ultralytics checkpoint, which numbers its layers, to the detector's keys."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from rsablate.models.heads import get_level_key

# Layers 0 to 8 of every base but YOLOv3.
STAGES = {
    "0": "backbone.stages.stage1.down",
    **{str(2 * number - 3): f"backbone.stages.stage{number}.down" for number in range(2, 6)},
    **{str(2 * number - 2): f"backbone.stages.stage{number}.block" for number in range(2, 6)},
}


def _map_pan(first_index: int, finest_level: int = 3, coarsest_level: int = 5) -> dict[str, str]:
    """Return the layers of YOLOv8's neck and head. Upsampling and concatenation take an index each."""
    layers, index = {}, first_index
    for level in reversed(range(finest_level, coarsest_level)):
        layers[str(index + 2)] = f"neck.top_down.p{level}.block"
        index += 3
    for level in range(finest_level + 1, coarsest_level + 1):
        layers[str(index)] = f"neck.bottom_up.p{level}.down"
        layers[str(index + 2)] = f"neck.bottom_up.p{level}.block"
        index += 3
    return layers | {str(index): "head"}


def _map_stack(key: str, *layers: str, first_index: int = 0) -> dict[str, str]:
    """Return `layers` as consecutive children of the sequence at `key`."""
    return {layer: f"{key}.{index}" for index, layer in enumerate(layers, first_index)}


def _map_v6_block(key: str, index: int) -> dict[str, str]:
    return _map_stack(key, str(index), *(f"{index + 1}.{child}" for child in range(3)))


POOL = {"9": "backbone.pool"}
POOL_AND_ATTENTION = POOL | {"10": "backbone.after_pool"}
STAGE_6 = {"9": "backbone.stages.stage6.down", "10": "backbone.stages.stage6.block", "11": "backbone.pool"}
# For each base, the detector's key of each layer that has weights. Sizes of one base share a map.
LAYER_MAPS = {
    "yolov8, yolov9": STAGES | POOL | _map_pan(10),
    "yolov8-p2": STAGES | POOL | _map_pan(10, finest_level=2),
    "yolov8-p6": STAGES | STAGE_6 | _map_pan(12, coarsest_level=6),
    "yolov10, yolo11, yolo26": STAGES | POOL_AND_ATTENTION | _map_pan(11),
    "yolo26-p2": STAGES | POOL_AND_ATTENTION | _map_pan(11, finest_level=2),
    "yolo12": STAGES | _map_pan(9),
    "yolov5": {
        **STAGES,
        **POOL,
        "10": "neck.top_down.p4.reduce",
        "13": "neck.top_down.p4.block",
        "14": "neck.top_down.p3.reduce",
        "17": "neck.top_down.p3.block",
        "18": "neck.bottom_up.p4.down",
        "20": "neck.bottom_up.p4.block",
        "21": "neck.bottom_up.p5.down",
        "23": "neck.bottom_up.p5.block",
        "24": "head",
    },
    "yolov6": {
        **STAGES,
        **POOL,
        "10": "neck.top_down.p4.reduce",
        "11": "neck.top_down.p4.upsampler",
        **_map_v6_block("neck.top_down.p4.block", 13),
        "15": "neck.top_down.p3.reduce",
        "16": "neck.top_down.p3.upsampler",
        **_map_v6_block("neck.top_down.p3.block", 18),
        "20": "neck.bottom_up.p4.down",
        **_map_v6_block("neck.bottom_up.p4.block", 22),
        "24": "neck.bottom_up.p5.down",
        **_map_v6_block("neck.bottom_up.p5.block", 26),
        "28": "head",
    },
    "yolov3": {
        **_map_stack("backbone.stages.stage1.down", "0", "1"),
        "2": "backbone.stages.stage1.block.0",
        **{str(2 * number - 1): f"backbone.stages.stage{number}.down" for number in range(2, 6)},
        **{str(2 * number): f"backbone.stages.stage{number}.block" for number in range(2, 6)},
        **_map_stack("backbone.pool", "11.0", "11.1", "12", "13", "14"),
        "15": "neck.widen.p5",
        "16": "neck.top_down.p4.reduce",
        **_map_stack("neck.top_down.p4.block", "19.0", "19.1", "20.0", "20.1", "21"),
        "22": "neck.widen.p4",
        "23": "neck.top_down.p3.reduce",
        **_map_stack("neck.top_down.p3.block", "26.0", "26.1", "27.0.0", "27.0.1", "27.1.0"),
        "27.1.1": "neck.widen.p3",
        "28": "head",
    },
}

ONE_TO_MANY = {"cv2": "one_to_many.box_branches", "cv3": "one_to_many.class_branches"}
ONE_TO_ONE = {"one2one_cv2": "one_to_one.box_branches", "one2one_cv3": "one_to_one.class_branches"}
# Within a layer, a module is recognised by the names of its children that have weights. The first row whose
# keys are all among them renames them.
CHILD_NAMES = (
    {"conv": "conv", "bn": "norm"},
    {"conv": "wide", "conv1": "narrow"},  # the parallel depthwise filters of CIB
    {"conv1": "square", "conv2": "point"},  # RepConv
    {"qkv": "qkv", "proj": "output", "pe": "position"},
    {"cv1": "split", "cv2": "join", "attn": "chain.0.attention", "ffn": "chain.0.feed_forward"},  # PSA
    {"attn": "attention", "ffn": "feed_forward"},
    {"attn": "attention", "mlp": "feed_forward"},
    {"cv1": "split", "cv2": "chain.0", "cv3": "chain.1", "cv4": "join"},  # ELAN1 and RepNCSPELAN4
    {"cv1": "main.0", "cv2": "bypass", "cv3": "merge", "m": "main.+"},  # C3; its units follow `main.0`
    {"cv1": "split", "cv2": "join", "m": "chain"},  # C2f and its relatives
    {"cv1": "0", "cv5": "1"},  # SPPELAN
    {"cv1": "0", "cv2": "1"},  # bottlenecks, SCDown and SPPF
    ONE_TO_MANY | ONE_TO_ONE,
    {"cv2": "box_branches", "cv3": "class_branches"},
    {"cv1": "layers"},  # AConv and CIB
)


def is_ultralytics_state_dict(tensors: Mapping[str, Tensor]) -> bool:
    return all(re.match(r"model\.\d+\.", key) for key in tensors)


def convert_ultralytics_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` under the detector's keys, by the map whose layer indices best match the file's."""
    paths = {key: tuple(key.split(".")[1:]) for key in tensors}
    children = defaultdict(set)
    for path in paths.values():
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    layer_map = min(
        LAYER_MAPS.values(), key=lambda layers: len(children[()] ^ {layer.split(".")[0] for layer in layers})
    )
    finest_level = 2 if "neck.top_down.p2.block" in layer_map.values() else 3
    converted = {}
    for key, path in paths.items():
        name = _rename_children(path, children)
        if layer := next((layer for layer in layer_map if name.startswith(f"{layer}.")), None):
            suffix = name.removeprefix(layer)
            if layer_map[layer] == "backbone.pool":  # child 1 of `SPPF` is the pooling
                suffix = re.sub(r"^\.1\.", ".2.", suffix)
            if layer_map[layer] == "head":
                suffix = re.sub(
                    r"(?<=_branches\.)\d+", lambda match: get_level_key(finest_level + int(match[0])), suffix
                )
            converted[layer_map[layer] + suffix] = tensors[key]
    return converted


def _rename_children(path: tuple[str, ...], children: Mapping[tuple[str, ...], set[str]]) -> str:
    names = []
    for depth, name in enumerate(path):
        row = next((row for row in CHILD_NAMES if row.keys() <= children[path[:depth]]), {})
        names.append(row.get(name, name))
    return re.sub(r"\+\.(\d+)", lambda match: str(int(match[1]) + 1), ".".join(names))
