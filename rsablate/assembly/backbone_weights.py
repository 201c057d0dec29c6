"""The pretrained weights of `backbone=timm`: locating or downloading their file, and reading it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rsablate.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from rsablate.models.backbones import TimmBackbone

TIMM_TARGET = "rsablate.models.backbones.TimmBackbone"
HUB_FILE_NAME = "model.safetensors"
LOCAL_FILE_HINT = "pass backbone.pretrained=FILE, or train from random weights with backbone.pretrained=false"

log = logging.getLogger(__name__)


def locate_backbone_weights(backbone: Mapping[str, Any] | None) -> Path | None:
    """Return the file of pretrained weights that the `backbone` settings select; None if there is none.

    The file is downloaded unless it is cached. Never call this with the settings of a stored run.
    """
    if not backbone or backbone.get("_target_") != TIMM_TARGET:
        return None
    pretrained = backbone.get("pretrained", True)
    if isinstance(pretrained, bool):
        return _download_weights(str(backbone.get("name"))) if pretrained else None
    if not (isinstance(pretrained, str | Path) and (path := Path(pretrained).expanduser()).is_file()):
        raise UserError(f"backbone.pretrained={pretrained} must be true, false or an existing file.")
    return path


def read_backbone_weights(backbone: "TimmBackbone", path: Path) -> dict[str, "Tensor"]:
    """Return the state dict of `backbone.network` with the weights of the timm checkpoint at `path`."""
    import torch

    from rsablate.assembly.checkpoint_files import read_checkpoint
    from rsablate.models.builder import use_seed

    checkpoint = read_checkpoint(path, "backbone.pretrained").tensors
    message = f"backbone.pretrained: {path} does not hold the weights of backbone.name={backbone.name}"
    # timm ignores the missing keys of some models. A tensor that it did not load differs between seeds.
    state_dicts = []
    for seed in (0, 1):
        try:
            with use_seed(seed), _disable_timm_warnings():
                state_dicts.append(backbone.create_network(checkpoint).state_dict())
        except Exception as error:  # the key conversion of each model fails in its own way
            raise UserError(f"{message}: {' '.join(str(error).split())[:200]}") from error
    first, second = state_dicts
    if missing := [name for name in first if not torch.equal(first[name], second[name])]:
        raise UserError(f"{message}: {len(missing)} tensors are missing, such as {missing[0]}.")
    return first


@cache
def _download_weights(name: str) -> Path:
    from rsablate.models.backbones.timm_backbone import get_pretrained_config

    config = get_pretrained_config(name)
    if not config.hf_hub_id:
        raise UserError(
            f"backbone.name={name} has no weights on Hugging Face. If you have a file, {LOCAL_FILE_HINT}."
        )
    from huggingface_hub import hf_hub_download

    file_name = config.hf_hub_filename or HUB_FILE_NAME
    # The cache comes first, so an update on the hub changes no run id.
    with suppress(OSError):
        return Path(hf_hub_download(config.hf_hub_id, file_name, local_files_only=True))
    log.info("Downloading the pretrained weights of %s", name)
    try:
        return Path(hf_hub_download(config.hf_hub_id, file_name))
    except Exception as error:  # the errors of the hub and of its HTTP client have no common base class
        raise UserError(
            f"Cannot download the weights of backbone.name={name} ({type(error).__name__}). Download "
            f"https://huggingface.co/{config.hf_hub_id}/resolve/main/{file_name} on another machine and "
            f"{LOCAL_FILE_HINT}."
        ) from error


@contextmanager
def _disable_timm_warnings() -> Iterator[None]:
    """timm warns about the classifier's layers, which a feature extractor lacks."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
