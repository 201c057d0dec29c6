"""Write a stored run's detector as ONNX."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from rsablate.config.command import run_command
from rsablate.config_directories import get_config_directories
from rsablate.errors import make_missing_extra_error

USAGE = """\
Write a stored run's detector as ONNX: fused, with decoded boxes, its class names and any batch size.
The file is written only if ONNX Runtime agrees with torch.

  python -m rsablate.export run=runs/ID
  python -m rsablate.export run=runs/ID out=ships.onnx image_size=1024

  run           a run directory; run=runs, or a report directory, lists those to choose from
  out           an .onnx file or a directory; model.onnx in the run directory by default
  image_size    the side of the input; the run's by default

An earlier model is kept: another size is named model-SIZE.onnx, and a replaced file moves to backup-N.
A run with a module of your own needs its --config-dir.
"""


def export(keys: dict[str, Any]) -> None:
    """Run the command with the composed conf/export.yaml."""
    from rsablate.deployment.settings import ExportSettings
    from rsablate.runs.lookup import find_finished_run

    settings = ExportSettings.from_config(keys)
    run_directory, result = find_finished_run(settings.run)
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise make_missing_extra_error("export", "export")
    image_size = settings.image_size or result.settings["image_size"]
    path = settings.out or run_directory.evaluation_path
    if path.suffix.lower() != ".onnx":
        is_other_size = image_size != result.settings["image_size"] and (path / "model.onnx").exists()
        path /= f"model-{image_size}.onnx" if is_other_size else "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)

    from rsablate.backups import BackupWriter
    from rsablate.deployment.onnx_export import export_run
    from rsablate.progress import log_to_console
    from rsablate.runs.load import open_run

    log_to_console()
    run = open_run(run_directory.evaluation_path, get_config_directories())
    model, errors = export_run(run, image_size)
    writer = BackupWriter(path.parent)
    with writer.write(path) as partial_path:
        partial_path.write_bytes(model)
    print(
        f"ONNX Runtime is within {errors} of torch.",
        *writer.format_notes(),
        f"The model is in {path}",
        sep="\n",
    )


def main(argv: Sequence[str] | None = None) -> None:
    run_command("export", USAGE, export, argv)


if __name__ == "__main__":
    main()
