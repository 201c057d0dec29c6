"""The trainer, callbacks and logger groups, through the train command."""

import json

import pandas as pd
import pytest
import torch

from rsablate import train
from rsablate.errors import UserError
from rsablate.training.callbacks import TimeBudget
from rsablate.training.settings import select_result_callbacks

USER_CALLBACKS = '''
import json
from pathlib import Path

from lightning.pytorch import Callback


class Recorder(Callback):
    """Counts epochs in its checkpointed state, and is interrupted once in `interrupt_epoch`."""

    def __init__(self, interrupt_epoch=None, stop_epoch=None):
        self.interrupt_epoch, self.stop_epoch, self.rows = interrupt_epoch, stop_epoch, []

    def on_train_epoch_start(self, trainer, module):
        marker = Path(trainer.default_root_dir, "interrupted")
        if trainer.current_epoch == self.interrupt_epoch and not marker.exists():
            marker.touch()
            raise KeyboardInterrupt

    def on_train_epoch_end(self, trainer, module):
        loss = float(trainer.callback_metrics["loss"])
        self.rows.append([trainer.current_epoch, trainer.global_step, loss])
        Path(trainer.default_root_dir, "recorded.json").write_text(json.dumps(self.rows))
        trainer.should_stop = trainer.current_epoch == self.stop_epoch

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]
'''


@pytest.fixture
def recorder_arguments(tiny_run, tmp_path_factory):
    directory = tmp_path_factory.getbasetemp() / "user_callbacks"
    directory.mkdir(exist_ok=True)
    (directory / "epoch_recorder.py").write_text(USER_CALLBACKS)
    return ["--config-dir", str(directory), *tiny_run, "+callbacks.recorder._target_=epoch_recorder.Recorder"]


def test_user_callback_sees_metrics_and_resumes_with_its_state(recorder_arguments, tmp_path):
    arguments = [*recorder_arguments, "epochs=4", "+callbacks.recorder.interrupt_epoch=2"]
    arguments.append("callbacks.checkpoint.max_time_fraction=inf")
    with pytest.raises(SystemExit, match="130"):
        train.main(arguments)
    train.main(arguments)
    [path] = tmp_path.glob("runs/*/recorded.json")
    epochs, steps, losses = zip(*json.loads(path.read_text()), strict=True)
    assert (epochs, steps) == ((0, 1, 2, 3), (3, 6, 9, 12))
    assert losses == pytest.approx(pd.read_csv(path.with_name("curve.csv"))["loss"].tolist())
    assert "resumes after epoch 2" in path.with_name("train.log").read_text()


def test_callback_that_stops_training_fails_run(recorder_arguments, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        train.main([*recorder_arguments, "+callbacks.recorder.stop_epoch=0"])
    assert "stopped training after epoch 1 of 2" in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/*/result.json"))


def test_tensorboard_and_model_checkpoint_write_into_run_directory(tiny_run, tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    checkpoint = "+callbacks.last._target_=lightning.pytorch.callbacks.ModelCheckpoint"
    train.main(
        [
            *tiny_run,
            "epochs=3",
            "logger=tensorboard",
            checkpoint,
            "callbacks.validation.max_time_fraction=inf",
        ]
    )
    [curve_file] = tmp_path.glob("runs/*/curve.csv")
    scalars = {}
    for path in curve_file.parent.glob("tensorboard/events.*"):
        content = path.read_bytes()
        while content:  # a record is a length, a checksum, the event and a checksum
            length = int.from_bytes(content[:8], "little")
            event, content = event_pb2.Event.FromString(content[12 : 12 + length]), content[16 + length :]
            for value in event.summary.value:
                scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    curve = pd.read_csv(curve_file, index_col="epoch")
    assert scalars["loss"] == pytest.approx(curve["loss"].to_dict())
    assert list(scalars["val_map50"]) == [1, 2]
    assert [path.name for path in curve_file.parent.rglob("*.ckpt")] == ["epoch=3-step=3.ckpt"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+trainer.max_epochs=3", "Set epochs instead"),
        ("+trainer.limit_train_batches=1", "trainer.limit_train_batches"),
        ("callbacks.validation.point_count=0", "callbacks.validation"),
        ("+callbacks.extra._target_=absent_module.Callback", "absent_module"),
        ("+callbacks.extra._target_=torch.nn.ReLU", "must derive from Lightning's Callback"),
        ("+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:loss}", "Set epochs"),
    ],
)
def test_invalid_lightning_config_is_rejected_before_training(tiny_run, tmp_path, capsys, override, message):
    with pytest.raises(SystemExit, match="2"):
        train.main([*tiny_run, override])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("runs/*/train.log"))


def test_only_callbacks_that_may_change_result_are_selected(make_settings):
    callbacks = make_settings().callbacks | {
        "summary": {"_target_": "lightning.pytorch.callbacks.ModelSummary"},
        "removed": None,
        "observer": {"_target_": "mine.Monitor", "affects_result": False},
        "unknown": {"_target_": "mine.ModelSummary", "rate": 2},
    }
    assert select_result_callbacks(callbacks) == [{"_target_": "mine.ModelSummary", "rate": 2}]


def test_checkpoint_of_other_parameters_is_rejected_before_loading(make_module):
    checkpoint, module = {}, make_module("seed=1")
    make_module().on_save_checkpoint(checkpoint)
    names, expected = checkpoint["tensor_names"], module.step.weights.values.clone()
    checkpoint["tensor_names"] = [names[1], names[0], *names[2:]]
    with pytest.raises(UserError, match="their order differs"):
        module.on_load_checkpoint(checkpoint)
    assert torch.equal(module.step.weights.values, expected)


def test_time_budget_compares_spent_with_trained_time():
    budget = TimeBudget(0.05)
    budget.trained_seconds, budget.spent_seconds = 100, 5
    assert budget.has_time_left()
    with budget.charge_time():
        sum(range(1000))
    assert not budget.has_time_left()
