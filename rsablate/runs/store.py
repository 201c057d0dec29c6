"""The layout of `runs_dir`: one directory per run, named by its run id, and the records of studies.

A run directory holds the weights and the first evaluation. Each further evaluation of those weights is in
`evaluations/EVALUATION_ID`. A result id, `RUN_ID@EVALUATION_ID`, names one evaluation wherever it is stored,
and a run id alone names the first.
"""

import re
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rsablate.errors import UserError
from rsablate.files import PARTIAL_SUFFIX, compute_file_digest, hold_lock, read_json, write_json
from rsablate.output_directories import create_output_directory
from rsablate.runs.records import (
    DamagedRunError,
    ModifiedRecordError,
    make_damage_error,
    read_record,
    validate_file_name,
    write_record,
)
from rsablate.runs.result import RunResult, read_result_file
from rsablate.runs.study import Study

RESULT_NAME = "result.json"
EVALUATIONS_NAME = "evaluations"
EVALUATION_ID_LENGTH = 8
_VERIFIED_SUFFIXES = {".csv", ".json", ".npz", ".parquet", ".pt", ".yaml"}
_UNVERIFIED_NAMES = {RESULT_NAME, "checkpoint.pt", "failure.json"}
_RUN_ID = re.compile(r"[0-9a-f]{16}")
_RESULT_ID = re.compile(rf"(.+)@([0-9a-f]{{{EVALUATION_ID_LENGTH}}})")


def format_result_id(run_id: str, evaluation_id: str | None) -> str:
    """Return the id of one evaluation of a run. An `evaluation_id` of None names the first."""
    return f"{run_id}@{evaluation_id}" if evaluation_id else run_id


def parse_result_id(result_id: str) -> tuple[str, str | None]:
    """Return the arguments that `format_result_id` was given."""
    match = _RESULT_ID.fullmatch(result_id)
    return (match[1], match[2]) if match else (result_id, None)


def try_lock(path: Path) -> AbstractContextManager[bool]:
    """Return a context that yields whether this process acquired the lock at `path`, without waiting."""
    return hold_lock(path, blocking=False)


