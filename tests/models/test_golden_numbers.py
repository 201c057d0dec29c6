"""Initial weights and outputs of every built-in option, keyed by revision.

A run's id contains revisions instead of code, so a change of numerics must raise `revision`. After raising
one, or adding an option, run this file with RSABLATE_ADD_GOLDEN_NUMBERS=1 and `-m ""`. That adds the
missing entries to golden_numbers/<group>.json and never overwrites one.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from rsablate.models.anchors import refit_anchors
from rsablate.models.heads import AnchorHead
from rsablate.models.slots import get_revision

GOLDEN_DIRECTORY = Path(__file__).with_name("golden_numbers")
# Outputs are computed in float64, but `decode` and DySample round to float32.
TOLERANCE = 1e-4
NARROW_MODEL = {"widths": [8, 16, 32, 64, 64], "neck_widths": [16, 32, 64]}


def compute_checksum(tensors):
    """Return the RMS of all values, and a position-dependent projection relative to their norm."""
    values = torch.cat([torch.zeros(1), *(tensor.detach().flatten() for tensor in tensors)]).double()
    norm = values.norm().clamp(min=1e-30)
    projection = values @ torch.arange(len(values), dtype=torch.float64).cos_()
    return [float(f"{value:.7g}") for value in (norm / len(values) ** 0.5, projection / norm)]


def compute_outputs(module, *inputs):
    """Return training-mode outputs in float64, with random weights so that zero-initialised layers count."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.double().parameters():
            bound = (parameter.numel() / len(parameter)) ** -0.5
            parameter.uniform_(-bound / 2 if parameter.ndim == 1 else -bound, bound, generator=generator)
        outputs = module(*inputs)
    return tree_leaves(outputs)


def make_input(channels, height, width):
    generator = torch.Generator().manual_seed(channels)
    return torch.rand(2, channels, height, width, dtype=torch.float64, generator=generator) * 4 - 2


def make_slot_inputs(slot, record):
    def make_pyramid(channels):
        return [make_input(count, 8 >> index, 12 >> index) for index, count in enumerate(channels)]

    if slot == "neck":
        plan = record.context[0]
        stage_maps = {
            level: make_input(count, 64 >> level, 96 >> level) for level, count in plan.stage_channels.items()
        }
        return [
            make_pyramid(plan.channels),
            *[stage_maps] * getattr(record.module, "reads_stage_maps", False),
        ]
    if slot == "head":
        return [make_pyramid(record.context[0])]
    if slot in ("backbone", "activation"):
        return [make_input(3, 64, 96)]
    return [make_input(record.context[0], *((6, 8) if slot in ("stem", "downsampler") else (5, 7)))]


def assert_golden(option, records, model_target, checksums):
    targets = [*filter(None, [model_target]), *dict.fromkeys(record.target for record in records)]
    revisions = [get_revision(target) for target in targets]
    assert all(type(revision) is int for revision in revisions), targets
    key = f"{option}, revision {'+'.join(map(str, revisions))}"
    path = GOLDEN_DIRECTORY / f"{option.partition('=')[0]}.json"
    golden = json.loads(path.read_text()) if path.exists() else {}
    if key not in golden and os.environ.get("RSABLATE_ADD_GOLDEN_NUMBERS"):
        golden[key] = checksums
        lines = [f"  {json.dumps(name)}: {json.dumps(golden[name])}" for name in sorted(golden)]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert key in golden, f"No golden numbers for '{key}'. This file's docstring says how to add them."
    assert checksums.keys() == golden[key].keys()
    for name, (rms, projection) in golden[key].items():
        expected = [pytest.approx(rms, rel=TOLERANCE), pytest.approx(projection, abs=TOLERANCE)]
        assert checksums[name] == expected, f"The {name} changed: raise the revision of one of {targets}."


def test_base_model_numerics_match_revision(build_detector, compose_settings, model_option):
    detector = build_detector(model_option)
    checksums = {"weights": compute_checksum(detector.state_dict().values())}
    maps = compute_outputs(detector, make_input(3, 64, 96))
    boxes, scores = detector.head.decode(maps)
    checksums |= {
        "outputs": compute_checksum(maps),
        "boxes": compute_checksum([boxes]),
        "scores": compute_checksum([scores]),
    }
    if isinstance(detector.head, AnchorHead):
        refit_anchors(detector.head, np.arange(120).reshape(60, 2) ** 2 % 37 / 5 + 2.1)
        checksums["refitted anchors"] = compute_checksum([detector.head.anchors])
    records = [record for record in detector.build_records if record.option]
    assert_golden(model_option, records, compose_settings(model_option)["model"]["_target_"], checksums)


def test_slot_option_numerics_match_revision(build_detector, compose_settings, slot_option):
    slot = slot_option.partition("=")[0]
    detector = build_detector(slot_option, model=compose_settings()["model"] | NARROW_MODEL)
    records = [record for record in detector.build_records if record.slot.partition(".")[0] == slot]
    weights = compute_checksum(x for record in records for x in record.module.state_dict().values())
    outputs = []
    for record in records:
        outputs += compute_outputs(record.module, *make_slot_inputs(slot, record))
    assert_golden(slot_option, records, None, {"weights": weights, "outputs": compute_checksum(outputs)})
