"""Hydra's own features, through the commands."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rsablate import __main__, audit, train
from rsablate.config.composition import compose_settings
from rsablate.data.demo import write_scenes
from rsablate.files import read_json


@pytest.fixture
def write_config(tmp_path):
    """Write a file under `tmp_path/<directory_name>`, and return the flag that adds that directory."""

    def write_config(relative_path, text, directory_name="configs"):
        path = tmp_path / directory_name / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return f"--config-dir={tmp_path / directory_name}"

    return write_config


@pytest.fixture
def print_config(capsys):
    def print_config(*argv):
        train.main([*argv, "--cfg", "job"])
        return yaml.safe_load(capsys.readouterr().out)

    return print_config


@pytest.fixture
def capture_requests(monkeypatch):
    """The requests of `train.main` calls, which then train nothing."""
    requests = []
    monkeypatch.setattr("rsablate.studies.request.Request.load_datasets", lambda _: {})
    monkeypatch.setattr("rsablate.studies.execution.run_train_command", requests.append)
    return requests


def test_cfg_job_prints_resolved_values_and_callbacks(print_config):
    config = print_config("model=yolov5n", "+callbacks.timer._target_=a.B", "runs_dir=${数据}")
    assert config["evaluation"]["nms_iou"] == config["model"]["nms_iou"] == 0.6
    assert (config["callbacks"]["timer"], config["runs_dir"]) == ({"_target_": "a.B"}, "${数据}")


def test_cfg_job_prints_the_first_run_of_a_study(print_config):
    config = print_config("sweep=kuang_attention", "seed=4,5", "attention=se,ca", "attention.reduction=2")
    assert (config["epochs"], config["seed"], config["attention"]["reduction"]) == (300, 4, 2)


def test_info_defaults_lists_the_selected_files_and_restores_logging(capsys):
    root_logger, argv = logging.getLogger(), list(sys.argv)
    state = list(root_logger.handlers), root_logger.level
    train.main(["preset=scs_yolo", "--info", "defaults"])
    output = capsys.readouterr().out
    assert "attention/smca" in output and "hydra/sweeper/study" in output
    assert (root_logger.handlers, root_logger.level) == state
    assert sys.argv == argv and "HYDRA_FULL_ERROR" not in os.environ


def test_earlier_config_directories_take_precedence(write_config, print_config):
    first = write_config("attention/se.yaml", "reduction: 1", "first")
    second = write_config("attention/se.yaml", "reduction: 2", "second")
    write_config("neck/pan.yaml", "depth: 3", "second")
    config = print_config(first, second, "attention=se")
    assert (config["attention"], config["neck"]) == ({"reduction": 1}, {"depth": 3})
    assert compose_settings(["attention=se"]).attention["reduction"] == 16


def test_experiment_from_a_config_directory_applies_under_the_command_line(write_config, capture_requests):
    flag = write_config(
        "experiment/custom.yaml",
        "# @package _global_\ndefaults: [override /attention: se]\nepochs: 3\nbatch_size: 3\n"
        "hydra: {sweeper: {params: {neck: 'pan,slim_pan', seed: '1,2'}}}\n",
    )
    train.main([flag, "+experiment=custom", "batch_size=5"])
    train.main([flag, "-m", "+experiment=custom", "seed=7"])
    train.main([flag, "-m", "+experiment=quick,custom"])
    single, sweep, experiments = capture_requests
    assert (single.common.choices["attention"], single.common.epochs, single.common.batch_size) == (
        "se",
        3,
        5,
    )
    assert (single.is_sweep, sweep.is_sweep) == (False, True)
    assert (sweep.axes, sweep.common.seed) == (["neck"], 7)
    assert [(row.values["experiment"], row.runs[0].epochs) for row in experiments.rows] == [
        ("quick", 5),
        ("custom", 3),
    ]


def test_nested_keys_may_depend_on_a_swept_group_or_a_study(capture_requests):
    train.main(["-m", "attention=glob(cbam*)", "attention.kernel=3", "~attention.mlp_bias"])
    train.main(["sweep=cheng_rsod", "data.label_folder=labels"])
    globbed, study = capture_requests
    assert [row.runs[0].attention["kernel"] for row in globbed.rows] == [3, 3]
    assert "mlp_bias" not in globbed.common.attention
    assert study.is_sweep and study.common.data.label_folder == "labels"


def test_help_lists_the_options_of_the_commands_groups(write_config, capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main([write_config("attention/custom.yaml", ""), "--help"])
    output = capsys.readouterr().out
    assert "cbam49, custom, eca" in output and "none*" in output and "+experiment: quick" in output
    with pytest.raises(SystemExit, match="0"):
        audit.main(["-h"])
    output = capsys.readouterr().out
    assert "coco, demo*" in output and "attention:" not in output


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rsablate d", ["describe", "doctor"]),
        ("rsablate train epochs=3 attention=cb", ["attention=cbam", "attention=cbam49"]),
        ("rsablate train --config-dir configs attention=cu", ["attention=custom"]),
        ("rsablate report fig", ["figures="]),
        ("rsablate unknown fig", []),
    ],
)
def test_completion_query(line, expected, write_config, tmp_path, monkeypatch, capsys):
    write_config("attention/custom.yaml", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMP_LINE", line)
    __main__.main(["-sc", "query=bash"])
    assert capsys.readouterr().out.split() == expected


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("bash"), reason="needs bash")
def test_installed_bash_completion_completes_the_console_script():
    script = """eval "$(rsablate -sc install=bash)"
