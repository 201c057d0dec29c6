"""The files under a dataset root, and operations on their paths. Paths are POSIX strings, for speed."""

import copy
import filecmp
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from rsablate.data.images import IMAGE_SUFFIXES
from rsablate.data.problems import MAX_FILES
from rsablate.errors import UserError
from rsablate.files import get_cache_directory
from rsablate.output_directories import OUTPUT_MARKER, VISUALIZATION_SUFFIX

# Archive metadata, segmentation masks and rsablate's output contain images that are not part of the dataset.
SKIPPED_DIRECTORIES = {"__macosx", "segmentationclass", "segmentationobject", "runs", "reports"}
IMAGE_DIRECTORIES = {"images", "jpegimages"}


class FileTree:
    """The files under `root`, as sorted POSIX paths relative to it. Symlinks are followed.

    Hidden files, rsablate's output and its cache are omitted. `root` itself may be an output directory.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: list[str] = []
        self._cache_directory = get_cache_directory().resolve()
        self._scan_directory("", frozenset())
        self.files.sort()
        self._check_path_encoding()

    def list_files(self, *suffixes: str) -> list[str]:
        """Return the files that end with one of the lowercase `suffixes`, ignoring case."""
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def list_images(self) -> list[str]:
        """Return the files with an image suffix."""
        return self.list_files(*IMAGE_SUFFIXES)

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the root, using `..` if needed, or absolute if it is on another drive."""
        return Path(os.path.relpath(path, self.root) if path.anchor == self.root.anchor else path).as_posix()

    def resolve_file(self, path: Path | str, key: str) -> str:
        """Find the file `path`, the value of `key`, under the root or else under the working directory."""
        for candidate in (self.root / Path(path).expanduser(), Path(path).absolute()):
            if candidate.is_file():
                return self.get_relative_path(candidate.parent.resolve() / candidate.name)
        raise UserError(f"{key}={path} is not a file in the working directory or in {self.root}.")

    def select_files(self, files: Iterable[str]) -> Self:
        """Return a tree with the same root that has only the sorted `files`."""
        tree = copy.copy(self)
        tree.files = list(files)
        return tree

    def have_same_content(self, first: str, second: str) -> bool:
        """Return whether two files are readable and have the same bytes."""
        try:
            return first == second or filecmp.cmp(self.root / first, self.root / second, shallow=False)
        except OSError:
            return False

    def _scan_directory(self, prefix: str, ancestors: frozenset[Path]) -> None:
        directory = (self.root / prefix).resolve()
        if directory in ancestors:  # a symlink cycle
            return
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            raise UserError(
                f"The directory {directory} in data.root cannot be listed: {error.strerror}."
            ) from error
        if prefix and (
            directory == self._cache_directory or OUTPUT_MARKER in (entry.name for entry in entries)
        ):
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower().endswith(VISUALIZATION_SUFFIX):
                continue
            if not entry.is_dir():
                self.files.append(prefix + entry.name)
            elif entry.name.lower() not in SKIPPED_DIRECTORIES:
                self._scan_directory(f"{prefix}{entry.name}/", ancestors | {directory})
        if len(self.files) > MAX_FILES:
            raise UserError(
                f"{self.root} contains over {MAX_FILES:,} files. Set data.root to the dataset's directory."
            )

    def _check_path_encoding(self) -> None:
        """Reject paths that are not UTF-8, such as those of a GBK zip archive extracted on Linux."""
        root = str(self.root)
        if root.isascii() and all(map(str.isascii, self.files)):
            return
        for file in self.list_files(*IMAGE_SUFFIXES, ".txt", ".xml", ".json"):
            try:
                (root + file).encode()
            except UnicodeEncodeError as error:
                escaped_path = os.fsencode(self.root / file).decode(errors="backslashreplace")
                raise UserError(
                    f"The path {escaped_path} is not UTF-8. Rename it, or extract the archive again with its "
                    "encoding, such as with unzip -O GBK."
                ) from error


def normalize_path(path: str) -> str:
    """Return `path` as Windows and macOS compare it: lowercase, in Unicode NFC."""
    return unicodedata.normalize("NFC", path).lower()


def get_directory(file: str) -> str:
    return file.rpartition("/")[0]


def get_basename(file: str) -> str:
    return file.rpartition("/")[2]


def get_stem(file: str) -> str:
    return get_basename(file).rpartition(".")[0]


def filter_by_label_directory(files: Iterable[str], label_directory: str | None) -> list[str]:
    """Return the `files` under a directory named `label_directory` (`data.label_folder`), or all if None."""
    if label_directory is None:
        return list(files)
    component = "/" + label_directory.replace("\\", "/").strip("/").lower() + "/"
    selected = [file for file in files if component in f"/{file.lower()}"]
    if not selected:
        raise UserError(
            f"data.label_folder={label_directory} matches no directory of label files in data.root."
        )
    return selected


def list_text_label_files(tree: FileTree, label_directory: str | None, preferred_pattern: str) -> list[str]:
    """Return the text files of the directories that have a text file with an image's stem.

    Args:
        tree: The dataset's files.
        label_directory: The value of `data.label_folder`.
        preferred_pattern: If some of the directories match this expression, the others are omitted.
    """
    image_stems = {normalize_path(get_stem(image)) for image in tree.list_images()}
    files = filter_by_label_directory(tree.list_files(".txt"), label_directory)
    directories = {get_directory(file) for file in files if normalize_path(get_stem(file)) in image_stems}
    directories = {path for path in directories if re.search(preferred_pattern, path.lower())} or directories
    return [file for file in files if get_directory(file) in directories]
