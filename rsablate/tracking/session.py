"""A W&B run driven from a thread of its own, so that no wait or error of W&B reaches the caller."""

import logging
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rsablate.errors import make_missing_extra_error
from rsablate.files import write_text
from rsablate.tracking.privacy import redact_paths

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

Task = Callable[["Run"], object]
Submit = Callable[[Task], None]

ID_FILE = "wandb-id.txt"
# Time for W&B's local work, on top of one timeout to start a run and one to finish it.
GRACE_SECONDS = 30
# W&B gets what we log and no more: no source, console, package list or facts about the machine.
PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbSettings(BaseModel):
    """The keys of `logger=wandb`, explained in conf/logger/wandb.yaml."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: Literal["wandb"]
    project: str = Field(min_length=1, max_length=128, pattern=r"^[^/\\#?%:]+$")
    entity: str | None
    offline: bool
    images: bool
    timeout: float = Field(gt=0, le=3600)


def check_wandb_installed() -> None:
    if find_spec("wandb") is None:
        raise make_missing_extra_error("logger=wandb", "wandb")


def get_config_column(key: str) -> str:
    """Return where a key of the command line is in a W&B run's config."""
    return f"settings.{key}" if "." in key else key


@contextmanager
def open_wandb_session(settings: WandbSettings, directory: Path, **init_arguments: Any) -> Iterator[Submit]:
    """Yield a function that queues a task for the W&B run of `directory`, and finish that run at the end.

    `init_arguments` goes to `wandb.init`: name, group, job_type and config.
    """
    # W&B's own error reports and telemetry would otherwise go out, also in offline mode.
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    # Without a value, the client asks Kubernetes for the name of the container image, and uploads it.
    os.environ.setdefault("WANDB_DOCKER", "")
    queue: SimpleQueue[Task | int] = SimpleQueue()
    worker = threading.Thread(
        target=_process_tasks, args=(queue, settings, directory, init_arguments), daemon=True
    )
    worker.start()
    exit_code = 1
    try:
        yield queue.put
        exit_code = 0
    finally:
        queue.put(exit_code)
        worker.join(2 * settings.timeout + GRACE_SECONDS)
        if worker.is_alive():
            log.warning(
                "W&B has not finished; continuing without it. Its files are in %s", directory / "wandb"
            )


def _process_tasks(
    queue: SimpleQueue[Task | int], settings: WandbSettings, directory: Path, init_arguments: dict[str, Any]
) -> None:
    """Start the run, execute the tasks in order, and finish it when an exit code comes."""
    with _warn_on_error("This run is not in W&B"):
        run = _start_run(settings, directory, init_arguments)
        while not isinstance(task := queue.get(), int):
            with _warn_on_error("W&B missed an update"):
                task(run)
        upload = f'wandb sync "{run.settings.sync_dir}"'
        if run.offline:
            log.info("To upload this run to W&B: %s", upload)
        with _warn_on_error(f"W&B lacks the end of this run, which {upload} can add"):
            run.finish(exit_code=task)


def _start_run(settings: WandbSettings, directory: Path, init_arguments: dict[str, Any]) -> "Run":
    import wandb

    options = {
        "id": _get_persistent_id(directory),
        "project": settings.project,
        "entity": settings.entity,
        "dir": directory,
        "reinit": "create_new",
        "resume": "allow",  # offline too, or `wandb sync` cannot continue the run of an earlier attempt
        "settings": wandb.Settings(
            silent=True,
            host=os.environ.get("WANDB_HOST", ""),
            init_timeout=settings.timeout,
            finish_timeout=settings.timeout,
            finish_timeout_raises=True,
            **PRIVACY_SETTINGS,
        ),
        **redact_paths(init_arguments),
    }
    # WANDB_MODE and `wandb offline` count as well.
    if not settings.offline and wandb.setup().settings.mode == "online":
        with _warn_on_error("W&B continues offline"):
            if not wandb.login(prompt=False, verify=False):
                raise wandb.Error("you are not logged in; run `wandb login`")
            run = wandb.init(**options)
            log.info("W&B run: %s", run.url)
            return run
        # A failed start keeps the id in use until W&B's service process ends, and may mean that it has died.
        with suppress(Exception, SystemExit):
            wandb.teardown()
    return wandb.init(mode="offline", **options)


def _get_persistent_id(directory: Path) -> str:
    """Return a random id, since W&B never reuses a deleted run's. It is stored, for a resumed run."""
    path = directory / ID_FILE
    stored_id = path.read_text(encoding="ascii", errors="replace").strip() if path.exists() else ""
    if re.fullmatch(r"\w{1,64}", stored_id):  # W&B uses it in directory names
        return stored_id
    write_text(path, new_id := uuid.uuid4().hex[:12])
    return new_id


@contextmanager
def _warn_on_error(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", consequence, str(error) or type(error).__name__)
