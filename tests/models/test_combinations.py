"""Pairwise combinations of the options in conf/: each takes a training step, or is rejected by name."""

import random
import re
from itertools import combinations, islice, product
from pathlib import Path

import pytest

from rsablate.errors import UserError
from rsablate.models.slots import SLOTS

CONF = Path(__file__).resolve().parents[2] / "conf"
# These differ from another base only in their widths and depths.
SCALED_MODELS = {"yolov5s", "yolov5m", "yolov8s", "yolov8m", "yolo11s"}
SMALL_MODELS = ["yolov8n", "yolov5n", "yolo11n", "yolov10n"]
FACTORS = {
    slot: sorted({file.stem for file in (CONF / slot).glob("[!_]*.yaml")} - SCALED_MODELS) for slot in SLOTS
} | {
    "levels": ["null", "[2,3,4,5]", "[2,3,4]", "[3,4,5,6]"],
    "attention_stages": ["[4]", "[backbone]", "[neck]", "[head]"],
    "attention_in_block": ["false", "true"],
}


def generate_pairwise_rows(factors, seed):
    """Yield rows until every pair of values of two factors has occurred, choosing greedily."""
    rng = random.Random(seed)
    values = [[(key, value) for value in options] for key, options in factors.items()]
    missing_pairs = {
        frozenset(pair) for first, second in combinations(values, 2) for pair in product(first, second)
    }
    for pair in rng.sample(sorted(map(sorted, missing_pairs)), len(missing_pairs)):
        if frozenset(pair) not in missing_pairs:
            continue
        row = dict(pair)
        for key in rng.sample(sorted(factors.keys() - row.keys()), len(factors) - 2):
            row[key] = max(
                rng.sample(factors[key], len(factors[key])),
                key=lambda value: sum(
                    frozenset([(key, value), item]) in missing_pairs for item in row.items()
                ),
            )
        missing_pairs -= set(map(frozenset, combinations(row.items(), 2)))
        yield row


def check_row(check_settings, row):
    """Take a step with `row`. A rejection must name two of its settings; remove one and retry."""
    while True:
        try:
            check_settings(" ".join(f"{key}={value}" for key, value in row.items()), image_size=64)
            return
        except UserError as error:
            message = str(error)
        named_keys = [key for key in dict.fromkeys(re.findall(r"\b(\w+)[=:]", message)) if key in row]
        assert len(named_keys) > 1, f"{row}: {message}"
        rejected_key = next(key for key in named_keys if key != "model").removesuffix("_stages")
        row = {key: value for key, value in row.items() if not key.startswith(rejected_key)}


@pytest.mark.parametrize("index", range(2))
def test_sample_of_combinations_takes_a_step(check_settings, index):
    rows = generate_pairwise_rows(FACTORS | {"model": SMALL_MODELS, "backbone": ["model_default"]}, seed=0)
    check_row(check_settings, next(islice(rows, index, None)))


@pytest.mark.slow
@pytest.mark.parametrize("model", FACTORS["model"])
def test_every_pair_of_options_takes_a_step(check_settings, model):
    for row in generate_pairwise_rows(FACTORS, seed=0):
        if row["model"] == model:
            check_row(check_settings, row)
