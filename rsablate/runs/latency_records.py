"""Measured speeds in `runs_dir/.latency`: one file per set of rows timed together. Imports no torch."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field

from rsablate.errors import UserError
from rsablate.files import compute_digest, read_json
from rsablate.models.slots import get_slot_names, resolve_levels, resolve_options
from rsablate.runs.omitted_keys import select_effective_settings
from rsablate.runs.records import read_record, write_record
from rsablate.runs.result import RunResult, encode_numbers
from rsablate.runs.store import RunStore

TIMING_REVISION = 2  # raise this when the timing method changes
_DIRECTORY_NAME = ".latency"
# What the settings of a result without a checksum can raise if they are malformed.
_SETTINGS_ERRORS = (UserError, LookupError, TypeError, AttributeError)

_Rounds = Annotated[list[Annotated[float, Field(gt=0, lt=1e9)]], Field(min_length=1)]


class Speeds(BaseModel):
    """The frames per second of one architecture in each round."""

    fps: _Rounds
    fps_with_nms: _Rounds


class Timing(BaseModel):
    """Architectures that were timed together on one device. The field names are a stored format."""

    format: int = 1
    device: str
    speeds: dict[str, Speeds]  # by `hash_architecture`

    def get_speeds(self, result: RunResult) -> Speeds | None:
        return self.speeds.get(hash_architecture(result))


def hash_architecture(result: RunResult) -> str:
    """Return a key that is equal for runs that differ only in loss, recipe, seed, images or evaluation."""
    try:
        settings = select_effective_settings(result.settings)
        slots = {
            name: [option.config, option.stages and sorted(option.stages, key=str), option.in_block]
            for name, option in resolve_options(settings, get_slot_names(inference_only=True)).items()
            if not option.is_default
        }
        structure = [slots, resolve_levels(settings), settings["image_size"]]
    except _SETTINGS_ERRORS:
        structure = [result.id]
    sizes = [result.num_classes, result.params, result.gflops]
    inputs = [TIMING_REVISION, structure, sizes, result.provenance.inference_code]
    return compute_digest(encode_numbers(inputs, merge_types=True))[:16]


def write_timing(store: RunStore, timing: Timing) -> None:
    """Store `timing`, in place of an earlier one of the same architectures on the same device."""
    name = compute_digest([timing.device, sorted(timing.speeds)])[:16]
    write_record(store.root / _DIRECTORY_NAME / f"{name}.json", timing.model_dump())


def find_timing(store: RunStore, results: Sequence[RunResult], device: str | None = None) -> Timing | None:
    """Return the one timing, on `device` if given, that covers the most of `results`, if any does.

    Ties go to the timing with the fewest other architectures, and then to the fastest device.
    """
    keys = [hash_architecture(result) for result in results]

    def rank_timing(timing: Timing) -> tuple[int, int, float]:
        speeds = [timing.speeds[key] for key in keys if key in timing.speeds]
        return len(speeds), -len(timing.speeds), sum(max(speed.fps) for speed in speeds)

    timings = _read_format_1_timings(store, results)
    for path in sorted(store.root.glob(f"{_DIRECTORY_NAME}/*.json")):
        with suppress(UserError, OSError):  # a damaged record counts as not measured
            timings += filter(None, [read_record(path, Timing)])
    candidates = (
        timing for timing in timings if device in (None, timing.device) and timing.speeds.keys() & set(keys)
    )
    return max(candidates, key=rank_timing, default=None)


def _read_format_1_timings(store: RunStore, results: Sequence[RunResult]) -> list[Timing]:
    """Format 1 timed each architecture on its own. Return those records as one round per device."""
    speeds: dict[str, dict[str, Speeds]] = defaultdict(dict)
    for result in results:
        key = _hash_format_1_architecture(result)
        for path in sorted(store.root.glob(f"{_DIRECTORY_NAME}/{key}/*.json")) if key else ():
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                record = read_json(path)
                speed = Speeds(fps=[record["fps"]], fps_with_nms=[record["fps_with_nms"]])
                if compute_digest(record["device"])[:16] == path.stem:
                    speeds[str(record["device"])][hash_architecture(result)] = speed
    return [Timing(device=device, speeds=by_key) for device, by_key in speeds.items()]


def _hash_format_1_architecture(result: RunResult) -> str | None:
    """Return the key under which format 1 stored the records. Its key names are frozen with that format."""
    if (settings := result.format_1_settings) is None:
        return None
    model = {
        key: value
        for key, value in settings.get("model", {}).items()
        if key not in ("loss", "family", "nms_iou")
    }
    values = [
        settings.get(key) for key in ("attention", "attention_stages", "neck", "upsampler", "image_size")
    ]
    return compute_digest([1, model, values, [result.num_classes, result.params, result.gflops]])[:16]
