"""Open a finished run: its result, and its detector with the trained weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from rsablate.assembly.detector import assemble_detector
from rsablate.config_directories import extend_import_path
from rsablate.data.settings import DataSettings
from rsablate.errors import UserError
from rsablate.evaluation.settings import EvaluationSettings
from rsablate.models.detector import Detector
from rsablate.models.migration import migrate_weights
from rsablate.runs.code_identity import hash_inference_code
from rsablate.runs.lookup import find_finished_run
from rsablate.runs.result import DamagedRunError, RunResult
from rsablate.runs.store import RESULT_NAME, RunDirectory
from rsablate.targets import find_targets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedRun:
    """A finished run with one of its evaluations."""

    directory: RunDirectory
    result: RunResult
    detector: Detector  # in eval mode, on the CPU, not fused
    inference_code: str | None  # digest of the code that built `detector`; None if it cannot be hashed

    @property
    def has_changed_code(self) -> bool:
        """Whether `detector` was built by other code than in training. Format 1 has no digest to compare."""
        return self.result.provenance.inference_code not in (None, self.inference_code)

    @property
    def class_names(self) -> list[str]:
        return self.result.class_names

    @property
    def image_size(self) -> int:
        return self.result.settings["image_size"]

    @property
    def confidence(self) -> float:
        """The confidence threshold at which the run's precision and recall were measured."""
        return float(self.result.metrics["confidence"] or 0)

    @property
    def data(self) -> DataSettings:
        """The data settings, without `root` and `annotations`, which are not stored."""
        return DataSettings.model_validate(self.result.settings["data"])

    @property
    def evaluation(self) -> EvaluationSettings:
        return EvaluationSettings.model_validate(self.result.settings["evaluation"])


def open_run(path: Path, config_directories: Sequence[Path] = ()) -> TrainedRun:
    """Build a finished run's detector and load its weights.

    The stored settings are untrusted. They can instantiate only built-in modules, the module classes of
    torch.nn, torchvision and timm, and classes defined in `config_directories` or the working directory.
    Code that is stored with a run is not trusted through the working directory.

    Args:
        path: The directory of the run or of one of its evaluations, or a file in it.
        config_directories: The user's --config-dir directories. They are added to `sys.path`.
    """
    extend_import_path(config_directories)
    directory, result = find_finished_run(path)
    # With `run=.`, the files in the working directory are the sender's.
    trusted_directories = [
        path for path in (*config_directories, Path.cwd()) if path.resolve() != directory.path.resolve()
    ]
    try:
        settings = result.settings | {"seed": result.seed}
        for target in find_targets(settings):
            _reject_bundled_target(target, directory, trusted_directories)
        detector = assemble_detector(settings, result.num_classes, trusted_directories)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise DamagedRunError(f"{directory.result_file} is damaged: {error!r}") from error
    except UserError as error:
        raise UserError(
            f"{directory.path}: {str(error).rstrip('.')}. If the run uses a module of your own, "
            f"pass its directory as you did for training: --config-dir DIR.{_describe_code_copy(directory)}"
        ) from error
    load_stored_weights(detector, directory)
    try:
        inference_code = hash_inference_code(result.settings)
    except UserError:  # a format-1 run may use an import that cannot be hashed
        inference_code = None
    run = TrainedRun(directory, result, detector.eval(), inference_code)
    if run.has_changed_code:  # an edited `forward` loads the weights but alters the outputs
        log.warning(
            "Your modules or rsablate's models have changed since %s was trained. "
            "Its weights fit, but the results may differ from its scores.%s",
            directory.path,
            _describe_code_copy(directory),
        )
    return run


def _reject_bundled_target(target: str, directory: RunDirectory, trusted_directories: Sequence[Path]) -> None:
    """Raise UserError if `target` is in a stored run, or in a package that contains the run `directory`.

    Python imports any subdirectory of the working directory as a namespace package, so a received run
    could otherwise select its own files, as in `runs.RUN_ID.code.payload.Gate`. Nothing is imported here.
    """
    package, *submodules = target.split(".")
    if not package.isidentifier() or package == "__main__" or not (spec := find_spec(package)):
        return
    # Both forms, because either the run or the package may be reached through a link.
    run_paths = (directory.path.absolute(), directory.path.resolve())
    for location in map(Path, spec.submodule_search_locations or []):
        parents = (location.joinpath(*submodules[:count]) for count in range(len(submodules)))
        if any((parent / RESULT_NAME).is_file() for parent in parents):
            raise UserError(f"`_target_: {target}` is in the directory of a stored run, and is not executed.")
        contains_run = any(
            path.is_relative_to(root) for path in run_paths for root in (location, location.resolve())
        )
        is_named = location.resolve() in {path.resolve() for path in trusted_directories} - {Path.cwd()}
        if contains_run and not is_named and package != "rsablate":
            raise UserError(
                f"`_target_: {target}` is in {location}, which contains the run, and is not executed. "
                f"If you trust that package, pass --config-dir {location}"
            )


def load_stored_weights(detector: Detector, directory: RunDirectory) -> None:
    """Load the weights.pt of `directory`, in any run format, into `detector`."""
    path = directory.verify_file(directory.weights_file)
    try:
        weights = migrate_weights(
            torch.load(path, map_location="cpu", weights_only=True), detector.state_dict()
        )
    # A damaged pickle can raise almost anything, and torch's own message advises an unsafe way to load it.
    except Exception as error:
        raise DamagedRunError(
            f"{path} {'cannot be read' if path.exists() else 'is missing'}. Copy it again, or delete the "
            "run's directory and repeat its train command."
        ) from error
    try:
        detector.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"{path} does not fit the network that the current code builds. "
            "Restore the module that it was trained with, or train again. "
            f"{str(error).splitlines()[-1].strip()[:300]}{_describe_code_copy(directory)}"
        ) from error


def _describe_code_copy(directory: RunDirectory) -> str:
    if not directory.code_path.is_dir():
        return ""
    return (
        " The run has a copy of the code that it was trained with, which executes only if you name it. "
        f"If you trust the run, pass --config-dir {directory.code_path}"
    )
