"""Read access to stored runs. No other module of `reporting` depends on the run store's file layout.

pandas is imported inside the readers that need it, so that an up-to-date report does not load it.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from rsablate.errors import UserError
from rsablate.files import compute_digest, read_json
from rsablate.mappings import flatten_mapping
from rsablate.reporting.labels import DEFAULT_OPTIONS
from rsablate.runs.lookup import find_finished_run, restore_data_settings
from rsablate.runs.omitted_keys import select_effective_settings
from rsablate.runs.result import DamagedRunError, RunResult, encode_numbers
from rsablate.runs.store import RunDirectory, RunStore, format_result_id
from rsablate.runs.study import Study

if TYPE_CHECKING:
    import pandas as pd

    from rsablate.data.dataset import Dataset


class Run(RunResult):
    """The result of one evaluation of a finished run, with readers for its other files.

    Each reader raises a UserError that names the file if it is missing or corrupt.
    """

    stored_files: RunDirectory

    @cached_property
    def directory(self) -> Path:
        """The directory that holds this result: the run's, or that of a further evaluation."""
        return self.stored_files.evaluation_path

    @property
    def data_fingerprint(self) -> str:
        return self.provenance.data_fingerprint

    @property
    def data_root(self) -> Path:
        return Path(self.provenance.data_root)

    @cached_property
    def flat_settings(self) -> dict[str, Any]:
        return flatten_mapping(self.settings)

    @cached_property
    def options(self) -> dict[str, Any]:
        """`choices` and `levels`, with the default option of each slot that is newer than the run."""
        return DEFAULT_OPTIONS | self.choices | {"levels": self.settings.get("levels")}

    @property
    def absent_classes(self) -> list[str]:
        """The classes without ground truth in the scored split. No mean over classes includes them."""
        return [name for name, scores in self.per_class.items() if scores.get("ap50") is None]

    @property
    def scored_class_count(self) -> int:
        return len(self.per_class) - len(self.absent_classes)

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """Everything except the seed that can change a result. Only runs that agree on it are averaged."""
        conditions = self._collect_conditions(select_effective_settings(self.settings))
        return conditions | {"evaluator_revision": self.provenance.evaluator_revision}

    @cached_property
    def conditions_digest(self) -> str:
        """The digest of `conditions`. A format-1 run keeps its original one, which names its report."""
        if self.format_1_settings:
            return compute_digest(self._collect_conditions(self.format_1_settings))
        return compute_digest(encode_numbers(self.conditions, merge_types=True))

    def _collect_conditions(self, settings: dict[str, Any]) -> dict[str, Any]:
        # As in a run id, the fingerprint replaces the data keys: split=auto can equal split=grouped.
        settings = {key: value for key, value in settings.items() if key != "data"}
        return {
            "precision": self.provenance.precision,
            **flatten_mapping(encode_numbers(settings)),
            "data_fingerprint": self.data_fingerprint,
            "numerics": self.provenance.numerics,
            "code": self.provenance.code,
        }

    def _read_file[Content](self, path: Path, reader: Callable[[Path], Content]) -> Content:
        try:
            return reader(self.stored_files.verify_file(path))
        except FileNotFoundError as error:
            raise UserError(f"{path} is missing") from error
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise DamagedRunError(f"{path} is damaged: {error}") from error

    def _has_data_of_training(self) -> bool:
        """Return False for an evaluation on val or test data that changed after training."""
        first_result = self.stored_files.read_first_result() or self
        return first_result.provenance.data_fingerprint == self.data_fingerprint

    def read_dataset(self) -> "Dataset":
        """Return the dataset that the run was trained on. Raise UserError if it has moved or changed."""
        from rsablate.data.dataset import load_dataset

        settings = restore_data_settings(self.stored_files, self)
        if settings.root and not settings.root.is_dir():
            raise UserError(f"the dataset's images are no longer in {self.data_root}")
        dataset = load_dataset(settings)
        if dataset.fingerprint != self.data_fingerprint:
            raise UserError(f"the images or labels in {self.data_root} have changed since training")
        return dataset

    def read_learning_curve(self) -> "pd.DataFrame":
        """Return the loss and validation metrics, indexed by epoch."""
        import pandas as pd

        curve = self._read_file(self.stored_files.curve_file, pd.read_csv).set_index("epoch")
        return curve if self._has_data_of_training() else curve.assign(val_map50=np.nan, val_map=np.nan)

    def read_diagnostics(self) -> dict[str, Any]:
        """Return `class_names`, `pr_curves` by class, and the `confusion` counts of shape (C + 1, C + 1)."""
        return self._read_file(self.stored_files.diagnostics_file, read_json)

    def read_predictions(self) -> "pd.DataFrame":
        """Return one row per detection on the scored split."""
        import pandas as pd

        return self._read_file(self.stored_files.predictions_file, pd.read_parquet)

    def read_ground_truth(self) -> "pd.DataFrame":
        """Return one row per ground-truth box of the scored split."""
        import pandas as pd

        return self._read_file(self.stored_files.ground_truth_file, pd.read_parquet)

    def read_activation_maps(self) -> dict[str, np.ndarray]:
        """Return a float32 map of shape (H, W) in [0, 1] for each sample image, by image name."""
        if not self._has_data_of_training():
            raise UserError("they were computed before the scored split changed")
        return self._read_file(self.stored_files.activations_file, _load_activation_maps)

    def get_figure_file_sizes(self) -> list[int | None]:
        """Return the size in bytes of each file that the readers above open; None for a missing file."""
        files = self.stored_files
        paths = (
            files.curve_file,
            files.diagnostics_file,
            files.predictions_file,
            files.ground_truth_file,
            files.activations_file,
        )
        return [path.stat().st_size if path.is_file() else None for path in paths]