COMP_LINE="rsablate describe neck=s" COMP_CWORD=2
hydra_bash_completion && echo "${COMPREPLY[@]}" && complete -p rsablate"""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert output.startswith("neck=slim_pan\n")


@pytest.fixture
def run_search(tiny_run, tmp_path, monkeypatch):
    """Run an Optuna search on scenes with the given splits, and return `optimization_results.yaml`."""
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    monkeypatch.chdir(tmp_path)

    def run_search(image_counts, *argv):
        write_scenes(tmp_path / "scenes", image_counts)
        # An untrained detector matches boxes as large as the image, so only val has a positive score.
        for path in tmp_path.glob("scenes/labels/val/*.txt"):
            path.write_text("".join(f"{label} 0.5 0.5 0.9 0.9\n" for label in range(3)))
        search = ["-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "evaluation.min_score=0"]
        train.main([*tiny_run, "data.root=scenes", "epochs=1", *search, *argv])
        [path] = tmp_path.glob("reports/search-*/optimization_results.yaml")
        return yaml.safe_load(path.read_text())

    return run_search


def test_search_maximises_the_final_val_map50(run_search, tmp_path, capsys):
    results = run_search({"train": 4, "val": 2}, "evaluation.max_detections=1,300")
    scores = [read_json(path)["metrics"]["map50"] for path in tmp_path.glob("runs/**/result.json")]
    assert results["best_value"] == pytest.approx(max(scores)) and max(scores) > min(scores)
    assert f"Best parameters: {results['best_params']}" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"scenes", "runs", "reports"}


def test_search_scores_val_when_runs_are_reported_on_test(run_search, tmp_path):
    results = run_search({"train": 4, "val": 2, "test": 2}, "seed=choice(0)")
    [path] = tmp_path.glob("runs/*/result.json")
    assert results["best_value"] > 2 * yaml.safe_load(path.read_text())["metrics"]["map50"]


def test_search_without_a_val_split_is_rejected_before_training(run_search, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_search({"train": 4, "val": 2, "test": 2}, "seed=0,1", "data.train_on_val=true")
    assert "has no val boxes" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_failed_trial_ends_the_search_with_status_1(run_search, monkeypatch, capsys):
    monkeypatch.setattr("rsablate.studies.launchers.serial.attempt_job", lambda *_: "a cause")
    with pytest.raises(SystemExit, match="1"):
        run_search({"train": 4, "val": 2}, "seed=0,1")
    assert capsys.readouterr().err.endswith("failed: a cause\n")
