"""Quoting of `key=value` overrides, so that Hydra's grammar accepts any path and non-ASCII text."""

import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override, Quote, QuotedString

from rsablate.errors import UserError

# The value of a literal key is a path or a label: it is neither parsed nor interpolated.
SWEEPABLE_PATH_KEY = re.compile(r"\+*(data\.root|data\.annotations|weights)")
LITERAL_KEY = re.compile(
    rf"{SWEEPABLE_PATH_KEY.pattern}"
    r"|\+*(roots\.\w+|data\.subsets\.\w+|runs_dir|reports_dir|sweep|baseline|run|source|out|report|training_root)"
)
BOOLEAN_OR_PATH_KEY = re.compile(r"\+*backbone\.pretrained")
# The value of such a key is a list of class names, which may look like numbers or booleans.
CLASS_LIST_KEY = re.compile(r"\+*(data\.(class_names|keep_classes)|classes)")
LIST_ELEMENT = re.compile(r"(?<=[\[,])\s*([^\[\],${}\\]*[^\[\],${}\\\s])\s*(?=[\],])")
NON_ASCII_ELEMENT = re.compile(r"[^\[\],]*[^\x00-\x7f][^\[\],]*")


def quote_override(argument: str) -> str:
    """Return the command-line `argument` in Hydra's override grammar."""
    key, _, text = argument.partition("=")
    if not re.fullmatch(r"(\+{0,2}|~)[\w./@\[\]-]+", key) or not (text or key.startswith("~")):
        raise UserError(f"'{argument}' is not key=value. Put quotes around a value with spaces.")
    if BOOLEAN_OR_PATH_KEY.fullmatch(key) and Path(text).expanduser().is_file():
        return f"{key}={format_value(key, escape_interpolations(text))}"
    if LITERAL_KEY.fullmatch(key):
        return f"{key}={','.join(format_value(key, value) for value in _split_literal(key, text))}"
    if not text or {"'", '"'} & set(text):
        return argument
    if CLASS_LIST_KEY.fullmatch(key) and text.startswith("["):
        return key + "=" + LIST_ELEMENT.sub(lambda match: format_value(key, match[1]), text)
    return key + "=" + NON_ASCII_ELEMENT.sub(lambda match: format_value(key, match[0]), text)


def format_value(key: str, value: Any) -> str:
    """Return `value`, a scalar, list or dict that is assigned to `key`, in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(format_value(key, element) for element in value)}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{format_value(key, item)}" for name, item in value.items()) + "}"
    if isinstance(value, str):
        text = escape_interpolations(value) if LITERAL_KEY.fullmatch(key) else value
        return QuotedString(text, Quote.single).with_quotes()
    return "null" if value is None else str(value)


def escape_interpolations(text: str) -> str:
    """Return the OmegaConf string that resolves to `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def get_key(override: Override) -> str:
    """Return the key of `override` with its `@package`, and without a `+` or `~` prefix."""
    return override.get_key_element().lstrip("+~")


def get_value(override: Override) -> Any:
    """Return the single value of `override`. For a literal key, that is the text as it was typed."""
    value = override.value()
    if isinstance(value, str) and LITERAL_KEY.fullmatch(override.key_or_group):
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)
    return value


def _split_literal(key: str, text: str) -> list[str | None]:
    """Commas separate sweep values only if every part is an existing path."""

    def unquote_value(part: str) -> str | None:
        quoted = re.fullmatch(r"(['\"])(.*)\1", part)
        return quoted[2] if quoted else None if part == "null" else part

    parts = [unquote_value(part) for part in text.split(",")]
    is_sweep = SWEEPABLE_PATH_KEY.fullmatch(key) and all(
        part is None or Path(part).exists() for part in parts
    )
    return parts if is_sweep else [unquote_value(text)]
