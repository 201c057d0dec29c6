"""Removal of local directories, which often contain a user name, from what is sent to W&B."""

import re
from typing import Any

from rsablate.files import compute_digest

# The directory part of an absolute POSIX, Windows or home-relative path, anywhere in a text.
_DIRECTORY = re.compile(r"""(?<![^\s=\[,(:'"])(?:~\w*|[A-Za-z]:)?[/\\](?=\S)(?:[^/\\=\n]*[/\\])*""")


def redact_paths(node: Any) -> Any:
    """Return a copy of `node` with a digest for each directory: `/home/ann/a.pt` becomes `3fa2c1/a.pt`."""
    if isinstance(node, dict):
        return {key: redact_paths(value) for key, value in node.items()}
    if isinstance(node, list):
        return [redact_paths(value) for value in node]
    if isinstance(node, str):
        return _DIRECTORY.sub(lambda match: f"{compute_digest(match[0])[:6]}/", node)
    return node
