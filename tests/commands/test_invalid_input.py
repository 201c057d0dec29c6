import subprocess
import sys

import pytest

from rsablate import report, train


@pytest.mark.parametrize(
    ("argv", "expected_phrases"),
    [
        (["attention=cbma"], ["Unknown attention 'cbma'", "Did you mean 'cbam'", "smca"]),
        (["atention=se"], ["Unknown key 'atention'", "Did you mean 'attention'"]),
        (["epoch=3"], ["Did you mean 'epochs'"]),
        (["recipe.learning_rate=1"], ["recipe.learning_rate", "recipe.lr"]),
        (["attention.reduction=4"], ["attention has no keys"]),
        (["+epoch=3"], ["epoch"]),
        (["image_size=300"], ["image_size=300", "multiple of 32", "288 or 320"]),
        (["image_size=32"], ["from 64"]),
        (["epochs=0"], ["epochs=0"]),
        (["batch_size=big"], ["batch_size=big", "integer"]),
        (["seed=-1"], ["seed=-1"]),
        (["recipe.lr=-1"], ["recipe.lr=-1"]),
        (["recipe.optimizer=lion"], ["muon", "sgd"]),
        (["recipe.augment.scale_min=3"], ["scale_min", "scale_max"]),
        (["evaluation.confidence=high"], ["evaluation.confidence=high"]),
        (["data.root=no such directory"], ["no such directory"]),
        (["data.root=null"], ["data.root"]),
        (["weights=absent.pt"], ["absent.pt"]),
        (["attention=se,ca"], ["Add -m"]),
        (["-m", "attention=se,oops"], ["oops"]),
        (["-m", "seed=0,0"], ["seed lists 0 twice"]),
        (["-m", "attention_stages=[5],[4]"], ["same experiment"]),
        (["-m", "attention=se,ca", "baseline=cbam"], ["cbam", "ca"]),
        (["-m", "logger=csv,wandb"], ["cannot be swept"]),
        (["-m", "seed=range(20000)"], ["limit"]),
        (["sweep=kuang"], ["Unknown sweep", "kuang_ablation"]),
        (["preset=scs_yolo", "model=yolov8n"], ["contradicts"]),
        (["devices=2"], ["One run uses one device", "launcher=local"]),
        (["device=[0,1]"], ["one device", "launcher=local"]),
        (["device=cuda:99"], ["cuda:99", "cpu"]),
        (["logger=wandb", "logger.timeout=never"], ["timeout=never"]),
        (["epochs"], ["not key=value"]),
        (["epochs=[1"], ["Cannot read epochs=[1"]),
        (["--config-dir", "nowhere"], ["nowhere"]),
        (["--unknown-flag"], ["--unknown-flag", "--help"]),
        (["--cfg", "job", "--info"], ["only one"]),
        (["-sc", "install=cmd"], ["install=bash"]),
        (["-m", "hydra/launcher=joblib"], ["launcher=local"]),
        (["hydra.run.dir=elsewhere"], ["runs_dir"]),
        (["+experiment=quik"], ["Did you mean 'quick'"]),
        (["experiment=quick"], ["+experiment=quick"]),
        (["~epoch"], ["Did you mean 'epochs'"]),
        (["model=8"], ["Unknown model '8'"]),
        (["-m", "attention=glob(x*)"], ["glob(x*)", "cbam"]),
        (["-m", "attention=se,ca", "attention.reductio=4"], ["Did you mean 'attention.reduction'"]),
        (["-m", "preset=none,scs_yolo", "model=yolov8n"], ["contradicts"]),
        (["-m", "seed=range(0)"], ["has no values"]),
        (["-m", "device=cpu,cuda"], ["One run uses one device"]),
        (["-m", "recipe.lr=interval(0.1,1)"], ["hydra/sweeper=optuna"]),
        (["-m", "hydra/sweeper=basic", "launcher=local"], ["launcher=local needs the default"]),
        (["hydra/sweeper=basic", "sweep=kuang_loss"], ["sweep=kuang_loss needs the default"]),
    ],
)
def test_invalid_input_gives_one_short_message_and_trains_nothing(
    tiny_run, tmp_path, capsys, argv, expected_phrases
):
    with pytest.raises(SystemExit) as exit_info:
        train.main([*tiny_run, *argv])
    message = capsys.readouterr().err.partition("Error: ")[2]
    assert exit_info.value.code == 2
    assert all(phrase in message for phrase in expected_phrases), message
    assert message.count("\n") <= 2
    assert not (tmp_path / "runs").exists()


def test_help_and_typos_are_answered_without_torch():
    script = """
import sys
from rsablate import train
for argv in (["--help"], ["attention=x"], ["epochs=0"], ["-m", "attention=se,x"]):
    try:
        train.main(argv)
    except SystemExit:
        assert "torch" not in sys.modules
        assert argv != ["--help"] or "hydra" not in sys.modules
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "attention=none,se,smca" in completed.stdout
    assert completed.stderr.count("Unknown attention") == 2 and "epochs=0" in completed.stderr


@pytest.mark.parametrize("argv", [["-m"], ["metric=map,recall"]])
def test_only_train_accepts_a_sweep(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        report.main(argv)
    assert "train" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"a: [", "name: 飞机".encode("gbk")], ids=["syntax", "encoding"])
def test_unreadable_option_file_gives_a_short_error(tmp_path, capsys, content):
    (tmp_path / "attention").mkdir()
    (tmp_path / "attention/broken.yaml").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        train.main(["--config-dir", str(tmp_path), "attention=broken"])
    assert "broken.yaml" in capsys.readouterr().err
