"""Load a detector's starting weights: those of its timm backbone, then those of a run or of Ultralytics."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from rsablate.assembly.backbone_weights import read_backbone_weights
from rsablate.assembly.checkpoint_files import Checkpoint, read_checkpoint
from rsablate.assembly.ultralytics_keys import convert_ultralytics_keys, is_ultralytics_state_dict
from rsablate.errors import UserError
from rsablate.models.backbones import TimmBackbone
from rsablate.models.detector import Detector
from rsablate.models.heads import PredictionType
from rsablate.models.migration import migrate_weights

# A file of the same base model matches all of the backbone's own parts. Other models match a few layers.
MIN_BACKBONE_FRACTION = 0.5
# The stages whose shapes do not depend on `levels`.
FIXED_STAGES = re.compile(r"backbone\.stages\.stage[1-4]\.")
# The options of these slots keep the keys of the layers that they share with the model's own part.
CONTAINER_SLOTS = ("neck", "head")
# The head's tensors with one row per level, and the modules whose keys tell which levels those are.
HEAD_LEVEL_TENSORS = {"head.anchors": "head.outputs.", "head.box_scales": "head.projections."}
# The parameters of an output layer that have one row per output channel.
ROW_PARAMETERS = ("weight", "bias", "scale")


def load_starting_weights(
    detector: Detector,
    path: Path | str | None,
    class_names: Sequence[str] | None = None,
    *,
    source_class_names: Sequence[str] | None = None,
    backbone_file: Path | None = None,
) -> float | None:
    """Load the tensors whose key and shape match, and return the fraction of parameters loaded.

    Args:
        detector: is modified.
        path: a run's weights.pt or an Ultralytics .pt, or None.
        class_names: the detector's classes. The outputs of a class load from the file's class of that name.
            With None, they load by index if the class counts are equal.
        source_class_names: the classes of the run at `path`. An Ultralytics file holds its own.
        backbone_file: the result of `locate_backbone_weights`. Tensors of `path` replace its tensors.

    Returns:
        None if there is no file to load.
    """
    if not path and not backbone_file:
        return None
    tensors: dict[str, Tensor] = {}
    partial_counts: dict[str, int] = {}
    if backbone_file:
        for key, module in detector.named_modules():
            if isinstance(module, TimmBackbone):
                weights = read_backbone_weights(module, backbone_file)
                tensors |= {f"{key}.network.{name}": tensor for name, tensor in weights.items()}
    if path:
        checkpoint = _read_detector_checkpoint(Path(path), detector)
        source = _align_head(detector, checkpoint.tensors)
        outputs, partial_counts = _map_class_outputs(
            detector, source, class_names, source_class_names or checkpoint.class_names
        )
        tensors |= _select_matching(detector, source | outputs, path)
    detector.load_state_dict(tensors, strict=False)
    sizes = {name: parameter.numel() for name, parameter in detector.named_parameters()}
    loaded_count = sum(partial_counts.get(name, size) for name, size in sizes.items() if name in tensors)
    return loaded_count / sum(sizes.values())


def _read_detector_checkpoint(path: Path, detector: Detector) -> Checkpoint:
    """Return a run's weights.pt or an Ultralytics .pt, with its tensors under the detector's keys."""
    checkpoint = read_checkpoint(path)
    if is_ultralytics_state_dict(checkpoint.tensors):
        return Checkpoint(convert_ultralytics_keys(checkpoint.tensors), checkpoint.class_names)
    return Checkpoint(migrate_weights(checkpoint.tensors, detector.state_dict()), checkpoint.class_names)


def _align_head(detector: Detector, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` without rows of other levels. A single head takes the one-to-many branch."""
    prefix = "head.one_to_many." if detector.head.has_one_to_one_branch else "head."
    aligned = {key.replace("head.one_to_many.", prefix): tensor for key, tensor in tensors.items()}
    for key, module_prefix in HEAD_LEVEL_TENSORS.items():
        source_levels, levels = (
            {name.split(".")[2] for name in names if name.startswith(module_prefix)}
            for names in (aligned, detector.state_dict())
        )
        if source_levels != levels:
            aligned.pop(key, None)
    return aligned


