"""Launches planned jobs through one of Hydra's launcher plugins."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from rsablate.config.composition import HYDRA_OVERRIDES
from rsablate.config.overrides import escape_interpolations
from rsablate.config.settings import Settings
from rsablate.errors import UserError
from rsablate.runs.job import Job, Placement
from rsablate.studies.launchers.worker import TrainFunction, run_indexed_job, train_in_this_process
from rsablate.studies.request import Request


class LauncherPlugin:
    """The plugin that `hydra/launcher` selects in `request`. Callers may edit `settings` before a launch.

    Jobs are composed and validated already, so the config of a Hydra job holds only an index.
    """

    def __init__(self, request: Request) -> None:
        self.loader = request.command_line.composer.loader
        self.log_directory = request.common.runs_dir / ".launcher"
        self.plugin_config = deepcopy(request.config)
        OmegaConf.set_readonly(self.plugin_config.hydra, False)
        self.job_config = self.loader.load_configuration(None, list(HYDRA_OVERRIDES), RunMode.MULTIRUN)
        for config in (self.plugin_config, self.job_config):
            config.hydra.sweep.dir = escape_interpolations(str(self.log_directory))
        self.settings: DictConfig = self.plugin_config.hydra.launcher

    def launch(self, train_job: TrainFunction, jobs: Sequence[Job], failures: dict[str, str]) -> None:
        """Call `train_job` on each of `jobs` in the plugin's workers, and add the causes to `failures`."""
        context = HydraContext(self.loader, Callbacks())
        task = partial(run_indexed_job, train_job, jobs, self.log_directory)
        launcher = Plugins.instance().instantiate_launcher(context, task, self.plugin_config)
        launcher.setup(hydra_context=context, task_function=task, config=self.job_config)
        # With hydra.sweep.dir=., a worker creates no directory.
        job_returns = launcher.launch([["hydra.sweep.dir=.", f"+index={i}"] for i in range(len(jobs))], 0)
        for job, job_return in zip(jobs, job_returns, strict=True):
            if cause := job_return.return_value:
                failures[job.id] = cause


def make_node_train_function(settings: Settings) -> TrainFunction:
    """Return the function that trains a job on a cluster node, with the resources of `settings.launcher`."""
    gpus, cpus = settings.launcher.gpus, settings.launcher.cpus
    device = "cuda" if gpus else "cpu"
    if settings.device not in ("auto", device):
        raise UserError(
            f"device={settings.device}: the cluster selects the device. Remove it, and set launcher.gpus=1 "
            "for a GPU or launcher.gpus=0 for CPUs."
        )
    return partial(train_in_this_process, Placement(device, settings.threads or cpus, int(1 / (gpus or 1))))
