"""The module builder: it builds each part of a detector at a named stage, and records what it built where.

Model code requests a part by name, such as `block`, and supplies the model's default. If a slot of that
name selects the stage, its option is built instead. Each part draws its initial weights from a random
stream derived from the seed, the stage and the part's name, so replacing one part changes no other.
"""

import hashlib
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rsablate.errors import UserError
from rsablate.models.slots import SECOND_KEY, SlotKind, SlotOption, StageSelector, matches_stage

# A part's stream is "<stage>/<part>", where "/" nests streams, unless a pattern below renames it.
# Stream names determine the initial weights, so these rows must never change. New slots need none.
STREAM_ALIASES = (
    (r"backbone\.(stage\d+)/(?:stem|downsampler)", r"\1.down"),
    (r"backbone\.(stage\d+)/block", r"\1.block"),
    (r"backbone\.stage(\d+)/attention", r"attention.\1"),
    (r"pyramid_pooling/pyramid_pooling", "pool"),
    (r"pyramid_pooling/upsampler\.refine", "refine"),
    (r"(bottom_up\.p\d+)/downsampler", r"\1/down"),
    (r"(widen\.p\d+)/widen", r"\1"),
    (r"(neck|head)/\1", r"\1"),
)
# The parts whose bottlenecks the slots reach. A custom neck builds its blocks as the part `neck`.
BOTTLENECK_HOSTS = ("block", "neck")
# By part, the slots whose options determine where it exists and what it receives.
HOST_SLOTS = {
    "stem": ("backbone",),
    "downsampler": ("backbone", "neck"),
    "block": ("backbone", "neck"),
    "bottleneck": ("block", "backbone", "neck"),
    "neck": ("backbone",),
    "upsampler": ("neck",),
    "attention": ("backbone", "neck"),
}


@dataclass(frozen=True, eq=False)
class BuildRecord:
    """A module that the builder built.

    Attributes:
        slot: the name of the part, which is the name of the slot that can replace it.
        stage: for example `backbone.stage5`, `pyramid_pooling`, `top_down.p3` or `head`.
        module: the module, which the detector owns.
        context: the positional constructor arguments, such as channel counts.
        option: the slot's option; None for the model's own part.
    """

    slot: str
    stage: str
    module: nn.Module
    context: tuple[Any, ...]
    option: SlotOption | None

    @property
    def target(self) -> str | None:
        return self.option.target if self.option else None

    @property
    def arguments(self) -> dict[str, Any]:
        return self.option.arguments if self.option else {}

    def __str__(self) -> str:
        return f"{self.slot} {type(self.module).__name__}"


class OutputInsertions(nn.Module):
    """Holds the modules that a forward hook applies to the output of this module's parent."""

    def __init__(self, modules: nn.Sequential) -> None:
        super().__init__()
        self.layers = modules

    def forward(self, x: Tensor) -> Tensor:
        """Return `x`, since a parent that derives from `nn.Sequential` calls every child."""
        return x


