"""The run id, a hash of everything that can change the trained weights, and the evaluation id."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rsablate.assembly.backbone_weights import locate_backbone_weights
from rsablate.config.settings import Experiment, Settings
from rsablate.data.dataset import Dataset
from rsablate.data.inventory import Inventory
from rsablate.data.problems import ProblemKind
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.evaluation.settings import EVALUATOR_REVISION
from rsablate.files import compute_digest, compute_file_digest
from rsablate.mappings import flatten_mapping
from rsablate.models.slots import SLOTS, get_placement_defaults, get_stages_keys, list_architecture
from rsablate.runs.code_identity import CodeIdentity, identify_code, list_slot_targets
from rsablate.runs.omitted_keys import has_anchor_free_head, has_anchor_head, select_effective_settings
from rsablate.runs.result import DATA_LOCATION_KEYS, encode_numbers
from rsablate.runs.store import EVALUATION_ID_LENGTH, RunDirectory, RunStore, format_result_id
from rsablate.runs.weights_file import load_class_names
from rsablate.targets import find_targets
from rsablate.training.settings import select_result_callbacks

# Raise this when augmentation, batching, the schedule, an optimiser or weight averaging changes results.
# tests/runs/test_golden_training.py holds the expected numbers of each revision.
TRAINING_REVISION = 1
RUN_ID_LENGTH = 16
# Prefix of the id inputs that hold a revision above 1.
REVISION_PREFIX = "revision."


@dataclass(frozen=True)
class RunIdentity:
    """What identifies a run and one evaluation of it.

    Attributes:
        settings: The `settings` of its result: JSON values without the seed and without paths.
        inputs: What the run id is the hash of, by dotted key.
        code: The user code and the raised revisions of built-in modules.
        protocol: The value of `evaluation.protocol`, with auto resolved.
        dataset_fingerprint: That of the whole dataset. `inputs` has that of its train split.
        subsets_fingerprint: That of the dataset's subsets.
    """

    settings: dict[str, Any]
    inputs: dict[str, Any]
    code: CodeIdentity
    protocol: str
    dataset_fingerprint: str | None = None
    subsets_fingerprint: str | None = None

    @property
    def run_id(self) -> str:
        return compute_digest(self.inputs)[:RUN_ID_LENGTH]

    @property
    def evaluation_id(self) -> str:
        evaluation = select_effective_settings(self.settings)["evaluation"] | {"protocol": self.protocol}
        if self.protocol == "coco":
            del evaluation["protocol"]
        inputs = [encode_numbers(evaluation, merge_types=True), EVALUATOR_REVISION]
        inputs += filter(None, [self.dataset_fingerprint, self.subsets_fingerprint])
        return compute_digest(inputs)[:EVALUATION_ID_LENGTH]

    @property
    def id(self) -> str:
        """The result id, which names the run and the evaluation."""
        return format_result_id(self.run_id, self.evaluation_id)


def identify_dataset_run(settings: Settings, dataset: Dataset) -> RunIdentity:
    """Return the identity of the run with resolved `settings` on `dataset`.

    The run id covers the train split and the evaluation id all splits, so that a corrected test label scores
    the stored weights again.
    """
    dataset_fingerprint, training_fingerprint = _compute_fingerprints(dataset)
    # A user's callback can act on the val scores.
    reads_val = bool(select_result_callbacks(settings.callbacks))
    identity = identify_run(settings, dataset_fingerprint if reads_val else training_fingerprint)
    crowd_inputs = {"crowd_is_ignored_in_training": True} if dataset.has_training_crowds else {}
    return replace(
        identity,
        inputs=identity.inputs | crowd_inputs,
        dataset_fingerprint=dataset_fingerprint,
        subsets_fingerprint=dataset.subsets_fingerprint,
    )


def identify_run(settings: Settings, data_fingerprint: str) -> RunIdentity:
    """Return the identity of the run with resolved `settings` on training data with `data_fingerprint`."""
    values = dump_settings(settings)
    record = {key: values[key] for key in Experiment.model_fields if key != "seed"}
    record["data"] = {key: value for key, value in record["data"].items() if key not in DATA_LOCATION_KEYS}
    source_class_names = None
    if settings.weights:
        path = locate_weights_file(settings.weights)
        record["weights"] = _hash_weights_file(path, path.stat().st_mtime_ns)
        source_class_names = load_class_names(path, RunStore(settings.runs_dir))
    if backbone_file := locate_backbone_weights(record["backbone"]):
        digest = _hash_weights_file(backbone_file, backbone_file.stat().st_mtime_ns)
        record["backbone"] = record["backbone"] | {"pretrained": digest}
    if callbacks := select_result_callbacks(values["callbacks"]):
        record["callbacks"] = callbacks

    code = identify_code([*list_slot_targets(record), *_list_criteria(record), *find_targets(callbacks)])
    revisions = code.revisions | {"training": TRAINING_REVISION}
    inputs = list_setting_inputs(record, settings.seed, data_fingerprint)
    inputs |= {REVISION_PREFIX + name: revision for name, revision in revisions.items() if revision != 1}
    if code.user_code.digest:
        inputs["user_code"] = code.user_code.digest
    if source_class_names:  # class outputs load by name
        inputs["weights_class_names"] = source_class_names
    return RunIdentity(record, inputs, code, settings.evaluation.resolve_protocol(settings.data).protocol)


@lru_cache(maxsize=4)  # the rows and seeds of a plan share their datasets
def _compute_fingerprints(dataset: Dataset) -> tuple[str, str]:
    """Return the fingerprints of `dataset` and of its train split, without ineffective data keys."""
    settings = dataset.settings
    is_converted = any(problem.kind is ProblemKind.converted for problem in dataset.problems)
    is_ineffective = {
        "value_range": not is_converted,
        "bands": not is_converted and settings.bands == (1, 2, 3),
        "tile_overlap": dataset.images[["width", "height"]].max(axis=None) <= (settings.tile_size or 0),
    }
    defaults = {key: DataSettings.model_fields[key].default for key in is_ineffective if is_ineffective[key]}
    dataset = replace(dataset, settings=settings.model_copy(update=defaults))
    inventory = Inventory(**{field.name: getattr(dataset, field.name) for field in fields(Inventory)})
    training_part = inventory.filter_images(dataset.images["split"] == "train", [])
    return dataset.fingerprint, replace(dataset, **vars(training_part)).fingerprint


def list_setting_inputs(record: Mapping[str, Any], seed: int, data_fingerprint: str) -> dict[str, Any]:
    """Return the id inputs other than code, by dotted key, for the `settings` of a result."""
    settings = select_effective_settings(record)
    # The fingerprint replaces the data keys, since only the images, boxes and split affect a result.
    excluded_keys = {"data", "evaluation", *SLOTS, *get_stages_keys(), *get_placement_defaults()}
    inputs = flatten_mapping({key: value for key, value in settings.items() if key not in excluded_keys})
    inputs |= flatten_mapping(settings["model"].get("loss") or {}, "model.loss.")
    for entry in list_architecture(settings):
        name = entry["slot"]
        inputs[name] = entry["target"]
        inputs |= {f"{name}.{key}": value for key, value in entry["arguments"].items()}
        if entry["stages"]:
            inputs[f"{name}_stages"] = entry["stages"]
    return encode_numbers(inputs | {"seed": seed, "data_fingerprint": data_fingerprint}, merge_types=True)


def dump_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` as JSON values. Unlike `model_dump(mode="json")`, this keeps `inf` and `nan`."""
    return to_jsonable_python(settings.model_dump(), inf_nan_mode="constants")


def locate_weights_file(weights: Path) -> Path:
    """Return the file that `weights=` names, directly or by its run's directory."""
    path = RunDirectory.from_path(weights).weights_file if weights.is_dir() else weights
    if not path.is_file():
        raise UserError(
            f"weights={weights}: there is no {path}. Give a finished run's directory or a .pt file."
        )
    return RunDirectory.from_path(path).verify_file(path)


def _list_criteria(record: Mapping[str, Any]) -> list[str]:
    """Return the targets of the criteria that the model may use: all, if its head is unknown."""
    settings = flatten_mapping(record)
    is_excluded = {
        "AnchorCriterion": has_anchor_free_head(settings),
        "AnchorFreeCriterion": has_anchor_head(settings),
        "DualCriterion": has_anchor_head(settings),
    }
    return [f"rsablate.losses.criterion.{name}" for name, excluded in is_excluded.items() if not excluded]


@cache
def _hash_weights_file(path: Path, _modification_time: int) -> str:
    return compute_file_digest(path)
