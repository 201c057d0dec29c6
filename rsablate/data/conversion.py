"""Write a `Dataset` in YOLO or COCO format, with the pixels, split and labels that training uses."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import pandas as pd
import yaml
from PIL import Image
from pydantic import BaseModel, ConfigDict

from rsablate.data.dataset import Dataset
from rsablate.data.images import map_images, read_header
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.data.readers.subsets import infer_list_subset
from rsablate.data.readers.tree import normalize_path
from rsablate.data.readers.yolo import REGION_DIRECTORY
from rsablate.data.settings import DataSettings
from rsablate.data.views import assign_boxes_to_windows, compute_tile_windows
from rsablate.errors import UserError
from rsablate.output_directories import create_output_directory

LabelFormat = Literal["yolo", "coco"]
# Every detector reads files with these suffixes, so they are copied if decoding does not alter them.
PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MAX_STEM_BYTES = 200


class ConvertSettings(BaseModel):
    """The keys of the convert command. conf/convert.yaml documents them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    data: DataSettings
    format: LabelFormat
    out: str | None


@dataclass(frozen=True)
class _OutputImage:
    """An image or a tile, with its labels in its own pixels."""

    image_index: int
    split: str
    stem: str
    suffix: str
    is_copy: bool  # whether the source file is copied; otherwise its decoded pixels are saved
    window: np.ndarray  # xyxy in the source image
    boxes: np.ndarray  # (M, 7): x1, y1, x2, y2, class_id, difficult, crowd
    regions: np.ndarray  # (R, 4) xyxy ignored regions

    @property
    def path(self) -> str:
        return f"images/{self.split}/{self.stem}{self.suffix}"

    @property
    def size(self) -> np.ndarray:
        return self.window[2:] - self.window[:2]


def convert_dataset(dataset: Dataset, label_format: LabelFormat, out: Path) -> list[str]:
    """Write `dataset` to the directory `out`, which appears only once it is complete.

    Returns:
        A sentence for each way in which the output differs from the source's files and labels.

    Raises:
        UserError: If `out` is a file or is not empty.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"out={out} is not an empty directory. Set out to a new one, or delete it.")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    outputs = list(_plan_outputs(dataset))
    notes = _describe_differences(dataset, label_format, outputs)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as temporary_directory:
        root = create_output_directory(Path(temporary_directory, "dataset"))
        _write_images(root, dataset, outputs)
        (_write_yolo_labels if label_format == "yolo" else _write_coco_labels)(root, dataset, outputs)
        _write_subset_lists(root, dataset, outputs)
        _write_sources(root, dataset, outputs)
        origin = f"Written by rsablate convert from data={dataset.name}, with {dataset.split_description}."
        _write_lines(root / "README.txt", [origin, f"Data fingerprint: {dataset.fingerprint}", *notes])
        if not out.exists():
            root.rename(out)
        else:  # it may be a process's working directory, so it is not replaced
            for path in root.iterdir():
                path.rename(out / path.name)
    return notes


def _plan_outputs(dataset: Dataset) -> Iterator[_OutputImage]:
    settings, images = dataset.settings, dataset.images

    def group_by_image(table: pd.DataFrame, columns: list[str]) -> list[np.ndarray]:
        return np.split(
            table[columns].to_numpy(float), np.searchsorted(table["image_index"], images.index[1:])
        )

    boxes_by_image = group_by_image(dataset.boxes, [*BOX_COLUMNS, "class_id", "difficult", "crowd"])
    regions_by_image = group_by_image(dataset.ignored_regions, BOX_COLUMNS)
    stems = _assign_unique_stems(images["image"].tolist())
    for index, image in enumerate(images.itertuples()):
        if image.split == "test" and dataset.scored_split != "test":  # a copy with test would be scored on it
            continue
        windows = compute_tile_windows(image.width, image.height, settings.tile_size, settings.tile_overlap)
        suffix = PurePosixPath(image.image).suffix.lower()
        is_copy = len(windows) == 1 and settings.bands is None and suffix in PORTABLE_SUFFIXES
        if is_copy:
            header = read_header(dataset.root / image.image)
            is_copy = header.orientation == 1 and not header.uses_gdal
        boxes = boxes_by_image[index]
        for window, rows in zip(windows, assign_boxes_to_windows(boxes[:, :4], windows), strict=True):
            is_included = boxes[:, 6] > 0  # a crowd region applies to every tile that it intersects
            is_included[rows] = True
            yield _OutputImage(
                image_index=index,
                split=image.split,
                stem=stems[index] + (f"__{window[0]}_{window[1]}" if settings.tile_size else ""),
                suffix=suffix if is_copy else ".png",
                is_copy=is_copy,
                window=window,
                boxes=_crop_boxes(boxes[is_included], window),
                regions=_crop_boxes(regions_by_image[index], window),
            )


def _assign_unique_stems(paths: Sequence[str]) -> list[str]:
    """Return each path's stem, preceded by its directories if it is repeated, and then by its index."""

    def find_repeated(stems: list[str]) -> list[bool]:
        counts = Counter(map(normalize_path, stems))
        return [counts[normalize_path(stem)] > 1 for stem in stems]

    stems = [PurePosixPath(path).stem for path in paths]
    for index, is_repeated in enumerate(find_repeated(stems)):
        qualified_stem = re.sub(r"[/:]+", "_", paths[index].rpartition(".")[0]).lstrip("._")
        if is_repeated and len(qualified_stem.encode()) <= MAX_STEM_BYTES:
            stems[index] = qualified_stem
    while any(repeated := find_repeated(stems)):
        stems = [f"{stem}_{index}" if repeated[index] else stem for index, stem in enumerate(stems)]
    return stems


