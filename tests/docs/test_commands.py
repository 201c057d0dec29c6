"""Every command and Python snippet of the manual: composed and planned here, and run by the slow tests."""

import ast
import re
import shutil
from importlib import import_module

import pytest
import yaml
from PIL import Image

from rsablate.__main__ import COMMANDS
from rsablate.config.command_line import parse_command_line
from rsablate.errors import UserError
from rsablate.scoring.settings import ScoreSettings
from rsablate.studies.plan import make_plan
from rsablate.studies.request import build_request

TINY_RUN_OVERRIDES = ("epochs=1", "image_size=64", "batch_size=4", "seed=0", "precision=fp32")
NEEDS_OTHER_MACHINES = {"launcher=slurm", "launcher=ray", "logger=wandb"}
NEEDS_A_RUN = {"score", "predict", "export"}
INSPECTION_FLAGS = {"--cfg", "--info"}
SEARCH = "hydra/sweeper=optuna"
DOWNLOAD = "data.download=true"
RUN, REPORT = re.compile(r"runs/[A-Z_]*ID\b"), re.compile(r"reports/[A-Z_]*NAME\b")
IMAGE_PATH = re.compile(r"[\w/-]+\.(?:jpg|png|tif)\b")


def run_command(name, argv):
    import_module(f"rsablate.{name}").main(argv)


def test_a_command_composes_and_plans(command, workspace, substitute_datasets, capsys):
    name, argv = command[0], substitute_datasets(command[1])
    assert name in COMMANDS
    if "--help" in argv:
        with pytest.raises(SystemExit, match="0"):
            run_command(name, argv)
    elif name == "train" and not INSPECTION_FLAGS & set(argv) and SEARCH not in argv:
        try:
            request = build_request(parse_command_line(name, argv))
        except UserError as error:
            if "pip install" in str(error):
                pytest.skip(str(error))
            raise
        if DOWNLOAD not in argv:
            run_ids = {job.id for job in make_plan(request).jobs}
            assert len(run_ids) == sum(len(row.runs) for row in request.rows)
    elif INSPECTION_FLAGS & set(argv):
        run_command(name, argv)
        assert "attention" in capsys.readouterr().out
    else:
        run_command(name, [*argv, "--cfg", "job"])
        config = yaml.safe_load(capsys.readouterr().out)
        for key, _, value in (argument.partition("=") for argument in argv):
            if isinstance(config.get(key), str):
                assert config[key] == value
        if name == "score" and argv:
            ScoreSettings.model_validate(config)


def test_a_snippet_compiles_and_names_what_exists(snippet):
    for node in ast.walk(ast.parse(snippet)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rsablate"):
            assert all(hasattr(import_module(node.module), alias.name) for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "rsablate":
            assert hasattr(import_module("rsablate"), node.attr)


@pytest.fixture(scope="module")
def stored_study(tmp_path_factory, datasets):
    root = tmp_path_factory.mktemp("earlier")
    directories = [
        f"data.root={datasets['nwpu']}",
        f"runs_dir={root / 'runs'}",
        f"reports_dir={root / 'reports'}",
    ]
    run_command("train", ["-m", "attention=none,se", "data=nwpu", *directories, *TINY_RUN_OVERRIDES])
    return root


@pytest.fixture
def substitute_results(workspace, stored_study, datasets):
    """Text with its placeholders for a run and a report filled in, and the images that it names made."""
    shutil.copytree(stored_study, workspace, dirs_exist_ok=True)
    stored, report = next(workspace.glob("runs/*/result.json")).parent, next(workspace.glob("reports/*"))
    images = datasets["nwpu"] / "positive image set"

    def substitute(text):
        for name in IMAGE_PATH.findall(text):
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            Image.open(images / "000.jpg").save(workspace / name)
        for name in re.findall(r"""(?:^source=|\.predict\(["'])([\w/-]+)(?:$|["'])""", text):
            shutil.copytree(images, workspace / name, dirs_exist_ok=True)
        text = re.sub(r"^run=[A-Z_]+$", "run=runs/ID", text)
        return REPORT.sub(f"reports/{report.name}", RUN.sub(f"runs/{stored.name}", text))

    return substitute


@pytest.mark.slow
def test_a_command_runs(command, workspace, substitute_datasets, substitute_results, capsys):
    name, documented_argv = command
    if {*NEEDS_OTHER_MACHINES, DOWNLOAD, "--help"} & set(documented_argv) or (
        name in NEEDS_A_RUN and not documented_argv
    ):
        pytest.skip("it needs a cluster or the network, or only names a command")
    argv = list(map(substitute_results, substitute_datasets(documented_argv)))
    if name == "train":
        argv += [*TINY_RUN_OVERRIDES, *(["hydra.sweeper.n_trials=2"] if SEARCH in argv else [])]
    elif name == "report" and (sweep := [argument for argument in argv if argument.startswith("sweep=")]):
        run_command(
            "train", [*sweep, *substitute_datasets(["data=rsod", "data.root=DIR"]), *TINY_RUN_OVERRIDES]
        )
    capsys.readouterr()
    run_command(name, argv)  # any failure exits with a status
    assert capsys.readouterr().out.strip()


@pytest.mark.slow
def test_a_snippet_runs(snippet, substitute_results):
    if "onnxruntime" in snippet:
        run_command("export", [substitute_results("run=runs/ID")])
    exec(substitute_results(snippet), {})  # any failure raises
