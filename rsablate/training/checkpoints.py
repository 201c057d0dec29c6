"""Checkpoint and weight files: written atomically, and verified when read."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from rsablate.files import write_atomically

log = logging.getLogger(__name__)


def save_tensors(content: Any, path: Path, *, is_checkpoint: bool = False) -> None:
    """Save `content` through memory, because torch's own writer reports a full disk as an internal error."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    if is_checkpoint:  # one that is saved again, or copied from another run, then lacks this comment
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = path.parent.name.encode()
    with write_atomically(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Return the checkpoint at `path`, or None if it is absent or damaged."""
    if not path.exists():
        return None
    content = io.BytesIO(path.read_bytes())
    try:
        archive = zipfile.ZipFile(content)
        if archive.testzip():  # torch.load does not verify checksums
            raise zipfile.BadZipFile("a checksum is wrong")
        if archive.comment != path.parent.name.encode():
            raise zipfile.BadZipFile("this run did not write it")
        content.seek(0)
        return torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # damage to the archive's headers raises errors of many kinds
        log.warning("%s is damaged (%s). The run starts again.", path, error)
        return None
