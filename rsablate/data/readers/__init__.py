"""One module per dataset format, named after its `data.kind`.

Each defines `read_listing(tree, settings)`, which returns a `Listing`, and `LAYOUT_HINT`, which error
messages append to describe the expected files.
"""

from rsablate.data.readers.format_detection import detect_format

__all__ = ["detect_format"]
