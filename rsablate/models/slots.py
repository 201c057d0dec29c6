"""The slot table, and the options that resolved settings choose for its slots. Imports no torch.

To add a slot, add a row to `SLOTS` and a config group of the same name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from rsablate.errors import UserError
from rsablate.models.migration import migrate_settings
from rsablate.targets import BUILT_IN_PACKAGES, find_targets, import_target

Shape = tuple[int, ...]
# (shape of the first input, the module, its positional constructor arguments) -> expected output shape
ShapeContract = Callable[[Any, Any, Sequence[Any]], Shape | list[Shape]]
StageSelector = int | str

# Keys of a model's YAML that the recipe, the evaluation and the criterion read.
NON_ARCHITECTURE_KEYS = ("family", "nms_iou", "loss")
# The stage name prefixes that a group name in a stages key selects, besides its own.
STAGE_GROUPS = {"neck": ("top_down", "bottom_up", "widen")}
# The settings key under which a slot with a stages key is filled again: `attention@second.attention=se`.
SECOND_KEY = "second"
LEVEL_RANGE = range(2, 7)
# Every built-in base model has this many backbone stages.
BASE_STAGE_COUNT = 5


class SlotKind(Enum):
    """How a slot's option is built."""

    BASE = auto()  # `target(**keys)` returns the Blueprint
    REPLACEMENT = auto()  # replaces the model's part of the same name, and takes that part's arguments
    INSERTION = auto()  # `target(channels, **keys)` runs after each selected stage
    ACTIVATION = auto()  # `target(**keys)` replaces the activation function of each convolution unit
    LOSS = auto()  # `target(**keys)` is the criterion's argument and attribute of the same name


@dataclass(frozen=True)
class Slot:
    """A row of the slot table.

    Attributes:
        kind: how the option is built.
        output_shape: the contract that validation enforces on every output; None for no contract.
        default_target: `_target_` of the default option; None if the default is the model's own part.
        stages_key: the top-level settings key that selects the stages, if any.
        default_stages: the stages used when the settings do not select any; None for all stages.
        in_block_key: the top-level settings key that moves an insertion into each bottleneck, if any.
        is_differentiable: whether validation requires the output to pass a gradient back.
        reserved_keys: keys of the option that are not passed to its target.
        nested_slots: keys of the option that hold an option of their own.
    """

    kind: SlotKind
    output_shape: ShapeContract | None = None
    default_target: str | None = None
    stages_key: str | None = None
    default_stages: tuple[StageSelector, ...] | None = None
    in_block_key: str | None = None
    is_differentiable: bool = True
    reserved_keys: tuple[str, ...] = ()
    nested_slots: Mapping[str, "Slot"] = field(default_factory=dict)

    @property
    def affects_inference(self) -> bool:
        return self.kind is not SlotKind.LOSS


def get_map_shape(shape: Shape, module: Any, context: Sequence[Any], scale: float = 1) -> Shape:
    """Contract of a module built as `(channels)` or `(in_channels, out_channels)` that resizes by `scale`."""
    batch_size, channels, height, width = shape
    return batch_size, context[1] if len(context) > 1 else channels, int(scale * height), int(scale * width)


def get_input_shape(shape: Shape, module: Any, context: Sequence[Any]) -> Shape:
    """Contract of an element-wise function."""
    return shape


def get_neck_shapes(shapes: Sequence[Shape], neck: Any, context: Sequence[Any]) -> list[Shape]:
    """Contract of a neck: the spatial size of each level, with `neck.out_channels`."""
    return [(shape[0], count, *shape[2:]) for shape, count in zip(shapes, neck.out_channels, strict=True)]


def get_loss_shape(shape: Shape, module: Any, context: Sequence[Any]) -> Shape:
    """Contract of a loss: one value per row of the input."""
    return shape[:1]


SLOTS = {
    "model": Slot(SlotKind.BASE, reserved_keys=NON_ARCHITECTURE_KEYS),
    # A backbone's first stages may be frozen.
    "backbone": Slot(SlotKind.REPLACEMENT, is_differentiable=False),
    "stem": Slot(SlotKind.REPLACEMENT, partial(get_map_shape, scale=0.5)),
    "downsampler": Slot(
        SlotKind.REPLACEMENT, partial(get_map_shape, scale=0.5), stages_key="downsampler_stages"
    ),
    "block": Slot(SlotKind.REPLACEMENT, get_map_shape, stages_key="block_stages"),
    "bottleneck": Slot(SlotKind.REPLACEMENT, get_map_shape, stages_key="bottleneck_stages"),
    "pyramid_pooling": Slot(SlotKind.REPLACEMENT, get_map_shape),
    "attention": Slot(
        SlotKind.INSERTION,
        get_map_shape,
        "rsablate.models.attention.NoAttention",
        stages_key="attention_stages",
        default_stages=(5,),
        in_block_key="attention_in_block",
    ),
    "neck": Slot(SlotKind.REPLACEMENT, get_neck_shapes, "rsablate.models.necks.PathAggregation"),
    "upsampler": Slot(
        SlotKind.REPLACEMENT,
        partial(get_map_shape, scale=2),
        "rsablate.models.upsamplers.Nearest",
        stages_key="upsampler_stages",
        nested_slots={"refine": Slot(SlotKind.INSERTION, get_map_shape, default_stages=("pyramid_pooling",))},
    ),
    "head": Slot(SlotKind.REPLACEMENT),
    "activation": Slot(SlotKind.ACTIVATION, get_input_shape),
    "box_loss": Slot(SlotKind.LOSS, get_loss_shape, "rsablate.losses.CIoULoss"),
    "class_loss": Slot(SlotKind.LOSS),
    "assigner": Slot(SlotKind.LOSS, is_differentiable=False),
}


