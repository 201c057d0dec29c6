"""The JSON records of runs, studies and reports: written with a checksum, and verified when read.

The checksum detects damage and edits. Anyone can recompute it, so each model also restricts its values.
"""

import json
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationError

from rsablate.errors import UserError
from rsablate.files import compute_digest, read_json, write_json
from rsablate.targets import BUILT_IN_PACKAGES, find_targets

CHECKSUM_KEY = "checksum"


class DamagedRunError(UserError):
    """A stored file exists but cannot be read."""


class ModifiedRecordError(UserError):
    """A record is readable, but is not what was written. Unlike a damaged one, it is never trained over."""


def validate_file_name(name: str) -> str:
    """Return `name` if it is one path component on every operating system. Raise ValueError otherwise."""
    if PureWindowsPath(name).name != name or not name.strip(". ") or "\0" in name or len(name) > 200:
        raise ValueError(f"{name[:200]!r} is not a file name")
    return name


FileName = Annotated[str, AfterValidator(validate_file_name)]


def write_record(path: Path, content: dict[str, Any]) -> None:
    """Write `content` as JSON with its checksum, which does not depend on formatting or key order."""
    content = json.loads(json.dumps(content))  # integer keys become strings, as they are when read
    write_json(path, content | {CHECKSUM_KEY: compute_digest(content)})


def read_record[Model: BaseModel](path: Path, model: type[Model], latest_format: int = 1) -> Model | None:
    """Return the record in `path`, or None if the file does not exist. Format 1 may lack a checksum.

    Raises:
        DamagedRunError: The file is not a valid `model`.
        ModifiedRecordError: The content does not match its checksum.
        UserError: The file's `format` exceeds `latest_format`.
    """
    try:
        content = read_json(path)
        if not isinstance(content, dict):
            raise ValueError("it lacks format")
        if (checksum := content.pop(CHECKSUM_KEY, None)) and checksum != compute_digest(content):
            raise ModifiedRecordError(_describe_modification(path, content))
        if not isinstance(content.get("format"), int):
            raise ValueError("it lacks format")
        if content["format"] > latest_format:
            raise UserError(f"{path} was written by a newer rsablate. Upgrade to read it.")
        return model.model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise make_damage_error(path, error) from error


def make_damage_error(path: Path, error: Exception) -> DamagedRunError:
    """Return the error that names `path` and, for a ValidationError, its first invalid key."""
    if not isinstance(error, ValidationError):
        return DamagedRunError(f"{path} is damaged: {error}")
    first_error = error.errors()[0]
    key, reason = ".".join(map(str, first_error["loc"])), first_error["msg"].removeprefix("Value error, ")
    return DamagedRunError(f"{path} is damaged: {f'{key}: ' if key else ''}{reason}")


def _describe_modification(path: Path, content: dict[str, Any]) -> str:
    targets = [
        f"`_target_: {name}`" for name in find_targets(content) if not name.startswith(BUILT_IN_PACKAGES)
    ]
    code = f" It names {', '.join(targets[:3])}, which was not executed." if targets else ""
    return (
        f"{path} was modified after it was written: its checksum does not match.{code} "
        "Restore it, or delete it and repeat the command that wrote it."
    )
