"""Loading of a user's YAML file, within the limits of docs/limits.md."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader

from rsablate.errors import UserError

MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 32
MAX_YAML_NODES = 50_000  # after aliases are expanded

TAG_PREFIX = "tag:yaml.org,2002:"
STRING_TAG, MERGE_TAG, INTEGER_TAG = (TAG_PREFIX + name for name in ("str", "merge", "int"))


class _TypedLoader(get_yaml_loader(max_yaml_expanded_nodes=None)):  # type: ignore[misc]
    """OmegaConf's loader, which rejects duplicate string keys, with every key a string."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        for index, (key, value) in enumerate(node.value):
            if isinstance(key, yaml.ScalarNode) and key.tag != MERGE_TAG:
                node.value[index] = (yaml.ScalarNode(STRING_TAG, key.value, key.start_mark), value)
        super().flatten_mapping(node)
        # A mapping is flattened again wherever it is merged, so merged keys must not stay as duplicates.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """Read `010` as 10, as YAML 1.2 does. YAML 1.1 reads it as octal."""
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


_TypedLoader.add_constructor(INTEGER_TAG, _TypedLoader.construct_integer)
_TypedLoader.add_implicit_resolver(INTEGER_TAG, re.compile(r"^[-+]?[0-9]+$"), list("-+0"))


class _TextLoader(_TypedLoader):
    """Resolves no scalar but the merge key."""

    yaml_implicit_resolvers = {"<": _TypedLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


def load_yaml(path: Path, *, as_text: bool = False, text_keys: re.Pattern[str] | None = None) -> Any:
    """Return the content of the YAML file at `path` as plain data. Every mapping key is a string, as written.

    Args:
        path: A file in UTF-8, or in UTF-16 with a byte order mark.
        as_text: Whether every scalar value is also a string, as written: `010`, `No`, `null` or an empty one.
        text_keys: Matches the dotted keys whose values, unless null, are read as with `as_text`.

    Raises:
        UserError: The file is unreadable, is invalid, has a duplicate key, or exceeds a limit.
    """
    loader = _TextLoader if as_text else _TypedLoader
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise ValueError(f"it exceeds the limit of {MAX_YAML_BYTES:,} bytes")
        _check_expanded_size(content)
        data = yaml.load(content, loader)
        return _restore_text(data, yaml.load(content, _TextLoader), text_keys, "") if text_keys else data
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        reason = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{path}{line} is not valid YAML: {reason}.") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:  # also `!!int text`
        raise UserError(f"{path} cannot be read as YAML: {error}.") from error


def _restore_text(typed: Any, text: Any, text_keys: re.Pattern[str], prefix: str) -> Any:
    if typed is not None and text_keys.fullmatch(prefix.removesuffix(".")):
        return text
    if not isinstance(typed, dict):
        return typed
    return {
        key: _restore_text(value, text[key], text_keys, f"{prefix}{key}.") for key, value in typed.items()
    }


def _check_expanded_size(content: bytes) -> None:
    """Measure the document from its event stream: the composer recurses, in C, for each level."""
    node_count = 0
    open_collections: list[tuple[str | None, int]] = []  # the anchor and the preceding node count
    heights = [0]  # the greatest height of a child so far, for the document and each open collection
    anchors: dict[str | None, tuple[int, int]] = {}  # the node count and height
    for event in yaml.parse(content, _TypedLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            heights.append(0)
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, preceding_count = open_collections.pop()
            height = heights.pop() + 1
            anchors[anchor] = (node_count - preceding_count, height)
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise ValueError(f"the alias *{event.anchor} is recursive")
            size, height = anchors.get(event.anchor, (1, 0))
            node_count += size
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100  # aliases also multiply long text
            anchors[event.anchor] = (size, 0)
            node_count += size
        if len(open_collections) + heights[-1] > MAX_YAML_DEPTH:
            raise ValueError(f"it exceeds the limit of {MAX_YAML_DEPTH} levels of nesting")
        if node_count > MAX_YAML_NODES:
            raise ValueError(f"with its aliases expanded, it exceeds the limit of {MAX_YAML_NODES:,} values")
