"""The error that users can fix themselves."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches

# The package of each extra that has no build for Python 3.15, as in the markers of pyproject.toml.
PACKAGES_WITHOUT_PYTHON_3_15 = {"export": "onnxruntime", "ray": "ray"}


class UserError(Exception):
    """Bad input. Commands print only the message, so it names the file or key and the corrective action."""


def make_unknown_name_error(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """Return the error for a mistyped name, with the nearest valid one and the full list."""
    choices = sorted(valid)
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Valid choices: {', '.join(choices)}.")


def make_missing_extra_error(feature: str, extra: str) -> UserError:
    """Return the error for a `feature` whose `extra` is not installed, with the command that installs it."""
    command = f'pip install ".[{extra}]" in the rsablate directory'
    if sys.version_info >= (3, 15) and (package := PACKAGES_WITHOUT_PYTHON_3_15.get(extra)):
        return UserError(
            f"{feature} needs {package}, which has no build for Python {sys.version_info[0]}."
            f"{sys.version_info[1]}. Use Python 3.14 (or 3.12 or 3.13), and run {command}. "
            "Stored runs open on every Python."
        )
    return UserError(f"{feature} needs an extra. Run {command}.")
