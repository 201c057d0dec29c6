import shutil
import signal
import subprocess
import sys

import pytest

FINISHED_RUN_FILES = {
    *("result.json", "config.yaml", "train.log", "curve.csv", "weights.pt", "code"),
    *("predictions.parquet", "truth.parquet", "diagnostics.json", "activations.npz"),
}


def list_file_names(run):
    return {path.name for path in run.path.iterdir()}


@pytest.mark.parametrize(
    ("choices", "stop_signal"),
    [(["box_loss=wiou"], "ctrl-c"), (["recipe=reference"], "terminate")],
    ids=["wiou-ctrl-c", "reference-sigterm"],
)
def test_interrupted_run_resumes_bit_for_bit(sweep_harness, capsys, choices, stop_signal):
    if stop_signal == "terminate" and sys.platform == "win32":
        pytest.skip("Windows has no SIGTERM to catch")
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    fault_file = sweep_harness.inject_fault("a", stop_signal, epoch=3)
    assert sweep_harness.run_train(*choices) == 130
    assert "run the same command:\n  python -m rsablate.train --config-dir" in capsys.readouterr().err
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers

    fault_file.unlink()
    assert sweep_harness.run_train(*choices) == 0
    assert "resumes after epoch 2 of 3" in capsys.readouterr().err
    assert sweep_harness.count_completed_epochs("a") == {2: 1, 3: 1}
    assert list_file_names(sweep_harness.store.list_runs()[0]) == FINISHED_RUN_FILES

    assert sweep_harness.run_train(*choices, f"runs_dir={sweep_harness.directory / 'uninterrupted'}") == 0
    assert sweep_harness.read_outcomes() == sweep_harness.read_outcomes("uninterrupted")


def test_corrupt_checkpoint_restarts_the_run(sweep_harness, capsys):
    from rsablate.training.checkpoints import load_checkpoint

    fault_file = sweep_harness.inject_fault("a", "ctrl-c", epoch=3)
    sweep_harness.run_train()
    fault_file.unlink()
    [checkpoint] = sweep_harness.store.root.glob("*/checkpoint.pt")
    content = checkpoint.read_bytes()
    assert len(load_checkpoint(checkpoint)["curve"]) == 2
    middle = len(content) // 2
    for damaged in (b"", content[:middle] + b"\xff" * 200 + content[middle + 200 :], content[:middle]):
        checkpoint.write_bytes(damaged)
        assert load_checkpoint(checkpoint) is None

    capsys.readouterr()
    assert sweep_harness.run_train() == 0
    assert "checkpoint.pt is damaged" in capsys.readouterr().err
    assert sweep_harness.count_completed_epochs("a") == {2: 2, 3: 1}


def test_repeating_a_command_cleans_up_a_finished_run_and_repairs_a_corrupt_one(sweep_harness):
    sweep_harness.run_train()
    [run], outcomes = sweep_harness.store.list_runs(), sweep_harness.read_outcomes()
    run.checkpoint_file.write_bytes(b"left by a kill just after the result was written")
    run.mark_running(3)
    assert sweep_harness.run_train() == 0
    assert (list_file_names(run), sweep_harness.count_completed_epochs("a")) == (
        FINISHED_RUN_FILES,
        {2: 1, 3: 1},
    )

    run.result_file.write_text("{")
    (run.path / ".weights.pt.0.partial").touch()
    assert sweep_harness.run_train() == 0
    assert (list_file_names(run), sweep_harness.read_outcomes()) == (FINISHED_RUN_FILES, outcomes)


def test_runs_are_found_after_a_move_and_not_after_a_label_changes(sweep_harness, tiny_data, capsys):
    sweep_harness.run_train()
    runs = sweep_harness.store.root.rename(sweep_harness.directory / "moved runs")
    data = shutil.copytree(tiny_data, sweep_harness.directory / "moved data", copy_function=shutil.copy)
    moved = [f"runs_dir={runs}", f"data.root={data}"]
    capsys.readouterr()
    assert sweep_harness.run_train(*moved) == 0
    assert "1 already stored, 0 to train" in capsys.readouterr().err
    assert sweep_harness.count_completed_epochs("a") == {2: 1, 3: 1}

    label = min((data / "labels" / "train").glob("*.txt"))
    label.write_text(label.read_text() + "0 0.5 0.5 0.2 0.2\n")
    assert sweep_harness.run_train(*moved) == 0
    assert len(sweep_harness.read_outcomes("moved runs")) == 2


def test_an_edited_module_is_retrained(sweep_harness):
    sweep_harness.run_train()
    edited = shutil.copytree(sweep_harness.modules_directory, sweep_harness.directory / "edited")
    source = edited / "fault_injector.py"
    source.write_text(source.read_text().replace("Dropout(0.3)", "Dropout(0.4)"))
    arguments = [
        str(edited) if text == str(sweep_harness.modules_directory) else text
        for text in sweep_harness.arguments
    ]
    subprocess.run(
        [sys.executable, "-m", "rsablate.train", *arguments], check=True, cwd=sweep_harness.directory
    )
    first, second = sweep_harness.read_outcomes().values()
    assert first != second
