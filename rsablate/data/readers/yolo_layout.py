"""The images, splits and class names of a YOLO dataset, from its data.yaml, list files or directories."""

import filecmp
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rsablate.data.problems import BrokenFileError, Problem, ProblemKind
from rsablate.data.readers.listing import Listing, read_numbered_lines
from rsablate.data.readers.pairing import read_predefined_splits
from rsablate.data.readers.split_names import SCORED_SPLITS, derive_subset_name, infer_split, list_qualifiers
from rsablate.data.readers.tree import FileTree, get_directory, get_stem
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.yaml_files import load_yaml

CLASS_FILE_SUFFIXES = ("classes.txt", ".names", "_darknet.labels")
YAML_NULLS = ("", "~", "null", "Null", "NULL")
ROBOFLOW_PATH_PATTERN = re.compile(r"\.\./(train|valid|test)/images")


class PathCandidates(NamedTuple):
    """The existing paths that a path in data.yaml or in a list file may denote."""

    literal: Path | None  # the path as written
    relocated: Path | None  # its trailing components under the root, for a dataset that was moved
    former_root: str  # the name of the last directory that `relocated` omits; empty if it omits none


class YoloLayout:
    """The dataset config of a YOLO dataset, if it has one, and the files that it names."""

    def __init__(self, tree: FileTree, settings: DataSettings) -> None:
        self.tree = tree
        self.uses_predefined_split = settings.split == "auto"
        self.config_file, self.config = self._find_config(settings)
        if not isinstance(self.config.get("path", ""), str):
            raise self._make_config_error("'path' must be a string")
        self.directory = tree.root / get_directory(self.config_file)
        self.declared_root = self.directory / _normalize_declared_path(self.config.get("path", ""))
        # The directory from which the config's relative paths start. `path` may be another machine's.
        self.base = next(filter(os.path.exists, [self.declared_root]), self.directory)
        self.split_by_key = _find_split_keys(self.config)
        splits = set(self.split_by_key.values())
        # A config without a training split may describe only a part of the directories.
        self.declares_splits = bool(splits & {"train", "trainval"}) or (
            bool(splits) and not any(infer_split(get_directory(file)) == "train" for file in tree.files)
        )

    def read_class_names(self) -> list[str] | None:
        """Return the class names in id order, or None if no file lists them."""
        names = self.config.get("names")
        if isinstance(names, dict):
            if set(names) != set(map(str, range(len(names)))):
                raise self._make_config_error(
                    "the classes under 'names' must be numbered from 0, without gaps"
                )
            names = [names[str(class_id)] for class_id in range(len(names))]
        if names is None or (isinstance(names, str) and names.endswith(CLASS_FILE_SUFFIXES)):
            return self._read_class_files()
        if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
            raise self._make_config_error("'names' must list the class names, as in [ship, plane]")
        return [name.strip() for name in names]

    def count_keypoint_values(self) -> int | None:
        """Return the number of values that follow each box, or None if the config has no `kpt_shape`."""
        match self.config.get("kpt_shape"):
            case None:
                return None
            case [str(count), "2" | "3" as dimensions] if count.isdecimal():
                return int(count) * int(dimensions)
        raise self._make_config_error("'kpt_shape' must be [keypoint count, 2 or 3]")

    def list_images_with_splits(self, listing: Listing) -> list[tuple[str, str | None]]:
        """Return (image, split) pairs. Adds missing files and the config's subsets to `listing`."""
        if not self.declares_splits:
            all_images = {image: image for image in self.tree.list_images()}
            splits_by_image = read_predefined_splits(self.tree, all_images, listing.problems)
            return [(image, split) for image, splits in splits_by_image.items() for split in splits]
        images: list[tuple[str, str | None]] = []
        for key, declared_path, path in self._resolve_config_paths():
            split = self.split_by_key.get(key)
            if path is not None and (split or path.is_dir() or path.suffix.lower() == ".txt"):
                listed = self._list_images_at(path, listing.problems)
                if not listed and split in ("train", "val") and self.uses_predefined_split:
                    hint = "correct the path, or set data.split=grouped to generate a split"
                    raise self._make_config_error(f"'{key}: {declared_path}' has no existing image; {hint}")
                if key in self.split_by_key:
                    images += [(image, split) for image in listed]
                elif infer_split(key) in SCORED_SPLITS:  # such as test_inshore
                    if name := derive_subset_name(key, ""):
                        listing.subsets[name] = [*listing.subsets.get(name, []), *listed]
                    if not self._has_scored_key():
                        images += [(image, infer_split(key)) for image in listed]
                else:
                    images += [(image, None) for image in listed]
            elif split in ("train", "val"):
                raise self._make_config_error(f"'{key}: {declared_path}' is not found; correct the path")
            elif split:
                detail = f"{key}: {declared_path}"
                listing.problems.append(Problem(ProblemKind.missing_folder, self.config_file, detail=detail))
        return images

    def _has_scored_key(self) -> bool:
        return any(split in SCORED_SPLITS for split in self.split_by_key.values())

    def _resolve_config_paths(self) -> list[tuple[str, str, Path | None]]:
        """Return the key, the text and the existing path, if any, of each path to images in the config."""
        declared: list[tuple[str, str]] = []
        for key, value in self.config.items():
            paths = value if isinstance(value, list) else [value]
            if not all(isinstance(path, str) for path in paths):
                if key in self.split_by_key:
                    raise self._make_config_error(
                        f"'{key}' must be a directory, a list file or a list of them"
                    )
            elif key in self.split_by_key or infer_split(key) in SCORED_SPLITS:
                declared += [(key, path) for path in paths]
            elif key != "names" and not self._has_scored_key():  # CVAT writes a list per user-named subset
                declared += [(key, path) for path in paths if path.lower().endswith(".txt")]
        declared.sort(key=lambda item: self.split_by_key.get(item[0]) != "train")

        is_roboflow = (self.directory / "train/images").is_dir()
        bases = [self.directory, self.directory / self.declared_root.name]
        candidates = []
        for _, text in declared:
            # Roboflow writes ../train/images for train/images beside the config.
            path = text[3:] if is_roboflow and ROBOFLOW_PATH_PATTERN.fullmatch(text) else text
            candidates.append(_find_candidates(path, [self.base], bases))
        # Paths of two former roots cannot both have moved to this one.
        first_root = next((candidate.former_root for candidate in candidates if candidate.relocated), "")
        for index, ((key, text), candidate) in enumerate(zip(declared, candidates, strict=True)):
            if candidate.relocated and (
                (first_root and candidate.former_root not in ("", first_root))
                or self._has_lost_split_name(candidate.relocated, text, self.split_by_key.get(key))
            ):
                candidates[index] = candidate._replace(relocated=None)
        paths = self._choose_paths(candidates, self.config_file)
        return [(key, text, path) for (key, text), path in zip(declared, paths, strict=True)]

    def _choose_paths(self, candidates: Sequence[PathCandidates], file: str) -> list[Path | None]:
        """Return the path that each of the `candidates` of one `file` denotes.

        A path that exists as written is used, unless the root is a copy of the directory that it is in.
        """

        def is_inside_root(path: Path | None) -> bool:
            return path is not None and path.is_relative_to(self.tree.root)

        # If the file reaches the root by a name, then other names denote other datasets.
        root_names = {item.former_root for item in candidates if is_inside_root(item.literal)}
        is_copy: dict[str, bool] = {}
        paths = []
        for literal, relocated, former_root in candidates:
            if literal is None:
                is_other_dataset = any(root_names) and former_root not in {"", *root_names}
                is_other_dataset |= is_copy.get(former_root) is False
                paths.append(None if is_other_dataset else relocated)
            elif relocated is None or root_names:
                paths.append(literal)
            else:
                if former_root not in is_copy:
                    is_copy[former_root] = self._is_copy(relocated, literal, file)
                paths.append(relocated if is_copy[former_root] else literal)
        return paths

    def _is_copy(self, relocated: Path, literal: Path, file: str) -> bool:
        """Return whether the two paths share a file, and raise `UserError` if they only share file names."""
        pairs = [(relocated, literal)]
        if relocated.is_dir():
            pairs = [(relocated / image, literal / image) for image in FileTree(relocated).list_images()]
        pairs = [pair for pair in pairs if all(path.is_file() for path in pair)]
        if pairs and not any(filecmp.cmp(*pair, shallow=False) for pair in pairs):
            raise UserError(
                f"{self.tree.root / file} names {literal}, but data.root has the different {relocated}. "
                "Correct the path, or set data.root to the directory that it names."
            )
        return bool(pairs)

    def _has_lost_split_name(self, path: Path, declared_path: str, split: str | None) -> bool:
        """Return whether a missing test/images or val/images resolved to the unrelated images/."""
        lost_split_name = (
            infer_split(declared_path) == split != infer_split(self.tree.get_relative_path(path))
        )
        return lost_split_name and split != "train" and path.is_dir()

    def _list_images_at(self, path: Path, problems: list[Problem]) -> list[str]:
        """Return the images in the directory or list file at `path`."""
        relative_path = self.tree.get_relative_path(path)
        if path.is_dir():
            return [posixpath.normpath(f"{relative_path}/{image}") for image in FileTree(path).list_images()]
        lines = self._read_lines(relative_path)
        literal_bases, bases = [path.parent, self.base], [path.parent, self.directory]
        candidates = [_find_candidates(line, literal_bases, bases) for _, line in lines]
        images = []
        for (line_number, line), image in zip(
            lines, self._choose_paths(candidates, relative_path), strict=True
        ):
            if image is None or not image.is_file():
                problems.append(Problem(ProblemKind.no_image, relative_path, line_number, line[:200]))
            else:
                images.append(self.tree.get_relative_path(image))
        return images

    def _find_config(self, settings: DataSettings) -> tuple[str, dict[str, Any]]:
        if settings.annotations:
            files = [self.tree.resolve_file(settings.annotations, "data.annotations")]
        else:
            files = self.tree.list_files(".yaml", ".yml")
            files = [file for file in files if get_stem(file).lower() in ("data", "dataset")] or files
        configs = {file: self._read_config(file) for file in files}
        # `train` is a mapping in a training config, and one or more paths in a dataset config.
        files = _filter_shallowest(
            [
                file
                for file, config in configs.items()
                if "names" in config
                or any(
                    split == "train" and isinstance(config[key], str | list)
                    for key, split in _find_split_keys(config).items()
                )
            ]
        )
        if len(files) > 1:
            raise UserError(
                f"{self.tree.root} contains {files[0]} and {files[1]}; select one with data.annotations=FILE."
            )
        return (files[0], configs[files[0]]) if files else ("", {})

    def _read_config(self, file: str) -> dict[str, Any]:
        """Return the keys in lowercase, and the scalars as text, so that a class may be named no or 007."""
        document = load_yaml(self.tree.root / file, as_text=True)
        config: dict[str, Any] = {}
        for key, value in document.items() if isinstance(document, dict) else ():
            if value not in YAML_NULLS and config.setdefault(key.lower(), value) != value:
                raise UserError(
                    f"{self.tree.root / file}: the key '{key}' is repeated in another letter case."
                )
        return config

    def _make_config_error(self, detail: str) -> UserError:
        return UserError(f"{self.tree.root / self.config_file}: {detail}.")

    def _read_class_files(self) -> list[str] | None:
        """LabelImg writes one class file per directory, and their class orders may differ."""
        files = _filter_shallowest(self.tree.list_files(*CLASS_FILE_SUFFIXES))
        names_by_file = {file: [name for _, name in self._read_lines(file)] for file in files}
        if not names_by_file:
            return None
        longest_file = max(files, key=lambda file: len(names_by_file[file]))
        for file, names in names_by_file.items():
            if names != names_by_file[longest_file][: len(names)]:
                raise UserError(
                    f"In {self.tree.root}, {longest_file} and {file} number the classes differently. "
                    "Renumber one directory's labels, or set data.class_names if one order applies to all."
                )
        return names_by_file[longest_file]

    def _read_lines(self, file: str) -> list[tuple[int, str]]:
        try:
            return read_numbered_lines(self.tree.root / file)
        except (BrokenFileError, OSError) as error:
            raise UserError(f"In {self.tree.root}, {Problem.from_error(file, error)}.") from error


