"""The output directory of a report, and its manifest.json."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from rsablate.errors import UserError
from rsablate.files import compute_digest, compute_file_digest, hold_lock, write_atomically
from rsablate.output_directories import create_output_directory
from rsablate.reporting.analysis import Analysis
from rsablate.runs.records import read_record, write_record
from rsablate.runs.store import format_result_id, parse_result_id
from rsablate.runs.study import Row

MANIFEST_NAME = "manifest.json"
_EDITED_INFIX = ".edited"


class Manifest(BaseModel):
    """The inputs of a report and the files written from them. The field names are a stored format."""

    format: int = 1
    command: str
    sweep: str | None
    axes: list[str]
    metric: str
    runs: list[str]  # ids of the runs in the tables
    rows: list[dict[str, Any]]
    score_digests: list[str] = []  # one for each result in the tables
    files: dict[str, int] = {}  # size in bytes, by path relative to the report directory
    file_digests: dict[str, str] = {}  # SHA-256 of the same files; empty in manifests of rsablate 0.1.0
    table_inputs: str | None = None  # digest of the tables' inputs; None forces a rewrite
    figure_inputs: str | None = None  # the same for the figures
    figure_result_count: int | None = None  # the number of results that the figures show
    captions: dict[str, str] = {}  # by the relative path of each PNG file
    notes: list[str] = []  # why figures are missing

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if not self.get_study_rows():
            raise ValueError("it has no rows")
        return self

    def get_study_rows(self) -> list[Row]:
        """Return `rows` as a study records them, with result ids."""
        rows = []
        for entry in self.rows:
            run_ids, evaluation_id = Row.model_validate(entry).runs, entry.get("evaluation_id")
            result_ids = {seed: format_result_id(run_id, evaluation_id) for seed, run_id in run_ids.items()}
            rows.append(Row.model_validate(entry | {"runs": result_ids}))
        return rows

    def contains_results_of(self, other: "Manifest") -> bool:
        """Return whether every run in the tables of `other` is in these tables, with the same scores."""
        return set(other.runs) <= set(self.runs) and set(other.score_digests) <= set(self.score_digests)


def build_manifest(analysis: Analysis) -> Manifest:
    """Return the manifest of `analysis`, without files or input digests."""
    rows = [
        {
            "label": variant.label,
            "values": variant.row.values,
            "baseline": variant is group.baseline,
            **_split_result_ids(variant.row),
            "missing": [asdict(missing) for missing in variant.missing],
        }
        for group in analysis.groups
        for variant in group.variants
    ]
    study = analysis.study
    return Manifest(
        command=study.command,
        sweep=study.sweep,
        axes=study.axes,
        metric=analysis.metric,
        runs=list(dict.fromkeys(run.id for run in analysis.runs)),
        rows=rows,
        score_digests=[compute_digest([run.id, run.metrics, run.per_class])[:16] for run in analysis.runs],
    )


def _split_result_ids(row: Row) -> dict[str, Any]:
    """Return the row's run ids, which are directory names, and the evaluation id that its seeds share."""
    parsed_ids = {seed: parse_result_id(result_id) for seed, result_id in row.runs.items()}
    return {
        "runs": {seed: run_id for seed, (run_id, _) in parsed_ids.items()},
        "evaluation_id": next((evaluation_id for _, evaluation_id in parsed_ids.values()), None),
    }


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in `directory`, or None if it is missing or invalid."""
    try:
        return read_record(directory / MANIFEST_NAME, Manifest)
    except (UserError, OSError):
        return None


def list_edited_files(directory: Path) -> list[Path]:
    """Return the files in which `ReportDirectory` has kept a user's edits."""
    return sorted(directory.rglob(f"*{_EDITED_INFIX}*.*"))


def is_figure(name: str) -> bool:
    """Return whether `name`, a path relative to a report directory, is that of a figure."""
    return "/" in name


