"""The detector, `head(neck(backbone(images)))`, and its fused form for inference."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from rsablate.errors import UserError
from rsablate.models import upsamplers
from rsablate.models.activations import replace_activations
from rsablate.models.backbones import Backbone
from rsablate.models.blueprint import Blueprint
from rsablate.models.builder import ModuleBuilder
from rsablate.models.heads import Head
from rsablate.models.necks import PathAggregation
from rsablate.models.upsamplers import Nearest


class Detector(nn.Module):
    """The base model `blueprint` for `num_classes` classes, with the slot options of `builder`.

    Attributes:
        inserted: by level, the modules such as attention between the neck and the head.
        build_records: what was built where, as a tuple of `BuildRecord`.
        slot_stages: by slot name, the stages at which this network can hold an option.
    """

    def __init__(self, blueprint: Blueprint, num_classes: int, builder: ModuleBuilder) -> None:
        super().__init__()
        builder.common_hints["activation"] = blueprint.neck.activation
        self.backbone = Backbone(blueprint, builder)
        plan = replace(
            blueprint.neck, channels=self.backbone.out_channels, stage_channels=self.backbone.stage_channels
        )
        build_upsampler = partial(builder.build_in_current_stage, "upsampler", blueprint.upsampler or Nearest)
        self.neck = builder.build_part("neck", "neck", PathAggregation, plan, build_upsampler)
        channels = getattr(self.neck, "out_channels", None)
        if not isinstance(channels, list | tuple) or len(channels) != len(blueprint.levels):
            raise UserError(
                f"The neck {type(self.neck).__name__} must set `self.out_channels` to a list of "
                f"{len(blueprint.levels)} channel counts, finest level first, not {channels}."
            )
        self.inserted = nn.ModuleDict(
            {
                f"p{level}": builder.build_insertions(f"head.p{level}", count)
                for level, count in zip(blueprint.levels, channels, strict=True)
            }
        )
        hints = {"anchors": blueprint.anchors} if blueprint.anchors else {}
        self.head: Head = builder.build_part(
            "head",
            "head",
            partial(blueprint.head, **hints),
            channels,
            blueprint.strides,
            num_classes,
            **hints,
        )
        replace_activations(self, builder)
        own_upsamplers = [blueprint.upsampler] if blueprint.upsampler else []
        builder.check_options_applied([f"{upsamplers.__name__}.{own.__name__}" for own in own_upsamplers])
        self.build_records = tuple(builder.records)
        self.slot_stages = {
            name: list(dict.fromkeys(stages)) for name, stages in builder.available_stages.items()
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map `images` (B, 3, H, W) in 0..1 to one map of logits per level, the input of `head.decode`."""
        return self.head(self.features(images))

    def extract_features(self, images: Tensor) -> dict[int, Tensor]:
        """Return the neck's outputs for `images` (B, 3, H, W) in 0..1, keyed by level, finest first."""
        stage_maps = self.backbone.run_stages(images)
        features = self.backbone.pool_stages(stage_maps)
        # The neck interface is a list in level order, for built-in and custom necks alike.
        extra_inputs = [stage_maps] if getattr(self.neck, "reads_stage_maps", False) else []
        maps = self.neck(list(features.values()), *extra_inputs)
        return {level: self.inserted[f"p{level}"](x) for level, x in zip(features, maps, strict=True)}

    def features(self, images: Tensor) -> list[Tensor]:
        """Return the values of `extract_features`, which are the head's input."""
        return list(self.extract_features(images).values())

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `nn.Module.to`, except that `convert_to_channels_last` applies that memory format."""
        if kwargs.get("memory_format") == torch.channels_last:
            del kwargs["memory_format"]
            convert_to_channels_last(self)
        return super().to(*args, **kwargs)

    def get_slot_modules(self, slot: str) -> list[nn.Module]:
        """Return the modules built for `slot`, such as "upsampler", in build order."""
        return [record.module for record in self.build_records if record.slot == slot]


def convert_to_channels_last(module: nn.Module) -> None:
    """Convert the 4-D weights of `module` in place, except in a module that sets `needs_contiguous_format`.

    A convolution with channels-last weights has channels-last output, whatever the format of its input.
    """
    if getattr(module, "needs_contiguous_format", False):
        return
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if not nn.parameter.is_lazy(tensor) and tensor.ndim == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    for child in module.children():
        convert_to_channels_last(child)


def fuse_detector(detector: Detector) -> Detector:
    """Return an eval-mode copy with batch normalisation and parallel branches folded into convolutions."""
    fused_detector = copy.deepcopy(detector).eval()
    # Children precede parents, so a multi-branch block receives branches that are already folded.
    for module in reversed(list(fused_detector.modules())):
        if callable(fold := getattr(module, "fold_for_inference", None)):
            fold()
    return fused_detector
