"""Write the format-1 fixture to the current directory. Run it with rsablate at commit c5a021d only."""

import json
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

from PIL import Image

import rsablate
from rsablate.data.demo import write_scenes

RELEASE_ROOT = Path(rsablate.__file__).parents[1]
COMMON_ARGUMENTS = [
    *("data=yolo", "data.root=data", "image_size=64", "batch_size=4", "epochs=100"),
    *("model.widths=[8,8,16,16,16]", "model.neck_widths=[16,16,16]", "model.depths=[1,1,1,1]"),
    *("recipe.augment.mosaic=0", "recipe.augment.scale_min=0.9", "recipe.augment.scale_max=1.1"),
    *("recipe.warmup_steps=10", "evaluation.confidence=best_f1", "evaluation.max_detections=30"),
    *("device=cpu", "precision=fp32", "threads=1"),
]
STUDY_FILE = """\
title: Format 1
settings: {model: yolov5n}
rows:
  Baseline: {}
  Modified: {attention: se, attention_stages: [3, 4, 5], neck: weighted_pan, upsampler: csc, box_loss: wiou}
grid:
  seed: [0, 1]
"""
SINGLE_RUN_ARGUMENTS = {
    "anchor_free": ["attention=ema", "attention_stages=[3,4,5]", "neck=slim_pan", "box_loss=wiou"],
    "user_modules": [
        *("--config-dir", "examples", "model=yolov5n", "attention=strip_gate", "upsampler=smoothed"),
        *("neck=summed_pyramid", "neck.width=8", "box_loss=power_iou"),
    ],
}
UNFINISHED_ARGUMENTS = ["model=yolov5n", "box_loss=wiou", "epochs=12"]


def run_command(name, *arguments):
    with redirect_stdout(StringIO()) as output:
        import_module(f"rsablate.{name}").main(arguments)
    return output.getvalue()


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def list_run_ids():
    return {path.parent.name for path in Path("runs").glob("*/result.json")}


def write_inputs():
    write_scenes(Path("data"), {"train": 8, "val": 4})
    for path in Path("data").rglob("*.png"):
        Image.open(path).resize((64, 64), Image.Resampling.BOX).save(path, optimize=True)
    shutil.copytree(RELEASE_ROOT / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
    Path("sweeps").mkdir()
    Path("sweeps/format_1.yaml").write_text(STUDY_FILE, encoding="utf-8")


def train_runs():
    """Return the id of each finished run, by the name that the tests use."""
    run_command("train", "-m", "sweep=format_1", *COMMON_ARGUMENTS)
    run_ids = {}
    for run_id in list_run_ids():
        result = json.loads(Path("runs", run_id, "result.json").read_text(encoding="utf-8"))
        row = "baseline" if result["choices"]["attention"] == "none" else "modified"
        run_ids[f"{row}_seed_{result['seed']}"] = run_id
    for name, arguments in SINGLE_RUN_ARGUMENTS.items():
        run_command("train", *COMMON_ARGUMENTS, *arguments)
        [run_ids[name]] = list_run_ids() - set(run_ids.values())
    return dict(sorted(run_ids.items()))


def train_until_first_checkpoint():
    command = [sys.executable, "-m", "rsablate.train", *COMMON_ARGUMENTS, *UNFINISHED_ARGUMENTS]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(Path("runs").glob("*/checkpoint.pt")):
            time.sleep(0.01)
        process.kill()
    [checkpoint] = Path("runs").glob("*/checkpoint.pt")
    return checkpoint.parent.name


def write_expected_outputs(run_ids):
    shutil.rmtree("reports")
    run_command("report", "figures=false")
    for table in Path("reports").glob("*/table.*"):
        if table.suffix != ".docx":
            Path("expected/reports", table.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(table, Path("expected", table))
    rsablate.load_results("runs").to_csv("expected/results.csv", index=False)
    for name, run_id in run_ids.items():
        arguments = [f"run=runs/{run_id}", "device=cpu", "--config-dir", "examples"]
        scores = run_command("score", *arguments, "split=train", "json=true")
        write_json(f"expected/{name}.score.json", json.loads(scores))
        run_command("predict", *arguments, "source=data/images/val", "out=predictions", "pictures=false")
        shutil.move("predictions/val.boxes.csv", f"expected/{name}.boxes.csv")


def write_documented_examples():
    """List the manual's commands, Python snippets and files, parsed by the release's own docs tests."""
    docs_tests = runpy.run_path(str(RELEASE_ROOT / "tests/docs/conftest.py"))
    pages = list(map(docs_tests["Page"], docs_tests["PAGES"]))
    commands = [shlex.join([name, *arguments]) for page in pages for name, arguments in page.commands]
    files = {name: content for page in pages for name, content in page.files.items()}
    study_path = "benchmarks/sweeps/screening.yaml"
    files[study_path] = (RELEASE_ROOT / study_path).read_text(encoding="utf-8")
    snippets = {f"{page.path.stem}-{i}": code for page in pages for i, code in enumerate(page.snippets)}
    write_json(
        "documented.json", {"commands": list(dict.fromkeys(commands)), "snippets": snippets, "files": files}
    )


if __name__ == "__main__":
    write_inputs()
    write_documented_examples()
    run_ids = train_runs()
    unfinished_id = train_until_first_checkpoint()
    write_expected_outputs(run_ids)
    write_json(
        "index.json",
        {
            "run_ids": run_ids,
            "unfinished_run_id": unfinished_id,
            "common_arguments": COMMON_ARGUMENTS,
            "single_run_arguments": SINGLE_RUN_ARGUMENTS,
            "unfinished_arguments": UNFINISHED_ARGUMENTS,
        },
    )
    for directory in ("reports", "predictions", "runs/.locks"):
        shutil.rmtree(directory)
