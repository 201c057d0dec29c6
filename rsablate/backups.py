"""Atomic writes that never destroy a file: the version that they replace is moved to a backup directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from rsablate.files import compute_file_digest, write_atomically
from rsablate.output_directories import create_output_directory


@dataclass
class BackupWriter:
    """Writes files under `directory`. Those that it replaces are moved to one new `directory/backup-N`.

    Attributes:
        directory: The output directory.
        disposable_digests: The digest, by relative POSIX path, of each existing file that needs no backup.
        written_digests: The digest of each file written so far, by relative POSIX path.
        backup_directory: None until a file has been moved.
    """

    directory: Path
    disposable_digests: Mapping[str, str] = field(default_factory=dict)
    written_digests: dict[str, str] = field(default_factory=dict, init=False)
    backup_directory: Path | None = field(default=None, init=False)

    @contextmanager
    def write(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path that then replaces `path`. An identical file needs no backup."""
        name = path.relative_to(self.directory).as_posix()
        with write_atomically(path) as partial_path:
            yield partial_path
            digest = compute_file_digest(partial_path)
            if path.is_file() and compute_file_digest(path) not in (
                digest,
                self.disposable_digests.get(name),
            ):
                self._move_to_backup(name)
        self.written_digests[name] = digest

    def write_text(self, path: Path, text: str) -> None:
        with self.write(path) as partial_path:
            partial_path.write_text(text, encoding="utf-8", newline="\n")

    def format_notes(self) -> list[str]:
        """Return a line that names the backup directory, or no line if there is none."""
        return [f"The files that this replaced are kept in {self.backup_directory}"] * bool(
            self.backup_directory
        )

    def _move_to_backup(self, name: str) -> None:
        numbers = count(1)
        while self.backup_directory is None:
            candidate = self.directory / f"backup-{next(numbers)}"
            with suppress(FileExistsError):
                candidate.mkdir()
                self.backup_directory = create_output_directory(candidate)
        target = self.backup_directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).rename(target)
