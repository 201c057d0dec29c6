"""Write a dataset's resolved split and labels in YOLO or COCO format."""

from collections.abc import Sequence
from typing import Any

from rsablate.config.command import run_command

USAGE = """\
Write a dataset as training reads it, in YOLO or COCO format, so that another detector trains on the same
images, split and labels.

  python -m rsablate.convert data=nwpu data.root=DIR format=coco out=nwpu-coco
  python -m rsablate.convert data=dota data.root=DIR data.tile_size=1024

  data      a dataset kind; its keys are the train command's
  format    yolo or coco
  out       a new or empty directory; converted/KIND-FORMAT-FINGERPRINT by default

The command states what the format cannot hold, and writes that to README.txt too.
"""


def convert(keys: dict[str, Any]) -> None:
    """Run the command with the composed conf/convert.yaml."""
    from pathlib import Path

    from rsablate.data.conversion import ConvertSettings, convert_dataset
    from rsablate.data.dataset import load_dataset
    from rsablate.progress import log_to_console

    settings = ConvertSettings.model_validate(keys)
    log_to_console()
    dataset = load_dataset(settings.data)
    default_out = f"converted/{dataset.name}-{settings.format}-{dataset.fingerprint[:8]}"
    out = Path(settings.out or default_out).expanduser()
    notes = convert_dataset(dataset, settings.format, out)
    print(*dataset.format_summary(), *notes, f"The dataset is in {out}", sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    run_command("convert", USAGE, convert, argv)


if __name__ == "__main__":
    main()
