"""Range checks of the keys of the losses and assigners. Each returns the value that it checked."""

import math
from typing import Any

from rsablate.errors import UserError


def check_number(key: str, value: Any, *, maximum: float = math.inf, exclusive: bool = False) -> float:
    """Require a finite number from 0 to `maximum`. With `exclusive`, 0 is rejected."""
    is_number = type(value) in (int, float) and math.isfinite(value)
    if not is_number or not 0 <= value <= maximum or (exclusive and value == 0):
        bounds = "above 0" if exclusive else "of at least 0"
        bounds += f" and at most {maximum:g}" if maximum < math.inf else ""
        raise UserError(f"{key} must be a number {bounds}, got {value!r}.")
    return value


def check_count(key: str, value: Any) -> int:
    """Require a positive integer."""
    if type(value) is not int or value < 1:
        raise UserError(f"{key} must be an integer of at least 1, got {value!r}.")
    return value
