"""Check the installation and the device, and print what a bug report needs."""

import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from rsablate.config.command import run_command

USAGE = """\
Check the installation and the device with a few training steps on generated
scenes. Paste the output into a bug report; it holds no user or host name.

  python -m rsablate.doctor
  python -m rsablate.doctor preset=scs_yolo batch_size=8 precision=fp16

It takes the keys of the train command. image_size is 640 on a GPU and 320 on a
CPU by default. The exit status is 1 if a check finds a problem.
"""

PACKAGES = (
    *("torch", "torchvision", "lightning", "torchmetrics", "hydra-core", "omegaconf"),
    *("numpy", "pandas", "opencv-python-headless", "faster-coco-eval", "rasterio", "timm"),
)
OPTIONAL_PACKAGES = ("onnxruntime", "wandb", "submitit", "ray")
LABEL_WIDTH = 15
PROBLEM_FOUND = 1


def run_doctor(config: dict[str, Any]) -> int:
    """Print each result as soon as it is known, so a crash leaves the earlier ones. Returns the status."""
    from rsablate.config.settings import Settings

    is_default_size = config["image_size"] is None
    settings = Settings.model_validate(config | {"image_size": 640} if is_default_size else config)
    _print_line("rsablate", _get_version("rsablate"))
    _print_line("Python", f"{platform.python_version()} on {platform.platform()}")
    _print_line("Packages", "\n".join(f"{name} {_get_version(name)}" for name in PACKAGES))
    _print_line("Extras", "\n".join(f"{name} {_get_version(name)}" for name in OPTIONAL_PACKAGES))

    from rsablate.runs.diagnostics import run_diagnostics

    has_problem = False
    for label, text, is_problem in run_diagnostics(settings, is_default_size=is_default_size):
        _print_line(label, f"PROBLEM: {text}" if is_problem else text)
        has_problem |= is_problem
    print("\nSee the lines marked PROBLEM." if has_problem else "\nNo problem found.")
    return PROBLEM_FOUND if has_problem else 0


def _get_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _print_line(label: str, text: str) -> None:
    print(label.ljust(LABEL_WIDTH) + text.replace("\n", "\n" + " " * LABEL_WIDTH), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    run_command("doctor", USAGE, run_doctor, argv)


if __name__ == "__main__":
    main()
