"""Describe a variant's layers, their connections and its cost, without any data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from rsablate.assembly.detector import assemble_criterion, assemble_detector
from rsablate.assembly.instantiation import instantiate_option
from rsablate.assembly.validation import check_variant
from rsablate.evaluation.cost import count_gflops, count_parameters
from rsablate.models.builder import BuildRecord, ModuleBuilder
from rsablate.models.detector import Detector, fuse_detector
from rsablate.models.slots import (
    SECOND_KEY,
    SLOTS,
    get_placement_defaults,
    get_stages_keys,
    resolve_choices,
    resolve_options,
)


def describe_variant(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check the variant as training does, and return its slots, cost and layers as JSON values.

    `settings` are validated settings with the additional key `num_classes`.
    """
    num_classes, image_size = settings["num_classes"], settings["image_size"]
    detector = assemble_detector(settings, num_classes)
    blockers = check_variant(detector, assemble_criterion(settings, detector.head), image_size)
    with torch.device("meta"):
        blueprint = instantiate_option(resolve_options(settings, ["model"])["model"])
        base_model = Detector(blueprint, num_classes, ModuleBuilder({}, nn.Identity))
    choices = resolve_choices(settings)
    return {
        "slots": {
            name: choices[name]
            for slot in SLOTS
            for name in (slot, f"{SECOND_KEY}.{slot}")
            if name in choices
        },
        **{key: settings[key] for key in (*get_stages_keys(), *get_placement_defaults())},
        "levels": detector.backbone.levels,
        "base_levels": blueprint.levels,
        "stage_names": {
            slot.stages_key: detector.slot_stages.get(name, [])
            for name, slot in SLOTS.items()
            if slot.stages_key
        },
        "num_classes": num_classes,
        "image_size": image_size,
        "params": count_parameters(detector),
        "fused_params": count_parameters(fuse_detector(detector)),
        "gflops": count_gflops(detector, image_size),
        "capture_blockers": blockers,
        "layers": _describe_layers(detector, base_model, image_size),
    }


class SourceTracer(TorchFunctionMode):
    """Tracks, for every tensor, the (layer index, level) of the layer outputs that it was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.sources = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := _list_tensors(result):
            sources = self.get_sources((args, kwargs))
            for tensor in outputs:
                self.sources[tensor] = sources
        return result

    def get_sources(self, values: Any) -> set[tuple[int, int]]:
        return {source for tensor in _list_tensors(values) for source in self.sources.get(tensor, ())}


def _describe_layers(detector: Detector, base_model: Detector, image_size: int) -> list[dict[str, Any]]:
    """Return one row per layer, in execution order. Leaves hooks on `detector`.

    A row's `levels` are those of its outputs, and its `inputs` are (row index, level) pairs. `changed` says
    whether it differs from `base_model`, and `contains` lists the options that are built inside it.
    """
    names = {module: name for name, module in detector.named_modules()}
    base_modules = dict(base_model.named_modules())
    records = {record.module: record for record in detector.build_records if record.slot != "activation"}
    layers = dict(_find_layers(detector, records, None))
    rows: list[dict[str, Any]] = []
    tracer, input_sources = SourceTracer(), {}

    def store_sources(layer: nn.Module, inputs: Any) -> None:
        input_sources[layer] = tracer.get_sources(inputs)

    def add_row(layer: nn.Module, inputs: Any, output: Any) -> None:
        record, maps, base = layers[layer], _list_tensors(output), base_modules.get(names[layer])
        levels = [round(math.log2(image_size / x.shape[-1])) if x.ndim == 4 else 0 for x in maps]
        for x, level in zip(maps, levels, strict=True):
            tracer.sources[x] = {(len(rows), level)}
        inner_records = [
            records[member] for member in layer.modules() if member in records and member is not layer
        ]
        contents = dict.fromkeys(
            (inner.slot, _get_option_name(inner)) for inner in inner_records if inner.option
        )
        is_option = record.module is layer and record.option is not None and not record.option.is_default
        is_changed = type(base) is not type(layer) or bool(contents)
        rows.append(
            {
                "stage": record.stage,
                "slot": record.slot,
                "name": names[layer],
                "type": type(layer).__name__,
                "option": _get_option_name(record) if is_option else None,
                "contains": [list(pair) for pair in contents],
                "changed": is_changed or (is_option and _list_shapes(base) != _list_shapes(layer)),
                "outputs": [list(x.shape[1:]) for x in maps],
                "levels": levels,
                "inputs": sorted(map(list, input_sources[layer])),
                "params": count_parameters(layer),
            }
        )

    for layer in layers:
        layer.register_forward_pre_hook(store_sources)
        layer.register_forward_hook(add_row)
    with torch.no_grad(), tracer:
        detector.eval()(torch.zeros(1, 3, image_size, image_size))
    return rows


def _find_layers(
    module: nn.Module, records: Mapping[nn.Module, BuildRecord], record: BuildRecord | None
) -> Iterator[tuple[nn.Module, BuildRecord]]:
    """Yield each recorded part, and each other module of the neck, with its enclosing record."""
    is_part = module in records and records[module].slot != "neck"
    record = records.get(module, record)
    parts = [records[member] for member in module.modules() if member in records and member is not module]
    # A block that a custom neck builds itself has no record, but its bottlenecks can have one.
    has_parts = any(
        part.slot != "bottleneck" and not (part.option and part.option.in_block) for part in parts
    )
    is_container = type(module) in (nn.ModuleDict, nn.ModuleList) or (
        isinstance(module, nn.Sequential) and not module
    )
    if not is_part and (has_parts or is_container):
        # A module without a record, such as BiFPN's weighted sum, has the stage of the parts beside it.
        if record and len({part.stage for part in parts}) == 1:
            record = replace(record, stage=parts[0].stage)
        for child in module.children():
            yield from _find_layers(child, records, record)
    elif record and not isinstance(module, nn.Identity):
        yield module, record


def _get_option_name(record: BuildRecord) -> str:
    """Return the option's name in its config group, or else its class name."""
    return (record.option and record.option.choice) or type(record.module).__name__


def _list_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _list_shapes(module: nn.Module | None) -> list[torch.Size]:
    return [parameter.shape for parameter in module.parameters()] if module is not None else []
