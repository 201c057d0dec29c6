"""The images that a run and its ancestors were trained on. Imports no torch.

They are a record of the run's weights.pt. For a run of format 1 they are reconstructed from its dataset.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rsablate.data.cache import compute_cached, get_cache_path
from rsablate.data.dataset import Dataset, load_dataset
from rsablate.errors import UserError
from rsablate.runs.image_signatures import SIGNATURE_BYTES, compute_signatures, match_signatures
from rsablate.runs.lookup import restore_data_settings
from rsablate.runs.result import RunResult
from rsablate.runs.store import RunDirectory, RunStore
from rsablate.runs.weights_file import find_file, find_weights_run, make_damaged_weights_error, read_record
from rsablate.yaml_files import load_yaml

# The record holds one byte for `is_complete`, then the entries.
RECORD_NAME = "training_images.1"
DIGEST_BYTES = 16
ENTRY_BYTES = DIGEST_BYTES + SIGNATURE_BYTES


@dataclass(frozen=True, eq=False)
class TrainingImages:
    entries: np.ndarray  # (N, ENTRY_BYTES) uint8: the start of each file's digest, then its signature
    is_complete: bool = True  # False if the data of a format-1 run in the lineage was unavailable

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "TrainingImages":
        """Return the train split of `dataset`."""
        indices = np.flatnonzero(dataset.images["split"] == "train")
        digests = np.frombuffer(b"".join(_list_digests(dataset, indices)), np.uint8).reshape(len(indices), -1)
        return cls(np.hstack([digests, compute_signatures(dataset, indices)[:, 0]]))

    @classmethod
    def from_union(cls, parts: Sequence["TrainingImages"]) -> "TrainingImages":
        """Return the distinct images of `parts`, sorted."""
        entries = sorted({entry.tobytes() for part in parts for entry in part.entries})
        return cls(_parse_entries(b"".join(entries)), all(part.is_complete for part in parts))

    def encode_record(self) -> bytes:
        return bytes([self.is_complete]) + self.entries.tobytes()

    def match_files(self, dataset: Dataset, indices: np.ndarray) -> np.ndarray:
        """Return a mask over the images `indices` of `dataset`: the files that were trained on."""
        known_digests = {entry[:DIGEST_BYTES].tobytes() for entry in self.entries}
        return np.array([digest in known_digests for digest in _list_digests(dataset, indices)], bool)

    def match_images(self, dataset: Dataset, indices: np.ndarray) -> np.ndarray:
        """Return the mask of `match_files`, with the images that are copies of a trained-on one."""
        is_match = self.match_files(dataset, indices)
        if len(remaining := indices[~is_match]) and len(self.entries):
            signatures = compute_signatures(dataset, remaining)
            key = [hashlib.sha256(array.tobytes()).hexdigest() for array in (signatures, self.entries)]
            is_match[~is_match] = compute_cached(
                get_cache_path("copies", key),
                lambda: match_signatures(signatures, self.entries[:, DIGEST_BYTES:]).tolist(),
            )
        return is_match


def _parse_entries(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8).reshape(-1, ENTRY_BYTES)


def _list_digests(dataset: Dataset, indices: np.ndarray) -> list[bytes]:
    return [bytes.fromhex(digest)[:DIGEST_BYTES] for digest in dataset.images["digest"].iloc[indices]]


def load_training_images(
    weights_file: Path, store: RunStore, data_roots: Sequence[Path], descendants: Sequence[Path] = ()
) -> TrainingImages | None:
    """Return the images behind `weights_file`, or None if it has no record and belongs to no known run.

    Args:
        weights_file: A run's weights.pt, a copy of it, or another program's file.
        store: Is searched for the run of a copy without a record, and for the run's ancestors.
        data_roots: Directories to which the dataset of a run without a record may have been moved.
        descendants: The files whose ancestry led to this one. An edited result.json can form a cycle.
    """
    if (content := read_record(weights_file, RECORD_NAME)) is not None:
        if len(content) % ENTRY_BYTES != 1:
            raise make_damaged_weights_error(weights_file, f"{RECORD_NAME} is truncated")
        return TrainingImages(_parse_entries(content[1:]), is_complete=content[0] == 1)
    if not (run := find_weights_run(weights_file, store)):
        return None
    directory, result = run
    unknown = TrainingImages(_parse_entries(b""), is_complete=False)
    if weights_file in descendants:
        return unknown
    dataset = find_training_dataset(directory, result, [None, *data_roots])
    parts = [TrainingImages.from_dataset(dataset) if dataset else unknown]
    if parent_digest := result.settings.get("weights"):
        if not (parent_file := find_file(_list_parent_candidates(directory, store), parent_digest)):
            parts.append(unknown)
        elif images := load_training_images(parent_file, store, data_roots, [*descendants, weights_file]):
            parts.append(images)
    return TrainingImages.from_union(parts)


def find_training_dataset(
    directory: RunDirectory, result: RunResult, roots: Iterable[Path | None]
) -> Dataset | None:
    """Return the run's dataset from the first of `roots` that has it unchanged. None is its stored root."""
    for root in roots:
        with suppress(UserError, ValueError):
            dataset = load_dataset(restore_data_settings(directory, result, root))
            if dataset.fingerprint == result.provenance.data_fingerprint:
                return dataset
    return None


def _list_parent_candidates(directory: RunDirectory, store: RunStore) -> Iterator[Path]:
    with suppress(UserError, KeyError, TypeError):
        yield Path(load_yaml(directory.verify_file(directory.config_file))["weights"])
    for root in dict.fromkeys([directory.path.parent, store.root]):
        yield from (run.weights_file for run in RunStore(root).list_runs())