def read_run(store: RunStore, result_id: str) -> Run | None:
    """Return the result `result_id`, or None if it is unfinished. Raise UserError if it is unreadable."""
    return _read_result(store.get_run_directory(result_id))


def read_runs(store: RunStore) -> tuple[list[Run], list[str]]:
    """Return every finished evaluation in `store`, and an error message for each unreadable one."""
    if not store.root.is_dir():
        raise UserError(
            f"runs_dir={store.root} is not a directory. Set runs_dir to the directory of the runs."
        )
    runs, errors = [], []
    for stored_files in chain.from_iterable(run.list_evaluations() for run in store.list_runs()):
        try:
            if run := _read_result(stored_files):
                runs.append(run)
        except UserError as error:
            errors.append(str(error))
    return runs, list(dict.fromkeys(errors))


def read_studies(store: RunStore) -> tuple[list[Study], list[str]]:
    """Return every recorded study of `store`, and an error message for each unreadable record."""
    studies, errors = [], []
    for path in store.list_study_files():
        try:
            studies.append(store.read_study(path))
        except DamagedRunError as error:
            errors.append(f"{str(error).rstrip('.')}. Repeat the study's train command to write it again.")
        except (UserError, OSError) as error:
            errors.append(str(error))
    return studies, errors


def locate_finished_run(path: Path) -> tuple[RunStore, str, int]:
    """Return the store, the result id in it and the seed, for a path that `run=` accepts."""
    stored_files, result = find_finished_run(path)
    directory = stored_files.path.resolve()
    return (
        RunStore(directory.parent),
        format_result_id(directory.name, stored_files.evaluation_id),
        result.seed,
    )


def _read_result(stored_files: RunDirectory) -> Run | None:
    try:
        result = stored_files.read_result()
    except OSError as error:
        raise DamagedRunError(f"{stored_files.result_file} cannot be read: {error.strerror}") from error
    return Run.model_construct(**dict(result), stored_files=stored_files) if result else None


def _load_activation_maps(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as arrays:
        return {
            str(image): arrays[f"map_{index}"].astype(np.float32)
            for index, image in enumerate(arrays["images"])
        }
