"""The `trainer` and `callbacks` keys. Imports no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

# Arguments of Lightning's Trainer that a key of rsablate sets instead.
REPLACED_TRAINER_KEYS = {
    "max_epochs": "epochs",
    "max_steps": "epochs",
    "precision": "precision",
    "accelerator": "device",
    "gradient_clip_val": "recipe.clip_norm",
    "accumulate_grad_batches": "recipe.nominal_batch",
    "check_val_every_n_epoch": "callbacks.validation.point_count",
    "default_root_dir": "runs_dir",
}
# Callbacks that only observe a run, as modules and as classes of Lightning.
OBSERVER_MODULE = "rsablate.training.callbacks"
LIGHTNING_OBSERVERS = {
    *("DeviceStatsMonitor", "LearningRateMonitor", "ModelCheckpoint", "ModelSummary"),
    *("RichModelSummary", "RichProgressBar", "TQDMProgressBar"),
}


class TrainerSettings(BaseModel):
    """The arguments of Lightning's Trainer that cannot change a result; see conf/trainer/default.yaml."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    detect_anomaly: bool = False
    enable_model_summary: bool = False
    enable_progress_bar: bool = False
    log_every_n_steps: PositiveInt = 50

    @model_validator(mode="before")
    @classmethod
    def _reject_replaced_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key in REPLACED_TRAINER_KEYS:
                raise ValueError(
                    f"{key} is not passed to Lightning. Set {REPLACED_TRAINER_KEYS[key]} instead"
                )
        return values


def select_result_callbacks(callbacks: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the configs of the `callbacks` that may change a result, and so belong in a run's id, in order.

    A callback is assumed to, unless it is a known observer or its config has `affects_result: false`.
    """
    return [
        {key: value for key, value in config.items() if key != "affects_result"}
        for config in callbacks.values()
        if isinstance(config, dict) and config.get("affects_result", not _is_observer(config.get("_target_")))
    ]


def _is_observer(target: object) -> bool:
    module, _, name = str(target).rpartition(".")
    return module == OBSERVER_MODULE or (
        module.startswith("lightning.pytorch.") and name in LIGHTNING_OBSERVERS
    )
