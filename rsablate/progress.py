"""Console output: log messages, progress bars in a terminal, and periodic progress lines elsewhere."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

from rsablate.config.settings import Settings

log = logging.getLogger(__name__)
console = Console(stderr=True, highlight=False)

LOG_INTERVAL_SECONDS = 30
LEVEL_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = LEVEL_STYLES.get(record.levelno)
        console.print(record.getMessage(), style=style, markup=False, emoji=False, soft_wrap=True)


def log_to_console(level: int = logging.INFO, logger_name: str = "rsablate") -> None:
    """Print the messages of `logger_name` from `level` up. Lower levels reach only the run's log file."""
    logger = logging.getLogger(logger_name)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    if not any(isinstance(handler, _ConsoleHandler) for handler in logger.handlers):
        logger.addHandler(_ConsoleHandler(level))


def create_progress_bars(is_visible: bool = True) -> Progress:
    """Return rich progress bars whose tasks have a `status` field. They render only in a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
        BarColumn(bar_width=10),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # an epoch can be longer than rich's default of 30 s
        disable=not (is_visible and console.is_terminal),
    )


def append_time_remaining(status: str, bars: Progress, task_id: TaskID) -> str:
    """Return `status`, followed by rich's estimate for the task `task_id` once there is one."""
    seconds = next(task for task in bars.tasks if task.id == task_id).time_remaining
    return status if seconds is None else f"{status}, {timedelta(seconds=round(seconds))} left"


class NamedRun(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> Settings: ...


class RunProgress:
    """The progress of the run that this process trains. Without `bars`, it is logged at debug level only."""

    def __init__(self, bars: Progress | None = None) -> None:
        self.bars = bars or create_progress_bars(is_visible=False)
        self.prints_lines = bars is not None and bars.disable
        self.last_line_time = time.monotonic()

    @contextmanager
    def track_run(self, run: NamedRun, batches_per_epoch: int, completed_epochs: int) -> Iterator[None]:
        """Show a bar for `run`, which resumes after `completed_epochs`."""
        self.epoch_count = run.settings.epoch_count
        self.name = run.name + (" on demo data" if run.settings.data.kind == "demo" else "")
        self.task_id = self.bars.add_task(
            self.name,
            total=self.epoch_count * batches_per_epoch,
            completed=completed_epochs * batches_per_epoch,
            status="",
        )
        try:
            yield
        finally:
            self.bars.remove_task(self.task_id)

    def on_batch_end(self) -> None:
        """Advance the bar by one batch."""
        self.bars.advance(self.task_id)

    def on_epoch_end(self, row: dict[str, float]) -> None:
        """Report `row`, the epoch's line of `curve.csv`."""
        status = f"epoch {row['epoch']}/{self.epoch_count}, loss {row['loss']:.3f}"
        self.bars.update(self.task_id, status=status)
        if "val_map50" in row:
            status += f", val mAP50 {row['val_map50']:.3f}"
        level = logging.DEBUG
        if self.prints_lines and time.monotonic() - self.last_line_time >= LOG_INTERVAL_SECONDS:
            level, self.last_line_time = logging.INFO, time.monotonic()
        log.log(level, "%s: %s", self.name, append_time_remaining(status, self.bars, self.task_id))
