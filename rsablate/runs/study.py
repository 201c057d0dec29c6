"""The record of a study, which says which stored runs make each row, and the selection of its baseline."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from rsablate.errors import make_unknown_name_error
from rsablate.runs.records import FileName

TableKind = Literal["ablation", "comparison", "per_class", "models"]

# Commas inside brackets belong to a list, as in attention_stages=[3,4,5].
_TERM_SEPARATOR = re.compile(r"[,\s]+(?![^\[]*\])")


class Row(BaseModel):
    """One row of a study's table. The field names are a stored format."""

    values: dict[str, Any]  # the override of each axis: {"attention": "se", "recipe.lr": 0.01}
    runs: dict[int, FileName]  # the result id of each seed, finished or not; see `RunStore`
    label: str | None = None  # the label in the study file


class Study(BaseModel):
    """A file in `runs_dir/.studies`. The field names are a stored format."""

    format: int = 1
    name: str  # of the report directory; it differs whenever the rows' runs or the baseline do
    sweep: str | None = None  # the study file's name, if there is one
    title: str | None = None
    command: str
    axes: list[str]  # the keys that differ between rows, never the seed
    rows: list[Row]
    baseline: int = 0  # index in `rows`
    table: TableKind | None = None  # inferred from the axes if None
    published: str | None = None  # a published table to compare with, such as "kuang_table1"

    @model_validator(mode="after")
    def _check_baseline(self) -> Self:
        if not 0 <= self.baseline < len(self.rows):
            raise ValueError(f"baseline={self.baseline} is not an index of its {len(self.rows)} rows")
        return self

    @property
    def result_ids(self) -> list[str]:
        return [result_id for row in self.rows for result_id in row.runs.values()]


def find_baseline(rows: Sequence[Row], selector: Any) -> int:
    """Return the index of the first row that matches `selector`. A label match takes precedence.

    Args:
        rows: The study's rows.
        selector: A label, an option (`se`), `key=value`, several of the last two separated by commas,
            or a mapping of keys to values. None selects row 0.

    Raises:
        UserError: No row matches.
    """
    if selector is None:
        return 0
    text = (
        format_overrides(selector) if isinstance(selector, Mapping) else format_config_value(selector)
    ).strip()
    terms = _TERM_SEPARATOR.split(text)
    matches = [index for index, row in enumerate(rows) if row.label and _matches_value(row.label, text)]
    matches += [
        index
        for index, row in enumerate(rows)
        if _matches_term(row, text) or all(_matches_term(row, term) for term in terms)
    ]
    if not matches:
        raise make_unknown_name_error(
            "baseline", text, {row.label or format_overrides(row.values) or "null" for row in rows}
        )
    return matches[0]


def format_config_value(value: Any) -> str:
    """Return `value` in command-line syntax: `[3,4]`, `true`, `null`."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_config_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def format_overrides(values: Mapping[str, Any], separator: str = ",") -> str:
    """Return `values` as `key=value` pairs joined by `separator`."""
    return separator.join(f"{key}={format_config_value(value)}" for key, value in values.items())


def _matches_term(row: Row, term: str) -> bool:
    key, has_key, option = term.partition("=")
    if has_key:
        return key in row.values and _matches_value(row.values[key], option)
    return any(_matches_value(value, term) for value in row.values.values())


def _matches_value(value: Any, text: str) -> bool:
    """Compare numbers by value, and other text without regard to case or spaces."""
    formatted = format_config_value(value)
    try:
        return float(formatted) == float(text)
    except ValueError:
        return formatted.replace(" ", "").casefold() == text.replace(" ", "").casefold()
