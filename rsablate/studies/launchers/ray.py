"""One Ray task for each run, through Hydra's Ray plugin."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from omegaconf import OmegaConf

from rsablate.errors import UserError
from rsablate.progress import RunProgress
from rsablate.runs.job import Launch
from rsablate.studies.launchers.plugin import LauncherPlugin, make_node_train_function
from rsablate.studies.plan import Plan
from rsablate.studies.request import Request


@contextmanager
def open_launcher(request: Request, plan: Plan, progress: RunProgress) -> Iterator[Launch]:
    launcher, plugin = request.common.launcher, LauncherPlugin(request)
    train_job, settings = make_node_train_function(request.common), plugin.settings.ray
    settings.remote = {"num_gpus": launcher.gpus, "num_cpus": launcher.cpus, **settings.remote}
    _connect_to_cluster(OmegaConf.to_container(settings.init, resolve=True))
    try:
        _check_node_capacity(settings.remote.num_gpus or 0, settings.remote.num_cpus or 0)
        yield partial(plugin.launch, train_job)
    finally:
        ray.shutdown()  # this also terminates the remaining tasks


def _connect_to_cluster(options: Any) -> None:
    """The plugin would add an option that Ray rejects for a running cluster."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options)
    except ConnectionError as error:
        raise UserError(
            "launcher=ray found no cluster. Start one with `ray start --head` or set RAY_ADDRESS. "
            f"For one machine, use launcher=local. Ray reports: {error}"
        ) from error
    signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler exits without a message


def _check_node_capacity(gpus: float, cpus: float) -> None:
    """Ray would keep a task that fits no node pending indefinitely."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    capacities = {(node.get("GPU", 0), node.get("CPU", 0)) for node in nodes}
    if not any(node_gpus >= gpus and node_cpus >= cpus for node_gpus, node_cpus in capacities):
        description = "; ".join(f"{size[0]:g} GPUs and {size[1]:g} CPUs" for size in sorted(capacities))
        raise UserError(
            f"No Ray node has the capacity for launcher.gpus={gpus:g} launcher.cpus={cpus:g}. "
            f"Nodes have {description}."
        )