class ModuleBuilder:
    """Builds the parts of one detector.

    Args:
        options: the chosen options by slot name, from `resolve_options`.
        instantiate: called as `instantiate(option, *context, hints=hints)` to build an option's module.
        model_label: the base model and its levels, for error messages.

    Attributes:
        records: in order of completion, so a module precedes any module that contains it.
        stage: the stage that is being built.
        available_stages: by slot name, the stages at which an option could be built, with repeats.
        common_hints: the hints of every part, such as the base model's `activation`.
    """

    def __init__(
        self,
        options: Mapping[str, SlotOption],
        instantiate: Callable[..., nn.Module],
        model_label: str = "this model",
    ) -> None:
        self.options, self.instantiate, self.model_label = options, instantiate, model_label
        self.records: list[BuildRecord] = []
        self.common_hints: dict[str, Any] = {}
        self.stage, self._part = "", ""
        self.available_stages: dict[str, list[str]] = defaultdict(list)
        self._bottleneck_counts: Counter[str] = Counter()

    @contextmanager
    def enter_stage(self, stage: str, part: str) -> Iterator[None]:
        """Make this builder and `stage` current, and draw from the random stream of `part` at `stage`."""
        with ExitStack() as stack:
            stack.callback(_current_builder.reset, _current_builder.set(self))
            stack.callback(vars(self).update, stage=self.stage, _part=self._part)
            self.stage, self._part = stage, part
            for name in _get_stream_path(stage, part).split("/"):
                digest = hashlib.blake2b(f"{torch.initial_seed()}/{name}".encode(), digest_size=8).digest()
                stack.enter_context(use_seed(int.from_bytes(digest)))
            yield

    def build_part(
        self, stage: str, part: str, default: Callable[..., Any] | None, *context: Any, **hints: Any
    ) -> Any:
        """Build `part` at `stage` in its own random stream: the slot's option, or else `default(*context)`.

        A `default` of None or `nn.Identity` means that the model has no such part, so no option replaces it.
        `hints` describe the default, such as its `depth`. An option receives those that it names.
        """
        if default is None or default is nn.Identity:
            return nn.Identity()
        with self.enter_stage(stage, part):
            return self.build_in_current_stage(part, default, *context, **hints)

    def build_in_current_stage(
        self, part: str, default: Callable[..., Any], *context: Any, **hints: Any
    ) -> Any:
        """Like `build_part`, for a part inside the module being built, whose stage and stream it shares."""
        if option := self._select_option(part, self.stage):
            return self.build_option(option, *context, **hints)
        module = default(*context)
        self.records.append(BuildRecord(part, self.stage, module, context, None))
        return module

    def build_option(self, option: SlotOption, *context: Any, **hints: Any) -> nn.Module:
        """Build and record `option` at the current stage."""
        self.available_stages[option.name].append(self.stage)
        try:
            module = self.instantiate(option, *context, hints=self.common_hints | hints)
        except UserError as error:
            if self.model_label in str(error):  # raised for a part inside this one
                raise
            location = f"{option.label} at {self.stage} of {self._format_hosts(option.requested_part)}"
            raise UserError(f"{str(error).rstrip('.')} ({location}).") from error
        self.records.append(BuildRecord(option.part, self.stage, module, context, option))
        return module

    def build_bottleneck(self, default: Callable[[], nn.Module], channels: int, **hints: Any) -> nn.Module:
        """Return `default()` or the `bottleneck` option, with any attention that is chosen for its inside."""
        # Built even if it is replaced, so that the block's later layers keep their initial weights.
        module = default()
        if self._part not in BOTTLENECK_HOSTS:
            return module
        self._bottleneck_counts[self.stage] += 1
        with self.enter_stage(self.stage, f"bottleneck{self._bottleneck_counts[self.stage]}"):
            if option := self._select_option("bottleneck", self.stage):
                module = self.build_option(option, channels, **hints)
            if insertions := self.build_insertions(self.stage, channels, in_block=True):
                _attach_insertions(module, insertions)
        return module

    def build_insertions(self, stage: str, channels: int, *, in_block: bool = False) -> nn.Sequential:
        """Build the inserted modules that follow `stage`, keyed by slot name and in slot table order."""
        modules = OrderedDict()
        for name, option in self.options.items():
            if option.slot.kind is not SlotKind.INSERTION or option.in_block != in_block:
                continue
            self.available_stages[name].append(stage)
            if option.selects_stage(stage) and not (option.is_default and in_block):
                key = option.part.rpartition(".")[2]
                with self.enter_stage(stage, name):
                    modules[key if name == option.part else f"{SECOND_KEY}_{key}"] = self.build_option(
                        option, channels
                    )
        return nn.Sequential(modules)

    def check_options_applied(self, own_targets: Collection[str] = ()) -> None:
        """Reject a stage selector that matched nothing, and an option that was never built.

        A default option may be unused, and so may one of `own_targets`, which the base model selects itself.
        """
        built_names = {record.option.name for record in self.records if record.option}
        for name, option in self.options.items():
            is_default = option.is_default or (option.target in own_targets and name == option.part)
            if is_default and option.stages == option.slot.default_stages:
                continue
            if not self.available_stages[name] and not option.is_default:
                raise UserError(
                    f"{option.label} conflicts with {self._format_hosts(option.requested_part)}: "
                    f"that network has no {option.requested_part}, so it would be ignored."
                )
            prefix = name.removesuffix(option.part)
            self.check_stages(name, f"{prefix}{option.slot.stages_key or option.part}", option.stages)
            if name not in built_names and not option.is_default:
                raise UserError(
                    f"{option.label} conflicts with {SECOND_KEY}.{name}, which replaces it at every stage."
                )

    def check_stages(self, name: str, key: str, selectors: Sequence[StageSelector] | None) -> None:
        """Reject an entry of the settings key `key` that matches no stage at which the slot `name` exists."""
        stages = list(dict.fromkeys(self.available_stages[name]))
        for selector in selectors or ():
            if stages and not any(matches_stage(selector, stage) for stage in stages):
                option = self.options.get(name)
                raise UserError(
                    f"{key}: {selector} matches no stage of "
                    f"{self._format_hosts(option.requested_part if option else name)}. "
                    f"{option.label if option else f'The {name}'} can be built at {', '.join(stages)}."
                )

    def _format_hosts(self, part: str) -> str:
        """Return the settings that determine where `part` exists, as in `neck=afpn on model=yolov8n`."""
        options = (self.options.get(name) for name in HOST_SLOTS.get(part, ()))
        labels = " and ".join(option.label for option in options if option and not option.is_default)
        return f"{labels} on {self.model_label}" if labels else self.model_label

    def _select_option(self, part: str, stage: str) -> SlotOption | None:
        names = [f"{SECOND_KEY}.{part}", part]
        for name in names:
            self.available_stages[name].append(stage)
        options = [
            option for name in names if (option := self.options.get(name)) and option.selects_stage(stage)
        ]
        if len(options) > 1 and options[1].stages:
            raise UserError(f"{options[1].label} conflicts with {options[0].label}: both select {stage}.")
        return options[0] if options else None


def _attach_insertions(bottleneck: nn.Module, insertions: nn.Sequential) -> None:
    """Add `insertions` as a child of `bottleneck`, since a wrapper would rename its weights."""
    if callable(extend_branch := getattr(bottleneck, "extend_branch", None)):
        extend_branch(insertions)
    else:
        bottleneck.add_module("inserted", OutputInsertions(insertions))
        bottleneck.register_forward_hook(_apply_output_insertions)


def _apply_output_insertions(bottleneck: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return bottleneck.get_submodule("inserted.layers")(output)


_current_builder: ContextVar[ModuleBuilder | None] = ContextVar("current_builder", default=None)


def get_current_builder() -> ModuleBuilder:
    """Return the builder that is building the caller, or a new one that builds only the model's own parts."""
    return _current_builder.get() or ModuleBuilder({}, nn.Identity)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's global CPU generator with `seed`, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _get_stream_path(stage: str, part: str) -> str:
    path = f"{stage}/{part}"
    for pattern, alias in STREAM_ALIASES:
        if match := re.fullmatch(pattern, path):
            return match.expand(alias)
    return path
