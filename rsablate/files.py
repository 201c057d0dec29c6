"""Atomic writes, file locks, content digests and the cache directory."""

import errno
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

PARTIAL_SUFFIX = ".partial"
RENAME_RETRY_DELAYS = (0.02, 0.1, 0.4)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        _replace_with_retries(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace_with_retries(source: Path, target: Path) -> None:
    # On Windows a virus scanner or an indexer holds a new file for a moment, and that blocks renaming it.
    for delay in RENAME_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@contextmanager
def hold_lock(path: Path, *, blocking: bool = True) -> Iterator[bool]:
    """Yield whether this process holds the lock at `path`. The system releases that of a dead process.

    Raises:
        OSError: The lock file cannot be created, or its file system has no locks.
    """
    # A soft lock is a marker file, which a process that dies on another host never releases.
    lock = FileLock(path, blocking=blocking, fallback_to_soft=False)
    try:
        with suppress(Timeout):
            lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        message = "its file system does not support file locks; mount it with flock, or use another directory"
        raise OSError(error.errno, message, str(path.parent)) from error
    try:
        yield lock.is_locked
    finally:
        lock.release()


def compute_digest(content: Any) -> str:
    """Return a hash of JSON-like content that does not depend on key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Return the directory of everything that can be rebuilt; `RSABLATE_CACHE` moves it."""
    return Path(os.environ.get("RSABLATE_CACHE") or user_cache_path("rsablate", appauthor=False))
