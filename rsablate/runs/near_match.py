"""Why a run must be trained although the store has a similar one."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rsablate.errors import UserError
from rsablate.mappings import flatten_mapping
from rsablate.models.slots import SLOTS
from rsablate.runs.identity import REVISION_PREFIX, RunIdentity, list_setting_inputs
from rsablate.runs.store import RunStore
from rsablate.runs.study import format_config_value

# A stored run with more differences than this is another experiment.
MAX_DIFFERENCE_COUNT = 2
# The inputs whose values are digests.
DIGEST_DESCRIPTIONS = {
    "data_fingerprint": "the training data (images, labels, classes, split or tiling)",
    "weights_class_names": "the classes of the starting weights",
    "backbone.pretrained": "the backbone's pretrained weights",
    "weights": "the starting weights",
    "user_code": "your module's code",
}


@dataclass(frozen=True)
class _ComparedRun:
    run_id: str
    inputs: dict[str, Any]
    settings: dict[str, Any]
    is_format_1: bool = False

    @cached_property
    def serialized_inputs(self) -> frozenset[tuple[str, str]]:
        return frozenset(
            (key, json.dumps(value, sort_keys=True)) for key, value in self.inputs.items() if key != "seed"
        )

    @cached_property
    def flat_settings(self) -> dict[str, Any]:
        return flatten_mapping(self.settings)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The inputs, and the values of the keys that the id omits."""
        settings = {key.removesuffix("._target_"): value for key, value in self.flat_settings.items()}
        return settings | self.inputs


def explain_near_matches(store: RunStore, identities: Sequence[RunIdentity]) -> list[str | None]:
    """Return, for each of `identities`, a sentence on how it differs from the most similar stored run.

    Pass all the runs of a plan: the store is read once, and they are not compared with each other. The entry
    is None if the run, or another seed of it, is stored, or if no stored run is similar.
    """
    planned_ids = {identity.run_id for identity in identities}
    if all(store.get_run_directory(run_id).is_trained() for run_id in planned_ids):
        return [None] * len(identities)
    # Format 1 stores the fingerprint of the whole dataset, and a run id has that of its train split.
    fingerprints = {item.dataset_fingerprint: item.inputs["data_fingerprint"] for item in identities}
    stored_runs = _read_stored_runs(store, fingerprints)
    stored_inputs = {run.serialized_inputs for run in stored_runs if not run.is_format_1}
    candidates = [run for run in stored_runs if run.run_id not in planned_ids]
    planned_runs = [_ComparedRun(item.run_id, item.inputs, item.settings) for item in identities]
    return [
        None if run.serialized_inputs in stored_inputs else _explain_nearest_run(run, candidates)
        for run in planned_runs
    ]


def _read_stored_runs(store: RunStore, training_fingerprints: dict[str | None, str]) -> list[_ComparedRun]:
    runs = []
    for directory in store.list_runs():
        with suppress(UserError, OSError, LookupError, TypeError, AttributeError):  # the report names it
            if result := directory.read_result():
                fingerprint = result.provenance.data_fingerprint
                inputs = result.id_inputs or list_setting_inputs(
                    result.settings, result.seed, training_fingerprints.get(fingerprint, fingerprint)
                )
                runs.append(_ComparedRun(directory.path.name, inputs, result.settings, result.format == 1))
    return runs


def _explain_nearest_run(planned: _ComparedRun, candidates: list[_ComparedRun]) -> str | None:
    matches = [
        (stored, keys)
        for stored in candidates
        if len(keys := _list_differing_keys(planned, stored)) <= MAX_DIFFERENCE_COUNT
    ]
    if not matches:
        return None
    seed = planned.inputs["seed"]
    stored, keys = min(matches, key=lambda match: (len(match[1]), match[0].inputs.get("seed") != seed))
    if keys:
        differences = "; ".join(_describe_difference(key, planned, stored) for key in keys)
        return f"The stored run {stored.run_id} differs in {differences}."
    if stored.is_format_1:
        return (
            f"The stored run {stored.run_id} has the same settings, but is in run format 1, which does not "
            "record the revisions of its code. It is not reused; its reports and weights still open."
        )
    return None


def _list_differing_keys(planned: _ComparedRun, stored: _ComparedRun) -> list[str]:
    """Return the inputs that differ, without those that differ only because another one does."""
    keys = {key for key, _ in planned.serialized_inputs ^ stored.serialized_inputs}
    # A key with equal values differs if only one id omits it, as `recipe.squares_momentum` under SGD.
    keys = {key for key in keys if planned.values.get(key) != stored.values.get(key)}
    replaced_slots = tuple(
        f"{key}{suffix}"
        for key in keys
        if any(f"{key}._target_" in run.flat_settings for run in (planned, stored))
        for suffix in (".", "_stages")
    )
    ignored_prefixes = (*replaced_slots, "user_code", REVISION_PREFIX)
    if replaced_slots or stored.is_format_1:
        keys = {key for key in keys if not key.startswith(ignored_prefixes)}
    return sorted(keys)


def _describe_difference(key: str, planned: _ComparedRun, stored: _ComparedRun) -> str:
    if key == "data_fingerprint" and stored.is_format_1:  # its fingerprint covers every split
        return "the data (images, labels, classes, split or tiling)"
    if key in DIGEST_DESCRIPTIONS:
        return DIGEST_DESCRIPTIONS[key]
    if key.startswith(REVISION_PREFIX):
        name = key.removeprefix(REVISION_PREFIX)
        return (
            f"the revision of {name} (stored {stored.inputs.get(key, 1)}, now {planned.inputs.get(key, 1)})"
        )
    stored_value, planned_value = (_format_value(run, key) for run in (stored, planned))
    return f"{key} (stored {stored_value}, now {planned_value})"


def _format_value(run: _ComparedRun, key: str) -> str:
    """Return the value in command-line syntax, and a module by its class name alone."""
    value = run.values.get(key)
    if f"{key}._target_" in run.flat_settings:
        return str(run.flat_settings[f"{key}._target_"]).rpartition(".")[2]
    if isinstance(value, dict):
        return str(value.get("_target_", "{...}")).rpartition(".")[2] if value else "the model's own"
    return "the model's own" if value is None and key in SLOTS else format_config_value(value)
