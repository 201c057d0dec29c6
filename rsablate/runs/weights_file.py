"""What a weights.pt records about its run, so that any copy of the file keeps it. Imports no torch.

Each record is an extra member of the zip archive that `torch.save` writes, and `torch.load` ignores it. The
weights of format 1 have no records, so their run is looked up.
"""

import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rsablate.errors import UserError
from rsablate.files import compute_file_digest
from rsablate.runs.result import RunResult
from rsablate.runs.store import RunDirectory, RunStore

CLASS_NAMES_RECORD = "class_names.json"


def append_records(weights_file: Path, class_names: list[str], records: Mapping[str, bytes]) -> None:
    """Add the record of `class_names`, and the other `records` by name, to `weights_file`."""
    with zipfile.ZipFile(weights_file, "a") as archive:
        directory = archive.namelist()[0].partition("/")[0]  # torch requires every member to be in it
        for name, content in {CLASS_NAMES_RECORD: json.dumps(class_names).encode(), **records}.items():
            archive.writestr(zipfile.ZipInfo(f"{directory}/{name}"), content)  # with a constant date


def read_record(weights_file: Path, name: str) -> bytes | None:
    """Return the record `name` of `weights_file`, or None if it has none. Raises a UserError if damaged."""
    try:
        if not zipfile.is_zipfile(weights_file):
            return None
        with zipfile.ZipFile(weights_file) as archive:
            for member in archive.infolist():
                if member.filename.endswith(f"/{name}"):
                    if member.file_size > weights_file.stat().st_size:
                        raise ValueError(f"{name} is larger than the file")
                    return archive.read(member)
    except Exception as error:  # damage to the archive's headers raises errors of many kinds
        raise make_damaged_weights_error(weights_file, str(error)) from error
    return None


def make_damaged_weights_error(weights_file: Path, reason: str) -> UserError:
    return UserError(f"{weights_file} is damaged ({reason}). Copy it again.")


def load_class_names(weights_file: Path, store: RunStore) -> list[str] | None:
    """Return the classes of the run that trained `weights_file`, or None if that run is unknown."""
    if (content := read_record(weights_file, CLASS_NAMES_RECORD)) is None:
        run = find_weights_run(weights_file, store)
        return run[1].class_names if run else None
    try:
        return TypeAdapter(list[str]).validate_json(content)
    except ValidationError as error:
        raise make_damaged_weights_error(weights_file, f"{CLASS_NAMES_RECORD} is invalid") from error


def find_weights_run(weights_file: Path, store: RunStore) -> tuple[RunDirectory, RunResult] | None:
    """Return the finished run that contains `weights_file`, or the one in `store` with an identical file."""
    directory = RunDirectory(weights_file.parent)
    if directory.weights_file != weights_file or not directory.is_finished():
        size = weights_file.stat().st_size
        candidates = (run.weights_file for run in store.list_runs())
        paths = [path for path in candidates if path.is_file() and path.stat().st_size == size]
        if not paths or not (original := find_file(paths, compute_file_digest(weights_file))):
            return None
        directory = RunDirectory(original.parent)
    return (directory, result) if directory.is_finished() and (result := directory.read_result()) else None


def find_file(paths: Iterable[Path], digest: str) -> Path | None:
    """Return the first of `paths` whose content has `digest`."""
    return next((path for path in paths if path.is_file() and compute_file_digest(path) == digest), None)