def _crop_boxes(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Return the rows of `boxes`, which start with xyxy, that intersect `window`, in its coordinates."""
    corners = boxes[:, :4].clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
    corners = corners.round(3)
    return np.hstack([corners, boxes[:, 4:]])[(corners[:, 2:] > corners[:, :2]).all(axis=1)]


def _write_images(root: Path, dataset: Dataset, outputs: list[_OutputImage]) -> None:
    def write_image(tiles: list[_OutputImage]) -> None:
        first = tiles[0]
        (root / first.path).parent.mkdir(parents=True, exist_ok=True)
        if first.is_copy:  # not a link, because some trainers rewrite the images that they read
            shutil.copyfile(dataset.root / dataset.images["image"].iat[first.image_index], root / first.path)
            return
        pixels = dataset.read_image(first.image_index)
        for tile in tiles:
            x1, y1, x2, y2 = tile.window
            Image.fromarray(pixels[y1:y2, x1:x2]).save(root / tile.path, compress_level=3)

    jobs = [list(tiles) for _, tiles in groupby(outputs, lambda output: output.image_index)]
    for _ in map_images(write_image, jobs, dataset.images, "Writing images"):
        pass


def _write_yolo_labels(root: Path, dataset: Dataset, outputs: list[_OutputImage]) -> None:
    def format_lines(output: _OutputImage, class_ids: np.ndarray, boxes: np.ndarray) -> list[str]:
        values = np.hstack([(boxes[:, :2] + boxes[:, 2:4]) / 2, boxes[:, 2:4] - boxes[:, :2]])
        return [
            " ".join([str(int(class_id)), *(f"{value:.10f}" for value in row)])
            for class_id, row in zip(class_ids, (values / np.tile(output.size, 2)).tolist(), strict=True)
        ]

    for output in outputs:
        name, is_crowd = f"{output.split}/{output.stem}.txt", output.boxes[:, 6] > 0
        targets = output.boxes[~is_crowd]
        _write_lines(root / "labels" / name, format_lines(output, targets[:, 4], targets))
        if len(regions := np.vstack([output.regions, output.boxes[is_crowd, :4]])):
            _write_lines(
                root / REGION_DIRECTORY / name, format_lines(output, np.zeros(len(regions)), regions)
            )
    # Trainers require `val` and select a checkpoint on it, so it must never be the test split.
    directories = {"train": "images/train", "val": "images/train"}
    directories |= {output.split: f"images/{output.split}" for output in outputs}
    content = directories | {"nc": len(dataset.class_names), "names": dataset.class_names}
    _write_lines(root / "data.yaml", [yaml.safe_dump(content, allow_unicode=True, sort_keys=False).rstrip()])


def _write_coco_labels(root: Path, dataset: Dataset, outputs: list[_OutputImage]) -> None:
    def convert_to_xywh(x1: float, y1: float, x2: float, y2: float) -> list[float]:
        return [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)]

    categories = [{"id": index, "name": name} for index, name in enumerate(dataset.class_names, start=1)]
    documents: dict[str, dict[str, Any]] = {
        split: {"info": {}, "licenses": [], "categories": categories, "images": [], "annotations": []}
        for split in {output.split for output in outputs}
    }
    for image_id, output in enumerate(outputs, start=1):
        document, (width, height) = documents[output.split], output.size.tolist()
        file_name = output.stem + output.suffix
        document["images"].append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for *corners, class_id, difficult, crowd in output.boxes.tolist():
            bbox = convert_to_xywh(*corners)
            document["annotations"].append(
                {
                    "id": len(document["annotations"]) + 1,
                    "image_id": image_id,
                    "category_id": int(class_id) + 1,
                    "bbox": bbox,
                    "area": round(bbox[2] * bbox[3], 6),
                    "iscrowd": int(crowd),
                }
                | ({"difficult": 1} if difficult else {})
            )
        for corners in output.regions.tolist():
            region = {"image_id": image_id, "bbox": convert_to_xywh(*corners)}
            document.setdefault("ignored_regions", []).append(region)
    for split, document in documents.items():
        # ASCII, because pycocotools opens the file in the system's code page.
        _write_lines(root / "annotations" / f"instances_{split}.json", [json.dumps(document)])


def _write_subset_lists(root: Path, dataset: Dataset, outputs: list[_OutputImage]) -> None:
    for name, indices in dataset.subsets.items():
        members = set(indices.tolist())
        for split in ("val", "test"):
            paths = [
                output.path for output in outputs if output.split == split and output.image_index in members
            ]
            if paths:
                _write_lines(root / _format_list_name(split, name), paths)


def _format_list_name(split: str, subset: str) -> str:
    return f"{split}_{re.sub(r'[^\w -]', '_', subset)}.txt"


def _write_sources(root: Path, dataset: Dataset, outputs: list[_OutputImage]) -> None:
    """Write the source image of each file, and the origin of the file in it."""
    paths = dataset.images["image"].tolist()
    sources = [
        {"image": output.path, "source": paths[output.image_index], "origin": output.window[:2].tolist()}
        for output in outputs
    ]
    _write_lines(root / "sources.jsonl", [json.dumps(source, ensure_ascii=False) for source in sources])


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def _describe_differences(
    dataset: Dataset, label_format: LabelFormat, outputs: list[_OutputImage]
) -> list[str]:
    is_yolo, tile_size, protocol = (
        label_format == "yolo",
        dataset.settings.tile_size,
        dataset.settings.protocol,
    )
    difficult_count, crowd_count = (int(dataset.boxes[flag].sum()) for flag in ("difficult", "crowd"))
    decoded_count, region_count = sum(not output.is_copy for output in outputs), len(dataset.ignored_regions)
    omitted_count = len(dataset.images) - len({output.image_index for output in outputs})
    is_scored = (dataset.images["split"] == dataset.scored_split).to_numpy()
    undetected_subsets = ", ".join(
        f"{name} ({file})"
        for name, indices in dataset.subsets.items()
        if is_scored[indices].any()
        and infer_list_subset(file := _format_list_name(dataset.scored_split, name)) != name
    )
    notes = [
        decoded_count
        and f"Images saved as 8-bit RGB PNG, with the pixels that training reads: {decoded_count:,}. "
        "Read them without data.bands and data.value_range. They have no georeference.",
        tile_size
        and f"Each split is cut into tiles of {tile_size} px, and sources.jsonl has their origins. rsablate "
        "scores whole scenes, so scores on these tiles are not comparable with its runs.",
        is_yolo
        and difficult_count
        and f"Difficult boxes written as ordinary ones, because YOLO has no such flag: {difficult_count:,}. "
        "Scoring on this copy counts them; format=coco keeps the flag.",
        is_yolo
        and crowd_count
        and f"Crowd regions written as ignored regions, without their class: {crowd_count:,}. "
        "format=coco keeps them.",
        not is_yolo
        and difficult_count
        and f"Boxes with the key 'difficult', which other tools do not read: {difficult_count:,}.",
        (region_count or (is_yolo and crowd_count))
        and f"Ignored regions are in the {'directory' if is_yolo else 'key'} ignored_regions, which "
        "only rsablate reads. Other detectors treat them as background.",
        is_yolo
        and not (dataset.images["split"] == "val").any()
        and "There is no val split, so data.yaml gives the training images as val. Evaluate on test.",
        omitted_count
        and f"Test images omitted, because this dataset's runs are scored on val: {omitted_count:,}.",
        bool(undetected_subsets)
        and f"Subsets whose names are not read back: {undetected_subsets}. Give their files in data.subsets.",
        protocol and f"Score this copy with evaluation.protocol={protocol}, the dataset's official protocol.",
    ]
    return [note for note in notes if isinstance(note, str)]
