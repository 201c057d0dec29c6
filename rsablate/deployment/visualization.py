"""Draw detections on their image, with a legend below it."""

import logging
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont

from rsablate.data.audit.report import CLASS_COLORS
from rsablate.data.images import Scene
from rsablate.data.readers.listing import BOX_COLUMNS
from rsablate.reporting.figures.style import find_chinese_font

log = logging.getLogger(__name__)

MAX_LONG_SIDE = 4096
MIN_LONG_SIDE = 512  # a smaller image is enlarged, so that its labels fit
ROWS_PER_STRIP = 128
FONT_SIZE, LINE_HEIGHT, TEXT_PADDING, LEGEND_SPACING = 13, 18, 2, 8
MAX_LABEL_COUNT = 300  # with more detections, boxes are drawn without labels
FIRST_CJK_CHARACTER = "\u2e80"


class DetectionVisualizer:
    """Assigns a color and a display name to each of `class_names`."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.colors = {
            name: tuple(round(255 * channel) for channel in CLASS_COLORS[index % len(CLASS_COLORS), :3])
            for index, name in enumerate(class_names)
        }
        self.display_names = {name: " ".join(name.split()) for name in class_names}
        cjk_names = [name for name in class_names if max(name, default="") >= FIRST_CJK_CHARACTER]
        font_families = find_chinese_font() if cjk_names else []
        if cjk_names and not font_families:
            log.warning("No Chinese font, such as Noto Sans CJK, is installed, so labels show class indices.")
            self.display_names |= {name: f"class {class_names.index(name)}" for name in cjk_names}
        font_path = findfont(FontProperties(family=font_families or ["DejaVu Sans"]))
        self.font = ImageFont.truetype(str(font_path), FONT_SIZE)

    def write_image(self, path: Path, scene: Scene, detections: pd.DataFrame) -> None:
        """Write `scene` (H, W, 3) to the JPEG file `path`, with `detections` sorted by descending score."""
        image = Image.fromarray(_resize_for_display(scene))
        boxes = detections[BOX_COLUMNS].to_numpy() * np.tile(np.divide(image.size, scene.shape[1::-1]), 2)
        canvas = ImageDraw.Draw(image)
        for box, name in reversed(list(zip(boxes.tolist(), detections["class_name"], strict=True))):
            canvas.rectangle(box, outline=self.colors[name], width=2)
        if len(detections) <= MAX_LABEL_COUNT:
            self._draw_box_labels(canvas, image.width, boxes, detections)
        self._append_legend(image, detections).save(path, "JPEG", quality=90, subsampling=0)

    def _draw_box_labels(
        self, canvas: ImageDraw.ImageDraw, image_width: int, boxes: np.ndarray, detections: pd.DataFrame
    ) -> None:
        """Draw a label above each box, unless it would cover another label or the center of a box."""
        occupied = 0.75 * boxes + 0.25 * boxes[:, [2, 3, 0, 1]]
        rows = zip(boxes.tolist(), detections["class_name"], detections["score"], strict=True)
        for (x1, y1, _, y2), name, score in rows:
            text = f"{self.display_names[name]} {score:.2f}"
            width = self._measure_label_width(text)
            left, top = max(0, min(x1, image_width - width)), y1 - LINE_HEIGHT if y1 >= LINE_HEIGHT else y2
            bounds = np.array([left, top, left + width, top + LINE_HEIGHT])
            if not ((occupied[:, :2] < bounds[2:]) & (occupied[:, 2:] > bounds[:2])).all(axis=1).any():
                occupied = np.vstack([occupied, bounds])
                self._draw_label(canvas, left, top, name, text)

    def _append_legend(self, image: Image.Image, detections: pd.DataFrame) -> Image.Image:
        """Return `image` extended downwards by the number of detections of each class."""
        labels, x, y = [], LEGEND_SPACING, image.height + LEGEND_SPACING
        for name, count in detections["class_name"].value_counts().items():
            text = f"{self.display_names[str(name)]}: {count:,}"
            width = self._measure_label_width(text)
            if x > LEGEND_SPACING and x + width > image.width:
                x, y = LEGEND_SPACING, y + LINE_HEIGHT + LEGEND_SPACING
            labels.append((x, y, str(name), text))
            x += round(width) + LEGEND_SPACING
        if not labels:
            return image
        extended = Image.new("RGB", (image.width, y + LINE_HEIGHT + LEGEND_SPACING), "white")
        extended.paste(image)
        for label in labels:
            self._draw_label(ImageDraw.Draw(extended), *label)
        return extended

    def _draw_label(self, canvas: ImageDraw.ImageDraw, left: float, top: float, name: str, text: str) -> None:
        color = self.colors[name]
        canvas.rectangle((left, top, left + self._measure_label_width(text), top + LINE_HEIGHT), color)
        text_color = "black" if np.dot(color, (0.3, 0.59, 0.11)) > 135 else "white"  # by luma
        canvas.text((left + TEXT_PADDING, top + LINE_HEIGHT / 2), text, text_color, self.font, anchor="lm")

    def _measure_label_width(self, text: str) -> float:
        return self.font.getlength(text) + 2 * TEXT_PADDING


def _resize_for_display(scene: Scene) -> np.ndarray:
    """Clamp the long side to [MIN_LONG_SIDE, MAX_LONG_SIDE]. A large scene is read in strips."""
    height, width = scene.shape[:2]
    scale = min(max(height, width, MIN_LONG_SIDE), MAX_LONG_SIDE) / max(height, width)
    new_height, new_width = (max(1, round(side * scale)) for side in (height, width))
    if scale >= 1:
        return cv2.resize(scene[:], (new_width, new_height))
    resized = np.empty((new_height, new_width, 3), np.uint8)
    for top in range(0, new_height, ROWS_PER_STRIP):
        strip = resized[top : top + ROWS_PER_STRIP]
        start, stop = (round(row * height / new_height) for row in (top, top + len(strip)))
        strip[:] = cv2.resize(scene[start:stop], (new_width, len(strip)), interpolation=cv2.INTER_AREA)
    return resized
