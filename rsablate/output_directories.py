"""The marker of a directory that rsablate writes, so that its files are never read as part of a dataset."""

from pathlib import Path

OUTPUT_MARKER = ".rsablate-output"
# Appended to the complete file name of a source image by predict, which may write into a directory of data.
VISUALIZATION_SUFFIX = ".boxes.jpg"


def create_output_directory(directory: Path) -> Path:
    """Create `directory` and its parents, and mark it as output unless it already contains files.

    A directory that contains files may hold the user's data, which the marker would hide.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        (directory / OUTPUT_MARKER).touch()
    return directory
