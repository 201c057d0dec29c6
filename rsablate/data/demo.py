"""The demo dataset: synthetic overhead scenes, generated once into the cache directory in YOLO layout."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

from rsablate.data.cache import build_cached_path
from rsablate.files import get_cache_directory, write_text

# Increment when the scenes change.
DEMO_VERSION = 1
SCENE_COUNTS = {"train": 320, "val": 64}
SCENE_SIDE = 192
Color = tuple[int, int, int]


@dataclass(frozen=True)
class ObjectTemplate:
    """An object as filled polygons in [-1, 1], heading along x. The first defines its box and shadow."""

    polygons: list[tuple[np.ndarray, Color]]
    length_range: tuple[float, float]  # in pixels


def _make_symmetric_polygon(*upper_half: tuple[float, float]) -> np.ndarray:
    vertices = np.array(upper_half)
    return np.vstack([vertices, vertices[::-1] * [1, -1]])


def _make_rectangle(half_width: float, half_height: float) -> np.ndarray:
    return _make_symmetric_polygon((-half_width, half_height), (half_width, half_height))


def _make_circle(radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


_AIRFRAME = _make_symmetric_polygon(
    (1, 0.06), (0.8, 0.18), (0.35, 0.18), (-0.1, 0.95), (-0.35, 0.95), (-0.2, 0.18), (-0.65, 0.14), (-1, 0.45)
)
TEMPLATES = {
    "airplane": ObjectTemplate([(_AIRFRAME, (240, 240, 245))], (28, 42)),
    "storage tank": ObjectTemplate(
        [(_make_circle(1), (225, 215, 185)), (_make_circle(0.55), (70, 65, 60))], (22, 32)
    ),
    "ship": ObjectTemplate(
        [
            (_make_symmetric_polygon((1, 0), (0.5, 0.42), (-1, 0.42)), (200, 55, 45)),
            (_make_rectangle(0.3, 0.2) - [0.4, 0], (235, 235, 235)),
        ],
        (30, 44),
    ),
    "tennis court": ObjectTemplate(
        [
            (_make_rectangle(1, 0.6), (235, 235, 235)),
            (_make_rectangle(0.9, 0.5), (45, 95, 200)),
            (_make_rectangle(0.04, 0.5), (235, 235, 235)),
        ],
        (26, 36),
    ),
}
CLASS_NAMES = list(TEMPLATES)
TERRAIN_COLORS = np.array([(88, 108, 68), (128, 116, 88), (104, 104, 106), (62, 88, 92), (112, 120, 80)])
ROAD_COLORS = np.array([(140, 140, 138)])
ROOF_COLORS = np.array([(150, 145, 140), (140, 105, 85), (80, 80, 85)])
TREE_COLORS = np.array([(42, 72, 40)])
SHADOW_COLOR = np.array([35, 38, 35])


def get_demo_root() -> Path:
    """Return the demo dataset's directory, generating the dataset on first use."""
    root = get_cache_directory() / f"demo-{DEMO_VERSION}"
    return build_cached_path(root, lambda path: write_scenes(path, SCENE_COUNTS))


def write_scenes(root: Path, scene_counts: dict[str, int]) -> None:
    """Write a YOLO dataset to `root` with `scene_counts[split]` scenes per split."""
    for split_index, (split, scene_count) in enumerate(scene_counts.items()):
        for scene_index in range(scene_count):
            _write_scene(root, split, scene_index, np.random.default_rng([split_index, scene_index]))
    directories = {split: f"images/{split}" for split in scene_counts}
    write_text(root / "data.yaml", yaml.safe_dump({**directories, "names": CLASS_NAMES}))


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw clusters of small objects on a background of fields, roads, roofs and trees.

    Returns:
        (SCENE_SIDE, SCENE_SIDE, 3) uint8 RGB pixels, (M, 4) xyxy boxes and (M,) class ids.
    """
    scene = _draw_background(rng)
    boxes: list[np.ndarray] = []
    labels = []
    for label in rng.integers(len(TEMPLATES), size=rng.integers(2, 5)):
        template = TEMPLATES[CLASS_NAMES[label]]
        cluster_center = rng.uniform(0.15, 0.85, 2) * SCENE_SIDE
        heading = rng.uniform(0, 2 * np.pi)
        length = rng.uniform(*template.length_range)
        for _ in range(rng.integers(3, 9)):
            position = cluster_center + rng.normal(0, 0.8 * length, 2)
            transform = _make_rotation_matrix(heading + rng.normal(0, 0.15)) * length / 2
            outline = template.polygons[0][0] @ transform + position
            box = np.concatenate([outline.min(0), outline.max(0)])
            is_disjoint = all((box[:2] > other[2:]).any() or (box[2:] < other[:2]).any() for other in boxes)
            if is_disjoint and box.min() > 0 and box.max() < SCENE_SIDE:
                _fill_polygon(scene, outline + 2, SHADOW_COLOR)
                for polygon, color in template.polygons:
                    _fill_polygon(
                        scene, polygon @ transform + position, np.array(color) * rng.uniform(0.85, 1.05)
                    )
                boxes.append(box)
                labels.append(label)
    noisy = scene + rng.normal(0, 4, (SCENE_SIDE, SCENE_SIDE, 1))
    return noisy.clip(0, 255).astype(np.uint8), np.reshape(boxes, (-1, 4)), np.array(labels)


def _write_scene(root: Path, split: str, scene_index: int, rng: np.random.Generator) -> None:
    pixels, boxes, labels = draw_scene(rng)
    image_path = root / "images" / split / f"{scene_index:03}.png"
    label_path = root / "labels" / split / f"{scene_index:03}.txt"
    for path in (image_path, label_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(image_path, compress_level=1)
    cxcywh = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / SCENE_SIDE
    np.savetxt(label_path, np.column_stack([labels, cxcywh]), fmt=["%d"] + ["%.6f"] * 4)


def _draw_background(rng: np.random.Generator) -> np.ndarray:
    patches = TERRAIN_COLORS[rng.integers(len(TERRAIN_COLORS), size=(3, 3))].astype(np.uint8)
    scene = cv2.resize(patches, (SCENE_SIDE, SCENE_SIDE), interpolation=cv2.INTER_CUBIC)
    rotation = _make_rotation_matrix(rng.uniform(0, np.pi))

    def scatter_polygons(
        count: int | np.integer, polygon: np.ndarray, size_range: tuple[float, float], colors: np.ndarray
    ) -> None:
        for _ in range(count):
            outline = polygon * rng.uniform(*size_range, 2) @ rotation + rng.uniform(0, SCENE_SIDE, 2)
            _fill_polygon(scene, outline, rng.choice(colors) * rng.uniform(0.8, 1.2))

    scatter_polygons(5, _make_rectangle(1, 1), (15, 50), TERRAIN_COLORS)
    for road in (_make_rectangle(60, 1), _make_rectangle(1, 60)):
        scatter_polygons(rng.integers(3), road, (2, 4), ROAD_COLORS)
    scatter_polygons(rng.integers(4, 14), _make_rectangle(1, 1), (3, 9), ROOF_COLORS)
    scatter_polygons(rng.integers(5, 30), _make_circle(1), (2, 5), TREE_COLORS)
    return scene


def _make_rotation_matrix(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def _fill_polygon(scene: np.ndarray, polygon: np.ndarray, color: np.ndarray) -> None:
    # OpenCV puts pixel centers at integers; `shift=4` selects 4 fractional bits.
    fixed_point = np.rint((polygon - 0.5) * 16).astype(np.int32)
    cv2.fillPoly(scene, [fixed_point], color.tolist(), cv2.LINE_AA, shift=4)
