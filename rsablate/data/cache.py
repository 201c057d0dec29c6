"""The on-disk cache: entry paths, locking, and entries that are verified on use and rebuilt if corrupt."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rsablate.data.problems import BrokenFileError, Problem
from rsablate.errors import UserError
from rsablate.files import (
    PARTIAL_SUFFIX,
    compute_digest,
    compute_file_digest,
    get_cache_directory,
    hold_lock,
    write_text,
)

log = logging.getLogger(__name__)

# Increment when a function given to `compute_cached_per_file` returns a different value for the same file.
FILE_CACHE_VERSION = 5


def get_cache_path(section: str, key: Any, suffix: str = ".json") -> Path:
    """Return the path of the entry for the JSON-serializable `key` in the cache's `section` directory."""
    return get_cache_directory() / section / f"{compute_digest(key)[:32]}{suffix}"


def lock_cache_entry(path: Path) -> AbstractContextManager[bool]:
    """Return the inter-process lock that guards the creation of the cache entry at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return hold_lock(path.with_suffix(".lock"))


def read_cache_entry(path: Path) -> Any:
    """Return the content that `write_cache_entry` stored at `path`, or None if it is missing or corrupt."""
    try:
        checksum, _, payload = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    return json.loads(payload) if checksum == hashlib.sha256(payload).hexdigest().encode() else None


def write_cache_entry(path: Path, content: Any) -> None:
    """Store the JSON-serializable `content`, which must not be None, after a line with its checksum."""
    payload = json.dumps(content)
    write_text(path, f"{hashlib.sha256(payload.encode()).hexdigest()}\n{payload}")


def compute_cached(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the content of the entry at `path`. If it is missing or corrupt, store `compute()` first."""
    with lock_cache_entry(path):
        if (content := read_cache_entry(path)) is None:
            write_cache_entry(path, compute())
            content = read_cache_entry(path)  # so that a hit and a miss return the same types
    return content


def build_cached_path(path: Path, build: Callable[[Path], object]) -> Path:
    """Return the cached file or directory `path`, building it if any of its files is missing or corrupt.

    A manifest beside `path` holds each file's digest. A file is hashed again only if its size or timestamps
    have changed, so verifying an unmodified entry does not read it.

    Args:
        path: The entry.
        build: Creates the file or directory at the temporary path that it receives.
    """
    manifest_path = path.with_name(f"{path.name}.manifest")
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with lock_cache_entry(path):
        if _verify_manifest(manifest_path):
            return path
        if manifest_path.exists():
            log.info("The cache entry %s is incomplete or corrupt; rebuilding it", path)
        _remove_path(partial_path)
        if path.is_file():  # frees its disk space; a directory may be a download, and is kept until replaced
            path.unlink()
        try:
            build(partial_path)
            _remove_path(path)
            partial_path.replace(path)
        finally:
            _remove_path(partial_path)
        files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
        manifest = {}
        for file in files:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
            name = file.relative_to(path.parent).as_posix()
            manifest[name] = [_get_signature(file), compute_file_digest(file)]
        write_cache_entry(manifest_path, manifest)
    return path


def check_free_space(directory: Path, required_bytes: int) -> None:
    """Raise `UserError` unless the disk of the pixel cache `directory` has `required_bytes` free."""
    available_bytes = shutil.disk_usage(directory).free
    if required_bytes > available_bytes:
        raise UserError(
            f"The pixel cache needs {required_bytes / 1e9:.1f} GB and {directory} has "
            f"{available_bytes / 1e9:.1f} GB free. "
            "Set RSABLATE_CACHE to a directory on a larger disk, or lower image_size."
        )


def compute_cached_per_file(
    root: Path, files: Sequence[str], compute: Callable[[Path], Any], problems: list[Problem]
) -> dict[str, Any]:
    """Apply `compute` to each file, reusing the cached result while its size and timestamps are unchanged.

    Args:
        root: The dataset root.
        files: Paths relative to `root`.
        compute: A module-level function with a JSON-serializable result. Its name is part of the cache key.
        problems: Receives a `broken` problem for each file that cannot be read.

    Returns:
        The result for each readable file. Tuples in a cached result are lists.
    """
    cache_path = get_cache_path(
        "files", [FILE_CACHE_VERSION, str(root), compute.__module__, compute.__name__]
    )
    cached = read_cache_entry(cache_path) or {}
    results, is_modified, directory = {}, False, str(root)
    for file in files:
        try:
            signature = _get_signature(os.path.join(directory, file))  # noqa: PTH118 - Path is slower than stat
            if file not in cached or cached[file][0] != signature:
                cached[file], is_modified = (signature, compute(root / file)), True
            results[file] = cached[file][1]
        except (BrokenFileError, OSError) as error:
            problems.append(Problem.from_error(file, error))
    if is_modified:
        write_cache_entry(cache_path, cached)
    return results


def _get_signature(path: str | Path) -> str:
    stat = os.stat(path)  # noqa: PTH116
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _verify_manifest(manifest_path: Path) -> bool:
    """Return whether each listed file has its digest, and update the signatures of those that were copied."""
    manifest, is_modified = read_cache_entry(manifest_path), False
    if manifest is None:
        return False
    for name, (signature, digest) in manifest.items():
        file = manifest_path.parent / name
        if not file.is_file():
            return False
        if (current_signature := _get_signature(file)) != signature:
            if compute_file_digest(file) != digest:
                return False
            manifest[name], is_modified = [current_signature, digest], True
    if is_modified:
        write_cache_entry(manifest_path, manifest)
    return True


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
