"""Read the tensors and class names of a checkpoint file, without executing any code in it."""

import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rsablate.errors import UserError

# The keys under which training scripts store a model, in order of preference.
MODEL_KEYS = ("ema", "model", "state_dict")
# dill pickles a built-in type as a call of this function with the type's name.
DILL_TYPE_LOADER = "dill._dill._load_type"
DILL_TYPES = {"set": set, "OrderedDict": OrderedDict}


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]  # under the keys that the file uses
    class_names: list[str] | None  # None unless the file holds an Ultralytics model


class PickleStub:
    """Substitutes for every class and function that a pickle names. It only stores attributes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_checkpoint(path: Path, settings_key: str = "weights") -> Checkpoint:
    """Read a state dict, a pickled module or a safetensors file. Errors name `settings_key`."""
    if not path.is_file():
        raise UserError(f"{settings_key}: there is no file {path}.")
    try:
        content = _load_file(path)
        if isinstance(content, dict):
            content = next((content[key] for key in MODEL_KEYS if content.get(key)), content)
        items = _iterate_tensors(content) if isinstance(content, PickleStub) else content.items()
        tensors = {str(name): value for name, value in items if isinstance(value, Tensor)}
        if not tensors:
            raise ValueError("no tensors")
        return Checkpoint(tensors, _get_class_names(content))
    # A damaged pickle can raise almost anything, and torch's own message advises an unsafe way to load it.
    except Exception as error:
        raise UserError(
            f"{settings_key}: {path} cannot be read. It must be a checkpoint saved by rsablate, Ultralytics "
            "or timm; if it is one, copy or download it again."
        ) from error


def _load_file(path: Path) -> Any:
    # The suffix does not tell: the files in Hugging Face's cache have none.
    with path.open("rb") as file:
        is_safetensors = file.read(10)[7:] == b'\0{"'  # a 64-bit length, then the JSON header
    if is_safetensors:
        from safetensors.torch import load_file

        return load_file(path)
    # Files from before PyTorch 1.6 are no archives. They load if they hold only tensors.
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    substitutes: list[Any] = [
        (_get_dill_type if name == DILL_TYPE_LOADER else PickleStub, name) for name in names
    ]
    with torch.serialization.safe_globals(substitutes):
        return torch.load(path, map_location="cpu", weights_only=True)


def _get_dill_type(name: str) -> type:
    return DILL_TYPES.get(name, PickleStub)


def _iterate_tensors(module: PickleStub, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the items that `state_dict` would return if the real classes had been unpickled."""
    fields = vars(module)
    for name, tensor in {**fields.get("_parameters", {}), **fields.get("_buffers", {})}.items():
        yield prefix + name, tensor
    for name, child in fields.get("_modules", {}).items():
        if isinstance(child, PickleStub):
            yield from _iterate_tensors(child, f"{prefix}{name}.")


def _get_class_names(model: Any) -> list[str] | None:
    names = getattr(model, "names", None)
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    return list(map(str, names)) if isinstance(names, list | tuple) else None