@dataclass(frozen=True)
class SlotOption:
    """The option chosen for a slot: `target(..., **arguments)`, built at `stages` (None for all)."""

    name: str  # the slot's settings key, dotted for a nested slot and for a second option
    slot: Slot
    target: str
    arguments: dict[str, Any]
    stages: tuple[StageSelector, ...] | None
    in_block: bool = False  # an insertion is built in each bottleneck of `stages`, instead of after them
    choice: str | None = field(default=None, compare=False)  # the name in the config group, if known

    @property
    def part(self) -> str:
        """The name under which model code requests this option."""
        return self.name.removeprefix(f"{SECOND_KEY}.")

    @property
    def label(self) -> str:
        """The option as a user selects it, such as `attention=se`."""
        suffix = (
            f" with {self.name.removesuffix(self.part)}{self.slot.in_block_key}=true" if self.in_block else ""
        )
        return f"{self.name}={self.choice or self.target}{suffix}"

    @property
    def requested_part(self) -> str:
        """The part that the network must have for this option to be built."""
        return "bottleneck" if self.in_block else self.part

    @property
    def config(self) -> dict[str, Any]:
        return {"_target_": self.target, **self.arguments}

    @property
    def is_default(self) -> bool:
        return self.target == self.slot.default_target and not self.arguments

    def selects_stage(self, stage: str) -> bool:
        return self.stages is None or any(matches_stage(selector, stage) for selector in self.stages)


def get_stage_name(selector: StageSelector) -> str:
    """Return the name of backbone stage number `selector`; a name is returned unchanged."""
    return f"backbone.stage{selector}" if isinstance(selector, int) else selector


def matches_stage(selector: StageSelector, stage: str) -> bool:
    """Return whether `selector` is the number, the name or the group (such as `backbone`) of `stage`."""
    name = get_stage_name(selector)
    return name == stage or stage.partition(".")[0] in (name, *STAGE_GROUPS.get(name, ()))


def get_slot_names(*, inference_only: bool = False) -> list[str]:
    """Return the slots' settings keys; with `inference_only`, only those that affect inference."""
    return [name for name, slot in SLOTS.items() if slot.affects_inference or not inference_only]


def get_stages_keys() -> list[str]:
    """Return the settings keys that select stages, such as `attention_stages`."""
    return [slot.stages_key for slot in SLOTS.values() if slot.stages_key]


def get_placement_defaults() -> dict[str, Any]:
    """Return the settings keys that place options, other than the stages keys, with their neutral values."""
    in_block_keys = [slot.in_block_key for slot in SLOTS.values() if slot.in_block_key]
    return {"levels": None, **dict.fromkeys(in_block_keys, False), SECOND_KEY: {}}


def resolve_levels(settings: Mapping[str, Any]) -> list[int] | None:
    """Return the sorted `levels` of `settings`, or None if they are the model's own."""
    if (levels := settings.get("levels")) is None:
        return None
    if not (
        isinstance(levels, list | tuple)
        and len(levels) > 1
        and all(type(level) is int and level in LEVEL_RANGE for level in levels)
        and sorted(levels) == list(range(min(levels), max(levels) + 1))
    ):
        raise UserError(
            f"levels={levels} must list two or more consecutive levels from {LEVEL_RANGE[0]} to "
            f"{LEVEL_RANGE[-1]}, such as levels=[2,3,4,5]."
        )
    model = settings["model"]
    level_count = len(model["neck_widths"]) if isinstance(model.get("neck_widths"), list) else 3
    is_default = str(model.get("_target_")).startswith(BUILT_IN_PACKAGES) and (len(levels), max(levels)) == (
        level_count,
        BASE_STAGE_COUNT,
    )
    return None if is_default else sorted(levels)


