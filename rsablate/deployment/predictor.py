"""Run a stored run's detector on new imagery."""

import logging
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from rich.progress import Progress

from rsablate.config_directories import get_config_directories
from rsablate.data.images import Scene, describe_conversion, open_scene, read_header
from rsablate.data.problems import BrokenFileError
from rsablate.data.settings import DataSettings
from rsablate.deployment.geojson import format_geojson
from rsablate.deployment.outputs import OutputPaths, PredictionResult
from rsablate.deployment.settings import PredictOptions
from rsablate.deployment.sources import (
    ProgressCallback,
    create_scene_views,
    find_images,
    resolve_window_size,
)
from rsablate.deployment.visualization import DetectionVisualizer
from rsablate.errors import UserError
from rsablate.evaluation.detection import detect_objects
from rsablate.evaluation.inference import Inference
from rsablate.progress import console
from rsablate.runs.load import open_run
from rsablate.training.hardware import find_device

log = logging.getLogger(__name__)

# A lower bound on max_detections per window: new imagery may be denser than the run's scored split.
MIN_DETECTION_LIMIT = 1000

AnyPath = str | PathLike[str]


class Predictor:
    """Detect objects with a stored run: `Predictor("runs/ID")("scene.tif")`.

    Args:
        run: the directory of a finished run.
        config_dir: the directory of the user's modules, if the run has any.
        options: keys of the predict command: `confidence`, `window`, `overlap`, `data`, `pictures`,
            `batch_size`, `device` and `threads`. `threads` applies to all of torch in this process.
    """

    def __init__(self, run: AnyPath, config_dir: AnyPath | None = None, **options: Any) -> None:
        self.options = PredictOptions.model_validate(options)
        device = find_device(self.options.device)
        if self.options.threads:
            torch.set_num_threads(self.options.threads)
        directories = [Path(config_dir).expanduser().resolve()] if config_dir else get_config_directories()
        self.run = open_run(Path(run), directories)
        self.inference = Inference(self.run.detector.to(device), "fp32")
        self.confidence = self.run.confidence if self.options.confidence is None else self.options.confidence
        max_detections = max(MIN_DETECTION_LIMIT, self.run.result.protocol["max_detections"])
        self.evaluation = self.run.evaluation.model_copy(
            update={"min_score": self.confidence, "max_detections": max_detections}
        )
        overrides = [*self.options.data.items(), ("tile_overlap", self.options.overlap)]
        self.data = DataSettings.model_validate(
            self.run.data.model_dump() | {key: value for key, value in overrides if value is not None}
        )

    def __call__(self, source: AnyPath | np.ndarray, out: AnyPath | None = None) -> pd.DataFrame:
        """Detect the objects in `source`.

        Args:
            source: an image file, a directory that is searched recursively, or (H, W, 3) uint8 RGB pixels.
            out: a directory for the CSV, visualizations and GeoJSON. `source` must then be a path.

        Returns:
            One row per detection, by image and descending score: image, class_name, score, x1, y1, x2, y2.
        """
        if not isinstance(source, np.ndarray):
            return self.predict(source, out).detections
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise UserError(
                f"source must be a non-empty uint8 RGB array of shape (H, W, 3), got {source.dtype} "
                f"{source.shape}."
            )
        if out:
            raise UserError(f"out={out} requires a path as source, got an array.")
        return self._detect_in_scene(source, "", lambda fraction: None)

    def predict(self, source: AnyPath, out: AnyPath | None = None) -> PredictionResult:
        """As `__call__` on a path, but also return the errors and window sizes of the images.

        An unreadable image is skipped. UserError is raised if no image can be read.
        """
        source = Path(source).expanduser()
        image_paths = find_images(source)
        output_paths = OutputPaths(Path(out).expanduser(), source) if out else None
        visualizer = DetectionVisualizer(self.run.class_names) if out and self.options.pictures else None
        result = PredictionResult(self.confidence, output_paths)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            on_progress = partial(progress.advance, progress.add_task("Predicting", total=len(image_paths)))
            try:
                for name, path in image_paths.items():
                    self._predict_file(name, path, result, visualizer, on_progress)
            except KeyboardInterrupt:
                log.warning("Stopped after %d of %d images.", len(result.image_detections), len(image_paths))
                raise
            finally:
                result.write_csv()
        if not result.image_detections:
            raise UserError(f"No image of source={source} could be read. {result.errors[0]}")
        return result

    def _predict_file(
        self,
        name: str,
        path: Path,
        result: PredictionResult,
        visualizer: DetectionVisualizer | None,
        on_progress: ProgressCallback,
    ) -> None:
        """Add one image to `result`, and write its files."""
        try:
            header = read_header(path)
            scene = open_scene(path, self.data.bands, self.data.value_range)
            detections = self._detect_in_scene(scene, name, on_progress)
        except (BrokenFileError, OSError) as error:
            result.add_error(f"{path} is skipped: {error}")
            return
        result.image_detections.append(detections)
        window_size = self._resolve_window_size(scene)
        if window_size and window_size < max(scene.shape[:2]):
            result.window_sizes.append(window_size)
        if header.raster:  # reported because wrong bands or a wrong value_range lose objects without an error
            result.conversions[
                describe_conversion(header.raster, self.data.bands, self.data.value_range)
            ] += 1
        if output_paths := result.output_paths:
            try:
                if visualizer:
                    with output_paths.writer.write(output_paths.get_visualization_path(name)) as partial_path:
                        visualizer.write_image(partial_path, scene, detections)
                if header.uses_gdal and (geojson := format_geojson(path, detections)):
                    output_paths.writer.write_text(output_paths.get_geojson_path(name), geojson)
                    result.geojson_count += 1
            except OSError as error:
                result.add_error(f"{path} is in the table, but not all its files were written: {error}")

    def _resolve_window_size(self, scene: Scene) -> int | None:
        return resolve_window_size(self.options.window, self.run.result, max(scene.shape[:2]))

    def _detect_in_scene(self, scene: Scene, name: str, on_progress: ProgressCallback) -> pd.DataFrame:
        window_size = self._resolve_window_size(scene)
        views = create_scene_views(
            scene, window_size, self.data.tile_overlap, self.run.image_size, on_progress
        )
        detections = detect_objects(
            self.inference,
            views,
            self.evaluation,
            self.options.batch_size,
            image_names=[name],
            class_names=self.run.class_names,
        )
        return detections.sort_values("score", ascending=False, kind="stable", ignore_index=True)
