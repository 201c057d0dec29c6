"""The commands and Python snippets in the README and docs of rsablate 0.1.0 still run, on tiny data."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rsablate import train

FIXTURE_DIRECTORY = Path(__file__).with_name("fixture")
DOCUMENTED = json.loads((FIXTURE_DIRECTORY / "documented.json").read_bytes())
TINY_RUN_ARGUMENTS = ["epochs=1", "image_size=64", "seed=0", "precision=fp32"]
EXTERNAL_SERVICE_ARGUMENTS = {"launcher=slurm", "launcher=ray", "logger=wandb"}
VOC_CLASS_NAMES = {
    "rsod": ["aircraft", "oiltank", "overpass", "playground"],
    "dior": ["airplane", "storagetank", "ship", "tenniscourt"],
}
# The dataset of each study whose command has no `data=`. The stored run is on NWPU.
STUDY_DATASETS = {"kuang_ablation": "rsod", "benchmarks/sweeps/screening.yaml": "yolo"}
SCENE_SIDE = 192

pytestmark = pytest.mark.slow


def create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def format_voc_annotation(objects, class_names):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    tags = (
        f"<object><name>{class_names[label]}</name>{box.format(*xyxy)}</object>" for label, xyxy in objects
    )
    return f"<annotation>{''.join(tags)}</annotation>"


@pytest.fixture(scope="module")
def dataset_roots(tmp_path_factory):
    """The fixture's scenes in the layout of each dataset that the docs use."""
    root = tmp_path_factory.mktemp("datasets")
    source = shutil.copytree(FIXTURE_DIRECTORY / "data", root / "yolo")
    for index, path in enumerate(sorted(source.glob("images/*/*.png"))):
        rows = np.loadtxt(source / "labels" / path.parent.name / f"{path.stem}.txt", ndmin=2)
        boxes = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]) * SCENE_SIDE
        objects = list(zip(rows[:, 0].astype(int), boxes.round().astype(int), strict=True))
        image = Image.open(path).resize((SCENE_SIDE, SCENE_SIDE))
        image.save(create_parent(root / f"nwpu/positive image set/{index:03}.jpg"))
        text = "".join(f"({x1},{y1}),({x2},{y2}),{label + 1}\n" for label, (x1, y1, x2, y2) in objects)
        create_parent(root / f"nwpu/ground truth/{index:03}.txt").write_text(text)
        for name, class_names in VOC_CLASS_NAMES.items():
            image.save(create_parent(root / name / f"JPEGImages/{index:03}.jpg"))
            annotation = format_voc_annotation(objects, class_names)
            create_parent(root / name / f"Annotations/{index:03}.xml").write_text(annotation)
    for split, indices in {"train": range(8), "val": range(8, 10), "test": range(10, 12)}.items():
        text = "".join(f"{index:03}\n" for index in indices)
        create_parent(root / f"dior/ImageSets/Main/{split}.txt").write_text(text)
    return {path.name: path for path in root.iterdir()}


@pytest.fixture(scope="module")
def nwpu_study(tmp_path_factory, dataset_roots):
    """A directory with the runs and the report that the docs' placeholders refer to."""
    directory = tmp_path_factory.mktemp("nwpu_study")
    paths = [f"runs_dir={directory / 'runs'}", f"reports_dir={directory / 'reports'}"]
    data = ["data=nwpu", f"data.root={dataset_roots['nwpu']}"]
    train.main(["-m", "attention=none,se", *data, *paths, *TINY_RUN_ARGUMENTS])
    return directory


@pytest.fixture
def fill_placeholders(workspace, nwpu_study, dataset_roots):
    """Write the files that the docs name, and return a function that fills in a run and a report."""
    shutil.copytree(nwpu_study, workspace, dirs_exist_ok=True)
    for name, content in DOCUMENTED["files"].items():
        create_parent(workspace / name).write_text(content, encoding="utf-8")
    images = shutil.copytree(dataset_roots["nwpu"] / "positive image set", workspace / "photos")
    Image.open(images / "000.jpg").save(workspace / "scene.tif")
    run_id = min(nwpu_study.glob("runs/*/result.json")).parent.name
    [report_directory] = nwpu_study.glob("reports/*")
    return lambda text: re.sub(r"runs/(RUN_)?ID\b", f"runs/{run_id}", text).replace(
        "reports/NAME", f"reports/{report_directory.name}"
    )


def replace_dataset_roots(arguments, dataset_roots):
    overrides = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    dataset = overrides.get("data", STUDY_DATASETS.get(overrides.get("sweep"), "nwpu"))
    roots = {"data.root": dataset_roots[dataset]} | {
        f"roots.{name}": root for name, root in dataset_roots.items()
    }
    keys = (argument.partition("=")[0] for argument in arguments)
    return [
        f"{key}={roots[key]}" if key in roots else argument
        for key, argument in zip(keys, arguments, strict=True)
    ]


def count_results():
    return len(list(Path("runs").glob("*/result.json")))


@pytest.mark.parametrize("command", DOCUMENTED["commands"])
def test_documented_command_runs(command, run_command, fill_placeholders, dataset_roots):
    name, *arguments = shlex.split(fill_placeholders(command))
    if EXTERNAL_SERVICE_ARGUMENTS & set(arguments):
        pytest.skip("needs a cluster or a W&B account")
    if name == "export":
        pytest.importorskip("onnxruntime")
    if name == "report" and "sweep=kuang_attention" in arguments:
        run_command(
            "train", "-m", "sweep=kuang_attention", f"data.root={dataset_roots['rsod']}", *TINY_RUN_ARGUMENTS
        )
    arguments = replace_dataset_roots(arguments, dataset_roots)
    result_count = count_results()
    if name == "train":
        # Without a root the data is the 320-image demo, where a large batch keeps the step count low.
        arguments += TINY_RUN_ARGUMENTS if "root" in command else [*TINY_RUN_ARGUMENTS, "batch_size=64"]
    assert run_command(name, *arguments).strip()
    # One command repeats the run of `nwpu_study`, and so trains nothing.
    if command != "train data=nwpu data.root=DIR":
        assert (count_results() > result_count) == (name == "train")


@pytest.mark.parametrize("snippet", DOCUMENTED["snippets"].values(), ids=DOCUMENTED["snippets"])
def test_documented_snippet_runs(snippet, run_command, fill_placeholders):
    if "onnxruntime" in snippet:
        pytest.importorskip("onnxruntime")
        run_command("export", fill_placeholders("run=runs/ID"))
    exec(fill_placeholders(snippet), {})


@pytest.mark.parametrize(
    "option", ["attention=strip_gate", "neck=summed_pyramid", "upsampler=smoothed", "box_loss=power_iou"]
)
def test_example_module_trains_on_the_default_model(option, workspace, run_command):
    result_count = count_results()
    run_command(
        "train", "--config-dir", "examples", option, "data=yolo", "data.root=data", *TINY_RUN_ARGUMENTS
    )
    assert count_results() == result_count + 1