def _map_class_outputs(
    detector: Detector,
    source: Mapping[str, Tensor],
    class_names: Sequence[str] | None,
    source_names: Sequence[str] | None,
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Return the output layers' parameters with the rows that `source` provides, and their loaded sizes."""
    head, tensors, loaded_counts = detector.head, {}, {}
    group_count = head.anchors.shape[1] if head.prediction_type is PredictionType.ANCHOR_OFFSETS else 1
    keys = {module: key for key, module in detector.named_modules()}
    for layer in head.get_output_layers():
        # Each anchor's rows end with the classes. Any before them hold the box and the objectness.
        offset = layer.out_channels // group_count - head.num_classes
        if offset < 0 or (weight := source.get(f"{keys[layer]}.weight")) is None:
            continue
        rows = {}
        if weight.shape[1:] == layer.weight.shape[1:] and len(weight) % group_count == 0:
            source_count = len(weight) // group_count - offset
            classes = _match_classes(class_names, head.num_classes, source_names, source_count)
            rows = {row: row for row in range(offset if source_count > 0 else 0)}
            rows |= {offset + index: offset + source_index for index, source_index in classes.items()}
        for name, parameter in layer.named_parameters(recurse=False):
            if name in ROW_PARAMETERS and (key := f"{keys[layer]}.{name}") in source:
                merged = parameter.detach().clone().unflatten(0, (group_count, -1))
                if rows:
                    source_rows = source[key].unflatten(0, (group_count, -1))[:, list(rows.values())]
                    merged[:, list(rows)] = source_rows.to(merged)
                tensors[key] = merged.flatten(0, 1)
                loaded_counts[key] = group_count * len(rows) * parameter[0].numel()
    return tensors, loaded_counts


def _match_classes(
    names: Sequence[str] | None, count: int, source_names: Sequence[str] | None, source_count: int
) -> dict[int, int]:
    """Return the source's index for each class that it has. Case and word separators may differ."""
    if names is None:
        return {index: index for index in range(count)} if count == source_count else {}
    if source_names is None or len(source_names) != source_count:
        return {}
    exact = {name: index for index, name in enumerate(source_names)}
    similar = {_normalize_name(name): index for name, index in exact.items() if name not in names}
    indices = (exact.get(name, similar.get(_normalize_name(name))) for name in names)
    return {index: source_index for index, source_index in enumerate(indices) if source_index is not None}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def _select_matching(detector: Detector, source: Mapping[str, Tensor], path: Path | str) -> dict[str, Tensor]:
    """Return the tensors whose key and shape match. A slot's option is loaded completely or not at all."""
    state_dict = detector.state_dict()
    matching = {
        key: tensor
        for key, tensor in source.items()
        if key in state_dict and tensor.shape == state_dict[key].shape
    }
    module_keys = {module: key for key, module in detector.named_modules()}
    own_keys = {key for key, _ in detector.named_parameters()}
    # A module is recorded before any module that contains it, so each parameter counts for the innermost.
    unassigned_keys = set(state_dict)
    for record in detector.build_records:
        if record.option and record.slot not in CONTAINER_SLOTS and record.module in module_keys:
            option_keys = {key for key in unassigned_keys if key.startswith(f"{module_keys[record.module]}.")}
            unassigned_keys -= option_keys
            if not option_keys & own_keys <= matching.keys():
                matching = {key: tensor for key, tensor in matching.items() if key not in option_keys}
    own_keys &= unassigned_keys
    reference_keys = set(filter(FIXED_STAGES.match, own_keys)) or own_keys
    match_count = len(reference_keys & matching.keys())
    if match_count < MIN_BACKBONE_FRACTION * len(reference_keys):
        raise UserError(
            f"weights: {path} fits only {match_count} of {len(reference_keys)} tensors that every variant of "
            "this model has. Set `model` to the file's model. An Ultralytics file must not be fused."
        )
    return matching
