import pytest

from rsablate.errors import UserError
from rsablate.runs.study import Row, find_baseline

ROWS = [
    Row(values={"attention": "se", "recipe.lr": 0.01}, runs={}),
    Row(values={"attention": "none", "recipe.lr": 0.01}, runs={}),
    Row(values={"attention": "none", "recipe.lr": 0.001}, runs={}),
    Row(values={"attention_stages": [3, 4, 5]}, runs={}, label="My model, 改进"),
]


@pytest.mark.parametrize(
    ("selector", "expected_index"),
    [
        (None, 0),
        ("none", 1),
        ("SE", 0),
        (0.001, 2),
        ("recipe.lr=1e-3", 2),
        ("attention=none,recipe.lr=0.001", 2),
        ("none 0.001", 2),
        ({"attention": "none", "recipe.lr": 0.001}, 2),
        ("my model, 改进", 3),
        ([3, 4, 5], 3),
        ("attention_stages=[3,4,5]", 3),
    ],
)
def test_selector_matches_label_option_or_overrides(selector, expected_index):
    assert find_baseline(ROWS, selector) == expected_index


@pytest.mark.parametrize("selector", ["cbam", "neck=se", "se,0.001", ""])
def test_unknown_selector_is_rejected_with_valid_choices(selector):
    with pytest.raises(UserError, match=r"baseline.*My model.*attention=se,recipe\.lr=0\.01"):
        find_baseline(ROWS, selector)
