"""Six training steps give the numbers of TRAINING_REVISION.

If a change to augmentation, batching, the schedule, an optimiser or weight averaging fails this test, raise
TRAINING_REVISION and add its numbers. Never edit those of an existing revision.
"""

import pandas as pd
import pytest
import torch

from rsablate.runs.identity import TRAINING_REVISION
from rsablate.runs.variant import build_variant

# By revision and recipe: the loss of each epoch, then the distances of the averaged kernels and biases
# from their initial values.
EXPECTED_NUMBERS = {
    1: {
        "fast": [11.972, 12.292, 11.567, 1.0322, 0.3256],
        "reference": [0.0956, 0.098448, 0.12712, 0.14556, 0.014123],
    }
}
# The schedule is shortened so that warm-up, decay, accumulation and the mosaic-off phase all occur.
SHORT_SCHEDULE = [
    *("epochs=3", "recipe.warmup_epochs=0", "recipe.warmup_steps=2", "recipe.max_phase_share=0.4"),
    *("recipe.mosaic_off_epochs=1", "recipe.average_ramp=4"),
]
RECIPE_ARGUMENTS = {"fast": [], "reference": ["model=yolov5n", "recipe.nominal_batch=8"]}
RELATIVE_TOLERANCE = 5e-3


@pytest.mark.parametrize("recipe", RECIPE_ARGUMENTS)
def test_training_gives_the_numbers_of_its_revision(
    recipe, run_train, make_settings, store, format_1_fixture
):
    # The fixture's images are committed, so they do not depend on the scene generator.
    arguments = [f"recipe={recipe}", f"data.root={format_1_fixture / 'data'}"]
    arguments += SHORT_SCHEDULE + RECIPE_ARGUMENTS[recipe]
    run_train(*arguments)
    [run] = store.list_runs()
    weights = torch.load(run.weights_file, weights_only=True)
    initial_detector = build_variant(make_settings(*arguments), run.read_result().class_names).detector
    updates = {name: weights[name] - value.detach() for name, value in initial_detector.named_parameters()}
    kernels = [update.flatten() for update in updates.values() if update.ndim == 4]
    biases = [update for name, update in updates.items() if name.endswith("bias")]
    distances = [torch.cat(group).norm().item() for group in (kernels, biases)]
    actual = [*pd.read_csv(run.curve_file)["loss"], *distances]
    assert actual == pytest.approx(EXPECTED_NUMBERS[TRAINING_REVISION][recipe], rel=RELATIVE_TOLERANCE)