@dataclass
class ReportDirectory:
    """Writes a report's files, and renames a file that the user has edited instead of replacing it.

    Errors are collected, because Word and Excel lock the files they open.
    """

    path: Path
    retry_hint: str = "run python -m rsablate.report"
    manifest: Manifest | None = None  # as found by `acquire_lock`
    # The digest of each file that exists as it was generated, by path relative to `path`.
    file_digests: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)  # distinct messages

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, block until no other process writes it, and verify its files."""
        with ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(create_output_directory(self.path) / ".lock"))
            except OSError as error:
                raise UserError(
                    f"Cannot write to {self.path} ({error.strerror}). Set reports_dir to a writable one."
                ) from error
            self.manifest = read_manifest(self.path)
            self.file_digests = self._find_generated_files(self.manifest) if self.manifest else {}
            yield

    def write_file(self, name: str, writer: Callable[[Path], object]) -> bool:
        """Replace the file `name` atomically, and return whether that succeeded.

        `writer` is called with a temporary path beside the file.
        """
        path = self.path / name
        try:
            if is_figure(name) and path.parent.is_symlink():
                raise OSError(f"{path.parent} is a link to another directory")
            with write_atomically(path) as temporary_path:
                writer(temporary_path)
                digest = compute_file_digest(temporary_path)
                if path.is_file() and compute_file_digest(path) not in (digest, self.file_digests.get(name)):
                    _rename_edited_file(path)
        except OSError as error:
            self._record_error(
                f"{path} was not written ({error.strerror or error}). "
                f"If it is open in another program, close it and {self.retry_hint}."
            )
            return False
        self.file_digests[name] = digest
        return True

    def write_manifest(self, manifest: Manifest) -> None:
        """Record the generated files in `manifest` and save it. After an error, it forces a rewrite."""
        names = [name for name in self.file_digests if name != MANIFEST_NAME and (self.path / name).is_file()]
        manifest.file_digests = {name: self.file_digests[name] for name in sorted(names)}
        manifest.files = {name: (self.path / name).stat().st_size for name in manifest.file_digests}
        if self.errors:
            manifest.table_inputs = manifest.figure_inputs = None
        self.write_file(MANIFEST_NAME, lambda path: write_record(path, manifest.model_dump(mode="json")))

    def delete_generated_files(self, names: Iterable[str]) -> None:
        """Delete the files `names`, which are keys of `file_digests`."""
        for name in names:
            try:
                (self.path / name).unlink(missing_ok=True)
                del self.file_digests[name]
            except OSError as error:
                self._record_error(
                    f"{self.path / name} is out of date and could not be deleted ({error.strerror})."
                )

    def _find_generated_files(self, manifest: Manifest) -> dict[str, str]:
        manifest_time = (self.path / MANIFEST_NAME).stat().st_mtime_ns
        digests = {MANIFEST_NAME: compute_file_digest(self.path / MANIFEST_NAME)}
        # The stored names filter a listing, which does not follow links. They are never used as paths.
        for path in self.path.rglob("*"):
            name = path.relative_to(self.path).as_posix()
            with suppress(OSError):  # `write_file` reports a file that cannot be read
                if (
                    name not in manifest.files
                    or path.is_symlink()
                    or path.stat().st_size != manifest.files[name]
                ):
                    continue
                digest = compute_file_digest(path)
                is_older = path.stat().st_mtime_ns <= manifest_time
                if digest == manifest.file_digests.get(name) or (is_older and not manifest.file_digests):
                    digests[name] = digest
        return digests

    def _record_error(self, message: str) -> None:
        if message not in self.errors:
            self.errors.append(message)


def _rename_edited_file(path: Path) -> None:
    """Rename table.tex to table.edited.tex or, if that exists, to table.edited-2.tex and so on."""
    stems = (f"{path.stem}{_EDITED_INFIX}{f'-{number}' if number > 1 else ''}" for number in count(1))
    path.rename(next(target for stem in stems if not (target := path.with_stem(stem)).exists()))
