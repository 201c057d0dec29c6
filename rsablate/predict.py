"""Detect objects in an image, a directory or a large scene with a stored run."""

from collections.abc import Sequence
from typing import Any

from rsablate.config.command import run_command

USAGE = """\
Detect objects with a stored run. Writes a CSV, images with boxes, and GeoJSON for a GeoTIFF.

  python -m rsablate.predict run=runs/ID source=photos out=detections
  python -m rsablate.predict run=runs/ID source=scene.tif window=1024 confidence=0.4

  run           a run directory; run=runs, or a report directory, lists those to choose from
  source        an image, a large scene, or a directory, which is searched recursively
  out           predictions/ID by default; earlier results are kept
  confidence    the lowest score kept; by default that of the run's precision and recall
  window        auto tiles large scenes so that objects are as large as in training;
                whole never tiles; a number is the side in the source's pixels
  overlap       the minimum fraction by which windows overlap; the run's by default
  data.bands, data.value_range    for 16-bit and multi-band images; the run's by default
  pictures=false, device=cpu, batch_size=4, threads=2

A run with a module of your own needs its --config-dir. The exit status is 1 if an image was skipped.
"""


def predict(keys: dict[str, Any]) -> int:
    """Run the command with the composed conf/predict.yaml, and return the exit status."""
    from rsablate.deployment.settings import PredictSettings
    from rsablate.deployment.sources import find_images
    from rsablate.runs.lookup import find_finished_run

    settings = PredictSettings.from_config(keys)
    run_directory, result = find_finished_run(settings.run)
    find_images(settings.source)  # rejects an invalid source before torch is imported

    from rsablate.deployment.predictor import Predictor
    from rsablate.progress import log_to_console

    log_to_console()
    predictor = Predictor(run_directory.evaluation_path, **settings.predictor_options)
    out = f"predictions/{result.id}"
    if run_directory.evaluation_path != run_directory.path:
        out += f"-{run_directory.evaluation_path.name}"
    prediction = predictor.predict(settings.source, settings.out or out)
    print(prediction.format_summary())
    return int(bool(prediction.errors))


def main(argv: Sequence[str] | None = None) -> None:
    run_command("predict", USAGE, predict, argv)


if __name__ == "__main__":
    main()
