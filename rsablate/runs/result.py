"""A run's result.json: the model that is written and read, and the migration of format 1."""

import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_serializer, field_validator

from rsablate.models.migration import migrate_settings
from rsablate.runs.records import DamagedRunError as DamagedRunError
from rsablate.runs.records import FileName, read_record

RUN_FORMAT = 2
REQUIRED_METRICS = ("precision", "recall", "map50", "map")
# JSON has no non-finite numbers, so settings store them as strings, in YAML's spelling.
NON_FINITE_NUMBERS = {".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}

# The `data` keys that select a path or a download. They are neither written nor read.
DATA_LOCATION_KEYS = {"root", "annotations", "download"}

Scores = dict[str, int | float | None]


class _ProtocolTypes(BaseModel):
    """The types of the keys of `protocol` that reports read."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    name: str = ""
    description: str = ""
    nms: str = ""
    subsets: list[str] = []
    images: int = 0
    boxes: int = 0
    confidence_rule: str = ""
    size_bins: list[float] = Field(default=[], min_length=2)


class _SettingTypes(BaseModel):
    """The types of the keys of `settings` that reports read."""

    model_config = ConfigDict(strict=True)

    model: dict[str, Any] = {}
    data: dict[str, Any] = {}
    evaluation: dict[str, Any] = {}
    precision: str = ""


class Provenance(BaseModel):
    """How and where a run was made. The field names are a stored format."""

    model_config = ConfigDict(extra="allow")

    versions: dict[str, str] = {}
    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    cuda_graphs: bool = False
    peak_gpu_bytes: int | None = None
    resident_data: bool | None = None
    data_fingerprint: str = ""
    data_root: str = ""
    split: str | None = None
    split_description: str = ""
    code: str | None = None  # digest of the user code and the raised revisions
    inference_code: str | None = None  # the same for the detector alone; None in format 1
    unresolved_imports: list[str] = []  # imports of the user code that `code` does not cover
    numerics: int | None = None  # TRAINING_REVISION
    evaluator_revision: int = 1
    finished_at: str | None = None


class RunResult(BaseModel):
    """One evaluation of a trained run. The field names are a stored format."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: int = RUN_FORMAT
    id: FileName
    evaluation_id: FileName | None = None  # None in format 1
    seed: int
    choices: dict[str, str | None]  # the option of each config group
    metrics: Scores
    params: int
    gflops: float
    train_seconds: float | None = None
    images_per_second: float | None = None
    per_class: dict[str, Scores] = {}
    protocol: dict[str, Any] = {}
    num_classes: int
    class_names: list[str] = []
    # `median` and `max` of the training images, in pixels. With `image_size`, they give the training scale.
    long_sides: dict[str, PositiveInt] | None = None
    anchors: list[list[list[float]]] | None = None
    pretrained_share: float | None = None
    settings: dict[str, Any]  # without the seed and without paths
    id_inputs: dict[str, Any] = {}  # what `id` is the hash of; empty in format 1
    provenance: Provenance
    file_digests: dict[str, str] = {}  # SHA-256 of the run's other files, by name; empty in format 1
    # The settings of a format-1 run as stored. Its latency records and report name are hashes of them.
    format_1_settings: dict[str, Any] | None = Field(default=None, exclude=True)

    @field_validator("metrics")
    @classmethod
    def _check_required_metrics(cls, metrics: Scores) -> Scores:
        if missing := [name for name in REQUIRED_METRICS if name not in metrics]:
            raise ValueError(f"{', '.join(missing)} missing")
        return metrics

    @field_validator("protocol")
    @classmethod
    def _check_protocol(cls, protocol: dict[str, Any]) -> dict[str, Any]:
        _ProtocolTypes.model_validate(protocol)
        return protocol

    @field_validator("settings")
    @classmethod
    def _decode_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if data := _SettingTypes.model_validate(settings).data:
            settings = settings | {"data": {key: data[key] for key in data if key not in DATA_LOCATION_KEYS}}
        return _decode_numbers(settings)

    @field_serializer("settings")
    def _encode_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return encode_numbers(settings)


def read_result_file(path: Path) -> RunResult | None:
    """Return the result in `path`, migrated to the current format. See `read_record`."""
    result = read_record(path, RunResult, RUN_FORMAT)
    return _migrate_format_1(result) if result and result.format == 1 else result


def encode_numbers(node: Any, *, merge_types: bool = False) -> Any:
    """Return a copy of `node` with non-finite floats as strings and, with `merge_types`, `1.0` as `1`."""
    if isinstance(node, dict):
        return {key: encode_numbers(value, merge_types=merge_types) for key, value in node.items()}
    if isinstance(node, list):
        return [encode_numbers(value, merge_types=merge_types) for value in node]
    if not isinstance(node, float):
        return node
    if not math.isfinite(node):
        return next(text for text, number in NON_FINITE_NUMBERS.items() if str(number) == str(node))
    return int(node) if merge_types and node.is_integer() else node


def _decode_numbers(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _decode_numbers(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_decode_numbers(value) for value in node]
    return NON_FINITE_NUMBERS.get(node, node) if isinstance(node, str) else node


def _migrate_format_1(result: RunResult) -> RunResult:
    """Format 2 only adds fields, and uses public `_target_` names. `format` keeps the stored value."""
    settings = result.settings
    return result.model_copy(update={"settings": migrate_settings(settings), "format_1_settings": settings})