def _find_split_keys(config: dict[str, Any]) -> dict[str, str]:
    """Return the split of each key that names an entire split, such as `valid`, `val2017` or `test-dev`."""
    splits = {key: split for key in config if not list_qualifiers(key) and (split := infer_split(key))}
    # `test_dev` beside `test` is an alternative to it, and `train_labels` beside `train` has no images.
    primary_splits = {split for key, split in splits.items() if key.isalpha()}
    return {key: split for key, split in splits.items() if key.isalpha() or split not in primary_splits}


def _normalize_declared_path(text: str) -> str:
    return os.path.expanduser(text.strip(' "').replace("\\", "/"))  # noqa: PTH111 - Path.expanduser can raise


def _find_candidates(text: str, literal_bases: Sequence[Path], bases: Sequence[Path]) -> PathCandidates:
    """Look up the path `text` as written under `literal_bases`, and by its trailing components in `bases`."""
    text = _normalize_declared_path(text)
    # Unlike Path.exists, os.path.exists never raises.
    literal = next(filter(os.path.exists, (base / text for base in literal_bases)), None)
    literal = literal and Path(os.path.normpath(literal))
    parts = [part for part in text.split("/") if part not in ("", ".", "..") and ":" not in part]
    for start in range(max(1, len(parts))):
        if relocated := next(filter(os.path.exists, (base.joinpath(*parts[start:]) for base in bases)), None):
            return PathCandidates(
                literal, Path(os.path.normpath(relocated)), parts[start - 1] if start else ""
            )
    return PathCandidates(literal, None, "")


def _filter_shallowest(files: list[str]) -> list[str]:
    min_depth = min((file.count("/") for file in files), default=0)
    return [file for file in files if file.count("/") == min_depth]
