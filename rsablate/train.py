"""`python -m rsablate.train`: train one run, a grid, a study or a hyperparameter search."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rsablate.config.command import open_command_line

if TYPE_CHECKING:
    from omegaconf import DictConfig

USAGE = """\
Train one run, or with -m a grid of runs followed by its table. Finished runs are
reused and unfinished ones resume, so repeating a command is always safe.

  rsablate train data=yolo data.root=DIR attention=smca epochs=100
  rsablate train -m attention=none,se,smca seed=0,1,2
  rsablate train -m "attention=glob(cbam*)" +experiment=quick
  rsablate train -m sweep=kuang_ablation data=rsod data.root=DIR
  rsablate train -m hydra/sweeper=optuna "recipe.lr=interval(0.001,0.03)"

Keys: seed, epochs, batch_size, image_size, weights, baseline, runs_dir, reports_dir,
recipe.lr and every other that `--cfg job` prints. The default data is a generated demo."""


def train(config: "DictConfig") -> float | None:
    """Train the run that `config` describes, unless it is stored, and return its validation mAP50.

    This is the task function of `@hydra.main`. With `-m`, the default sweeper plans all runs itself.
    """
    from hydra.types import RunMode

    from rsablate.progress import log_to_console
    from rsablate.studies.request import build_single_request

    log_to_console()
    request = build_single_request(config)
    request.load_datasets()  # invalid settings and data are rejected before torch is imported

    from rsablate.studies.execution import run_search_trial, run_train_command

    return run_search_trial(request) if config.hydra.mode == RunMode.MULTIRUN else run_train_command(request)


def main(argv: Sequence[str] | None = None) -> None:
    with open_command_line("train", USAGE, argv) as command_line:
        from rsablate.config.command_line import call_hydra_main
        from rsablate.studies.request import prepare_command_line

        call_hydra_main(prepare_command_line(command_line), train)


if __name__ == "__main__":
    main()
