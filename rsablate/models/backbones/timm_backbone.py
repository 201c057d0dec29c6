"""A backbone from timm, the PyTorch Image Models library (Wightman, 2019)."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rsablate.errors import UserError

PRETRAINED_LEARNING_RATE_FACTOR = 0.1


class TimmBackbone(nn.Module):
    """The feature extractor of a timm model, with the input normalisation that its weights expect.

    The constructor never downloads or reads a file, so stored settings cannot either.
    `rsablate.assembly.weights` loads the pretrained weights before training.

    Args:
        levels: the levels that the neck reads. The network is cut after the last.
        name: a timm model, with or without the tag of its weights.
        pretrained: whether, and from which file, pretrained weights will be loaded.
        learning_rate_factor: scales the learning rate of the network; None for 0.1 if `pretrained`, else 1.

    Attributes:
        out_channels: the channel count of each output, by level. It includes the levels below `levels`.
    """

    revision = 1
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        levels: Sequence[int],
        name: str,
        pretrained: bool | str = True,
        learning_rate_factor: float | None = None,
    ) -> None:
        super().__init__()
        if learning_rate_factor is None:
            learning_rate_factor = PRETRAINED_LEARNING_RATE_FACTOR if pretrained else 1.0
        if type(learning_rate_factor) not in (int, float) or not 0 <= learning_rate_factor <= 100:
            raise UserError(
                f"backbone.learning_rate_factor={learning_rate_factor} must be null or from 0 to 100."
            )
        self.name, config = name, get_pretrained_config(name)
        # Window attention accepts other image sizes than that of its pretraining only on request.
        self.arguments: dict[str, Any] = {"strict_img_size": False} if config.fixed_input_size else {}
        indices = self._find_feature_indices(levels)
        self.arguments["out_indices"] = tuple(indices.values())
        self.network = self.create_network()
        self.network.learning_rate_factor = float(learning_rate_factor)
        self.out_channels = dict(zip(indices, self.network.feature_info.channels(), strict=True))
        self.has_channels_last_outputs = getattr(self.network, "output_fmt", None) == "NHWC"
        self.register_buffer("mean", torch.tensor(config.mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        maps = self.network((images - self.mean) / self.std)
        if self.has_channels_last_outputs:
            maps = [x.permute(0, 3, 1, 2) for x in maps]
        return dict(zip(self.out_channels, maps, strict=True))

    def create_network(self, checkpoint: Mapping[str, Tensor] | None = None) -> Any:
        """Return a new feature extractor, with the weights of the classifier's `checkpoint` if given."""
        import timm

        network: Any = timm.create_model(
            self.name,
            pretrained=bool(checkpoint),  # with a state dict in the overlay, timm reads no other source
            pretrained_cfg_overlay={"state_dict": dict(checkpoint)} if checkpoint else None,
            features_only=True,
            **self.arguments,
        )
        last_stage = re.fullmatch(r"blocks\.(\d+)", network.feature_info.module_name()[-1])
        if last_stage and isinstance(getattr(network, "blocks", None), nn.Sequential):
            _trim_mobile_network(network, int(last_stage[1]))
        return network

    def _find_feature_indices(self, levels: Sequence[int]) -> dict[int, int]:
        """Return, by level, the index of the last feature map at its stride."""
        try:
            with torch.random.fork_rng(devices=[]):
                features = self.create_network().feature_info.info
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"backbone.name={self.name} has no feature maps for any image size: {error}"
            ) from error
        indices = {feature["reduction"]: index for index, feature in enumerate(features)}
        if any(2**level not in indices for level in levels):
            raise UserError(
                f"backbone.name={self.name} conflicts with levels={list(levels)}: it has the strides "
                f"{list(indices)}, and the neck needs {[2**level for level in levels]}."
            )
        return {level: indices[2**level] for level in range(2, levels[-1] + 1) if 2**level in indices}


def _trim_mobile_network(network: Any, last_index: int) -> None:
    """Remove what only the classifier needs from a network of the EfficientNet or MobileNet family.

    These are the stages after `last_index`, which timm would run, and MobileNet's last 1×1 expansion.
    """
    network.blocks = network.blocks[: last_index + 1]
    convs = [module for module in network.blocks[-1].modules() if isinstance(module, nn.Conv2d)]
    if len(convs) == 1 and convs[0].kernel_size == convs[0].stride == (1, 1):
        network.blocks[-1] = nn.Identity()
        feature_info = network.feature_info
        feature_info.info[feature_info.out_indices[-1]]["num_chs"] = convs[0].in_channels


def get_pretrained_config(name: Any) -> Any:
    """Return timm's `PretrainedCfg` of the registered model `name`, or raise a UserError.

    timm's `hf-hub:` and `local-dir:` names are rejected, because resolving one downloads or reads files.
    """
    try:
        import timm
    except ImportError as error:
        raise UserError("backbone=timm needs the timm package: pip install timm") from error
    if isinstance(name, str) and re.fullmatch(r"\w+(\.[\w-]+)?", name) and timm.is_model(name):
        try:
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:  # an unknown tag
            pass
    matches = difflib.get_close_matches(str(name), [*timm.list_models(), *timm.list_pretrained()], n=1)
    hint = f"Did you mean {matches[0]}?" if matches else "timm.list_pretrained() lists them."
    raise UserError(f"backbone.name={name} is not the name of a timm model. {hint}")