@dataclass(frozen=True)
class RunDirectory:
    """The files of the run at `path`, with those of one evaluation: by default the first."""

    path: Path
    evaluation_id: str | None = None

    @classmethod
    def from_path(cls, path: Path) -> "RunDirectory":
        """Return the directory for `path`: a run's directory, an evaluation's, or a file in either."""
        directory = path.parent if path.is_file() else path
        # The absolute path is needed for `run=.` inside an evaluation's directory.
        for candidate in (directory, directory.absolute()):
            run_path = candidate.parent.parent
            if candidate.parent.name == EVALUATIONS_NAME and (run_path / RESULT_NAME).is_file():
                return cls(run_path, candidate.name)
        return cls(directory)

    @property
    def result_id(self) -> str:
        return format_result_id(self.path.name, self.evaluation_id)

    @property
    def evaluation_path(self) -> Path:
        """The directory of this evaluation's files: `path`, unless another evaluation finished first."""
        if self.evaluation_id:
            with suppress(UserError, OSError):  # `read_result` raises it
                if (first := self.read_first_result()) and first.evaluation_id != self.evaluation_id:
                    return self.path / EVALUATIONS_NAME / self.evaluation_id
        return self.path

    @property
    def result_file(self) -> Path:
        return self.evaluation_path / RESULT_NAME

    @property
    def failure_file(self) -> Path:
        return self.evaluation_path / "failure.json"

    @property
    def running_file(self) -> Path:
        """Exists during an attempt, and remains if its process is stopped or dies."""
        return self.evaluation_path / ".running"

    @property
    def predictions_file(self) -> Path:
        return self.evaluation_path / "predictions.parquet"

    @property
    def ground_truth_file(self) -> Path:
        return self.evaluation_path / "truth.parquet"

    @property
    def diagnostics_file(self) -> Path:
        return self.evaluation_path / "diagnostics.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def curve_file(self) -> Path:
        return self.path / "curve.csv"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def weights_file(self) -> Path:
        return self.path / "weights.pt"

    @property
    def activations_file(self) -> Path:
        return self.path / "activations.npz"

    @property
    def code_path(self) -> Path:
        """The directory with the copy of the user code."""
        return self.path / "code"

    def read_first_result(self) -> RunResult | None:
        """Return the result of the run's first evaluation, or None if training has not finished."""
        result = read_result_file(self.path / RESULT_NAME)
        # A directory with any other name is a renamed copy.
        if result and _RUN_ID.fullmatch(self.path.name) and result.id != self.path.name:
            raise _make_misplaced_error(self.path / RESULT_NAME, result)
        return result

    def read_result(self) -> RunResult | None:
        """Return the result of this evaluation, or None if it is unfinished. See `read_record`."""
        # Not `result_file`: another evaluation may finish between resolving that path and reading it.
        first = self.read_first_result()
        if first is None or self.evaluation_id in (None, first.evaluation_id):
            return first
        result = read_result_file(self.result_file)
        if result and (result.id, result.evaluation_id) != (first.id, self.evaluation_id):
            raise _make_misplaced_error(self.result_file, result)
        return result

    def write_result(self, result: RunResult) -> None:
        """Write result.json, which marks this evaluation as finished. Write its other files first."""
        directory = self.evaluation_path
        digests = {
            path.name: compute_file_digest(path)
            for path in sorted(directory.glob("*"))
            if path.suffix in _VERIFIED_SUFFIXES and path.name not in _UNVERIFIED_NAMES and path.is_file()
        }
        # A further evaluation inherits the digests of the weights and of the other files of training.
        write_record(
            directory / RESULT_NAME, result.model_dump() | {"file_digests": result.file_digests | digests}
        )

    def verify_file(self, path: Path) -> Path:
        """Return `path`, a file of this run. Raise DamagedRunError if it has changed since the run finished.

        A missing file passes, and so does a file of a format-1 run, which has no digests.
        """
        expected_digest = (result := self.read_result()) and result.file_digests.get(path.name)
        if expected_digest and path.is_file() and compute_file_digest(path) != expected_digest:
            raise DamagedRunError(
                f"{path} is damaged or was modified: its digest is not the one in {RESULT_NAME}. "
                "Copy it again, or delete the run's directory and repeat its train command."
            )
        return path

    def is_finished(self) -> bool:
        """Return whether this evaluation is stored. A damaged one is not, so that a retry repairs it."""
        try:
            return self.read_result() is not None
        except DamagedRunError:
            return False

    def is_trained(self) -> bool:
        """Return whether the weights are stored, in which case an unfinished evaluation trains nothing."""
        return RunDirectory(self.path).is_finished()

    def read_failure_cause(self) -> str | None:
        """Return why the last attempt failed, or None. A failure of training applies to every evaluation."""
        try:
            cause = read_json(self.failure_file)["cause"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            cause = None
        return cause if cause and isinstance(cause, str) else f"{self.failure_file} cannot be read"

    def record_failure(self, cause: str) -> None:
        """Store `cause`, which prevents further attempts until `failure_file` is deleted."""
        write_json(self.failure_file, {"cause": cause})

    def mark_running(self, finished_epochs: int) -> None:
        """Record that an attempt is in progress and has trained `finished_epochs` epochs."""
        # The count is the file's size, which is read without opening it: Windows cannot delete an open file.
        with self.running_file.open("ab") as marker:
            marker.truncate(finished_epochs)

    def read_running_epochs(self) -> int | None:
        """Return the count of `mark_running`, or None if no attempt is in progress or was interrupted."""
        try:
            return self.running_file.stat().st_size
        except OSError:
            return None

    def prepare_attempt(self) -> None:
        """Create the directory, and delete partial files and the evaluations of weights to be replaced."""
        # A run copied from elsewhere may contain links, through which the attempt would write outside it.
        paths = [*self.path.glob("*"), self.evaluation_path, self.running_file]
        for path in chain(paths, self.code_path.rglob("*")):  # lazy: `code_path` may be one of the links
            is_written_through = path.is_dir() or path in (self.log_file, self.running_file)
            if path != self.path and path.is_symlink() and is_written_through:
                path.unlink()
        self.evaluation_path.mkdir(parents=True, exist_ok=True)
        for partial_file in list(self.path.rglob(f".*{PARTIAL_SUFFIX}")):
            partial_file.unlink()
        if not self.is_trained() and (self.path / EVALUATIONS_NAME).is_dir():
            shutil.rmtree(self.path / EVALUATIONS_NAME)

    def discard_progress(self) -> None:
        """Delete the files that a finished evaluation no longer needs."""
        for path in (self.checkpoint_file, self.running_file):
            path.unlink(missing_ok=True)

    def list_evaluations(self) -> list["RunDirectory"]:
        """Return the first evaluation, then each further one that has a result file."""
        paths = sorted(self.path.glob(f"{EVALUATIONS_NAME}/*/{RESULT_NAME}"))
        return [RunDirectory(self.path), *(RunDirectory(self.path, path.parent.name) for path in paths)]


def _make_misplaced_error(path: Path, result: RunResult) -> ModifiedRecordError:
    return ModifiedRecordError(
        f"{path} belongs to the run {format_result_id(result.id, result.evaluation_id)}, but its directory "
        "has another id as its name. Rename or delete the directory."
    )


@dataclass(frozen=True)
class RunStore:
    """The runs under `root`. Methods that take a result id also accept a run id."""

    root: Path

    def get_run_directory(self, result_id: str) -> RunDirectory:
        """Return the directory of `result_id`, which need not exist."""
        run_id, evaluation_id = parse_result_id(result_id)
        return RunDirectory(self.root / run_id, evaluation_id)

    def list_runs(self) -> list[RunDirectory]:
        """Return every run directory that has a result file, even a damaged one."""
        return [RunDirectory(path.parent) for path in sorted(self.root.glob(f"*/{RESULT_NAME}"))]

    def claim_run(self, result_id: str) -> AbstractContextManager[bool]:
        """Try to become the only process that writes a run. All its evaluations share the lock."""
        create_output_directory(self.root)
        return try_lock(self.root / ".locks" / parse_result_id(result_id)[0])

    def is_claimed(self, result_id: str) -> bool:
        """Return whether a process holds the run's claim."""
        try:
            with self.claim_run(result_id) as is_acquired:
                return not is_acquired
        except OSError:  # no process can claim it, and the next attempt reports the error
            return False

    def save_study(self, study: Study) -> None:
        """Record `study`, so that the report command can rebuild its table."""
        path = create_output_directory(self.root) / ".studies" / f"{study.name}.json"
        write_record(path, study.model_dump(mode="json"))

    def read_study(self, path: Path) -> Study:
        """Return the study in one of `list_study_files`. Raise UserError if it is invalid."""
        study = read_record(path, Study)
        try:
            # The name selects the report directory.
            if study is None or validate_file_name(study.name) != path.stem:
                raise ValueError("its name is not that of the file")
        except ValueError as error:
            raise make_damage_error(path, error) from error
        return study

    def list_study_files(self) -> list[Path]:
        """Return the files that `save_study` wrote."""
        return sorted(self.root.glob(".studies/*.json"))
