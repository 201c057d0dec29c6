"""Run a DetectorModule under Lightning's Trainer."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment

from rsablate.errors import UserError
from rsablate.training.callbacks import CHECKPOINT_FILE_NAME, EpochMetrics, ProgressHooks, ResumeCheckpoint
from rsablate.training.checkpoints import load_checkpoint, save_tensors
from rsablate.training.module import DetectorModule
from rsablate.training.settings import TrainerSettings

# Lightning's warnings about the loaders, optimisers and accelerators that a run replaces with its own.
IGNORED_WARNINGS = (
    r"`LightningModule.configure_optimizers` returned `None`",
    r"GPU available but not used",
    r"The `srun` command is available",
    r"The number of training batches",
    r"You're resuming from a checkpoint that ended before the epoch ended",
    r"Be aware that when using `ckpt_path`",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


class AtomicCheckpointIO(CheckpointIO):
    """Writes checkpoints atomically, and reads them without unpickling code."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        save_tensors(checkpoint, Path(path), is_checkpoint=True)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if (checkpoint := load_checkpoint(Path(path))) is None:
            raise UserError(f"{path} was damaged or deleted while the run was resuming from it.")
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def restore_module(module: DetectorModule, run_directory: Path) -> None:
    """Load the run's checkpoint into `module`, if `run_directory` has a valid one."""
    if checkpoint := load_checkpoint(run_directory / CHECKPOINT_FILE_NAME):
        module.on_load_checkpoint(checkpoint)


def fit_module(
    module: DetectorModule,
    run_directory: Path,
    settings: TrainerSettings,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger],
    progress: ProgressHooks,
) -> None:
    """Train the epochs that remain after `restore_module`. Ctrl-C and SIGTERM raise KeyboardInterrupt."""
    epoch_count, device = module.batches.epochs, module.rates.device
    if len(module.curve) == epoch_count:
        return
    is_verbose = settings.profiler or settings.enable_model_summary  # both print through Lightning's log
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.INFO if is_verbose else logging.ERROR)
    # A checkpoint holds the state of the other callbacks, so it follows them.
    callbacks = sorted(callbacks, key=lambda callback: isinstance(callback, ResumeCheckpoint))
    with warnings.catch_warnings():
        for message in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            max_epochs=epoch_count,
            default_root_dir=run_directory,
            callbacks=[EpochMetrics(), *callbacks, progress],
            logger=list(loggers) or False,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            # Inside a Slurm job, Lightning's default environment would take over requeueing.
            plugins=[LightningEnvironment(), AtomicCheckpointIO()],
            **settings.model_dump(),
        )
        try:
            trainer.fit(module, ckpt_path=run_directory / CHECKPOINT_FILE_NAME if module.curve else None)
        except SystemExit as exit_request:
            if trainer.received_sigterm or isinstance(exit_request.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
    if len(module.curve) < epoch_count:
        raise UserError(
            f"A callback stopped training after epoch {len(module.curve)} of {epoch_count}. Rows are "
            "comparable only at the end of their schedule: remove the callback, and set epochs."
        )