def resolve_choices(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the chosen config group options by settings key, such as `second.attention`."""
    return {group.rpartition("@")[2]: choice for group, choice in (settings.get("choices") or {}).items()}


def resolve_options(settings: Mapping[str, Any], slot_names: Sequence[str]) -> dict[str, SlotOption]:
    """Return the options that `settings` choose for `slot_names` and their nested slots, by name.

    Targets have their public names. A slot missing from `settings` has its default option, and a slot that
    keeps the model's own part is omitted. A second option is named `second.<slot>`.
    """
    options: dict[str, SlotOption] = {}
    for name in slot_names:
        options |= _resolve_option(name, SLOTS[name], settings.get(name), settings)
        options |= _resolve_second_option(name, settings)
    choices = resolve_choices(settings)
    return {name: replace(option, choice=choices.get(name)) for name, option in options.items()}


def list_architecture(settings: Mapping[str, Any], *, inference_only: bool = False) -> list[dict[str, Any]]:
    """Return what resolved `settings` build where, as JSON values sorted by slot, for hashing.

    A slot at its default option is omitted while that option is at revision 1, so adding a slot changes no
    hash. Reserved keys, such as `model.loss`, are omitted. Imports built-in modules, but no user code.

    Args:
        settings: resolved settings, in the current or an earlier run format.
        inference_only: omit the slots that cannot affect inference.

    Returns:
        One dict per slot: `slot`, `stages` (sorted names, or None for all), `target`, `arguments`, and
        `revisions`, which maps every target in the option to `get_revision(target)`. The model's `arguments`
        include `levels`, and an insertion's include `in_block`, unless these are neutral.
    """
    entries = []
    for name, option in sorted(
        resolve_options(settings, get_slot_names(inference_only=inference_only)).items()
    ):
        revisions = {target: get_revision(target) for target in find_targets(option.config)}
        if not option.is_default or revisions[option.target] not in (None, 1):
            stages = option.stages and sorted(map(get_stage_name, option.stages))
            placement = {
                "levels": resolve_levels(settings) if option.slot.kind is SlotKind.BASE else None,
                "in_block": option.in_block,
            }
            entries.append(
                {
                    "slot": name,
                    "stages": stages,
                    "target": option.target,
                    "arguments": option.arguments | {key: value for key, value in placement.items() if value},
                    "revisions": revisions,
                }
            )
    return entries


def get_revision(target: str) -> int | None:
    """Return the `revision` of a built-in target, or None for any other, whose code must be hashed."""
    if not target.startswith(BUILT_IN_PACKAGES):
        return None
    try:
        return getattr(import_target(target), "revision", None)
    except (ImportError, AttributeError) as error:
        raise UserError(f"_target_: {target} cannot be imported: {error}.") from error


def _resolve_option(name: str, slot: Slot, config: Any, settings: Mapping[str, Any]) -> dict[str, SlotOption]:
    if config is None and slot.default_target:
        config = {"_target_": slot.default_target}
    if not config and not slot.default_target and slot.kind is not SlotKind.BASE:
        return {}
    if not isinstance(config, Mapping) or not isinstance(config.get("_target_"), str):
        raise UserError(f"The YAML file of this {name} needs a `_target_: module.Class` line.")
    excluded_keys = {*slot.reserved_keys, *slot.nested_slots}
    arguments = migrate_settings({key: value for key, value in config.items() if key not in excluded_keys})
    target = arguments.pop("_target_")
    in_block = settings.get(slot.in_block_key, False) if slot.in_block_key else False
    if not isinstance(in_block, bool):
        raise UserError(f"{slot.in_block_key}={in_block} must be true or false.")
    stages = resolve_stages(name, slot, settings)
    options = {name: SlotOption(name, slot, target, arguments, stages, in_block)}
    for key, nested_slot in slot.nested_slots.items():
        options |= _resolve_option(f"{name}.{key}", nested_slot, config.get(key), settings)
    return options


def _resolve_second_option(name: str, settings: Mapping[str, Any]) -> dict[str, SlotOption]:
    slot, second = SLOTS[name], settings.get(SECOND_KEY) or {}
    if not (config := second.get(name)) or (
        slot.kind is SlotKind.INSERTION and config == {"_target_": slot.default_target}
    ):
        return {}
    if not slot.stages_key:
        raise UserError(f"{SECOND_KEY}.{name}: a detector has one {name}, so it cannot be filled twice.")
    if (stages := second.get(slot.stages_key)) is None:
        raise UserError(f"A second {name} needs its stages, such as {SECOND_KEY}.{slot.stages_key}=[neck].")
    placement = {**second, slot.stages_key: [stages] if isinstance(stages, int | str) else stages}
    return _resolve_option(f"{SECOND_KEY}.{name}", replace(slot, default_target=None), config, placement)


def resolve_stages(name: str, slot: Slot, settings: Mapping[str, Any]) -> tuple[StageSelector, ...] | None:
    """Return the validated entries of the stages key of `slot`; None selects all stages."""
    stages = settings.get(slot.stages_key) if slot.stages_key else None
    if stages is None:
        return slot.default_stages
    if not (
        isinstance(stages, list | tuple)
        and all(type(selector) in (int, str) for selector in stages)
        and 0 < len(stages) == len(set(map(get_stage_name, stages)))
    ):
        hint = f" For no {name}, use {name}=none." if slot.kind is SlotKind.INSERTION else ""
        raise UserError(
            f"{slot.stages_key}={stages} must list one or more distinct stages, "
            f"such as {slot.stages_key}=[3,4,5].{hint}"
        )
    return tuple(stages)
