"""The default sweeper of `train -m`.

Every Hydra application in the environment loads this module through the `hydra.plugins` entry point,
so it imports the rest of rsablate only when a sweep starts.
"""

from collections.abc import Mapping
from typing import Any

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class StudySweeper(Sweeper):
    """Validates every row, trains the runs that are not stored, seed by seed, and writes the table.

    Args:
        params: Overrides that apply before the command line's, as for Hydra's basic sweeper.
    """

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        self.params = [f"{key}={value}" for key, value in (params or {}).items()]

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        from rsablate.config.command_line import active_command_line
        from rsablate.progress import log_to_console
        from rsablate.studies.request import build_request

        # `arguments` are those that `prepare_command_line` relaxed; rows are composed from the originals.
        request = build_request(active_command_line.get(), self.params)
        log_to_console()
        request.load_datasets()  # invalid data is rejected before torch is imported

        from rsablate.studies.execution import run_train_command

        run_train_command(request)
