"""Datasets for benchmarks, made from one in YOLO layout, which is left as it is.

python -m benchmarks.datasets SOURCE TARGET    copies the training part alone, for tuning
"""

import shutil
import sys
from itertools import cycle, islice, product
from pathlib import Path

import yaml

# DIOR's densest image has 596 boxes.
DENSE_LABELS = "".join(
    f"0 {(column + 0.5) / 30:.4f} {(row + 0.5) / 20:.4f} 0.025 0.035\n"
    for column, row in product(range(30), range(20))
)


def copy_dataset(source: Path, target: Path) -> Path:
    """Ultralytics writes beside the labels, so nobody is given the original."""
    for file in source.rglob("*"):
        copy = target / file.relative_to(source)
        if file.is_file() and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return target


def copy_training_split(source: Path, target: Path) -> Path:
    """Without the validation images, so that tuning cannot see them. `data.split=random` divides it."""
    for kind in ("images", "labels"):
        copy_dataset(source / kind / "train", target / kind)
    names = yaml.safe_load((source / "data.yaml").read_bytes())["names"]
    (target / "data.yaml").write_text(yaml.safe_dump({"names": names}), encoding="utf-8")
    return target


def make_large_dataset(copy: Path, target: Path, images: int, dense_every: int) -> Path:
    """A working copy's training images, repeated to this number. Every `dense_every`-th has 600 boxes."""
    if (target / "data.yaml").exists():
        return target
    shutil.rmtree(target, ignore_errors=True)
    for kind in ("images", "labels"):
        copy_dataset(copy / kind / "val", target / kind / "val")
        (target / kind / "train").mkdir()
    for number, image in enumerate(islice(cycle(sorted(copy.glob("images/train/*"))), images)):
        (target / f"images/train/{number:06}{image.suffix}").hardlink_to(image)
        labels = (copy / f"labels/train/{image.stem}.txt").read_text(encoding="utf-8")
        (target / f"labels/train/{number:06}.txt").write_text(
            labels if number % dense_every else DENSE_LABELS, encoding="utf-8"
        )
    shutil.copyfile(copy / "data.yaml", target / "data.yaml")
    return target


if __name__ == "__main__":
    copy_training_split(Path(sys.argv[1]), Path(sys.argv[2]))
