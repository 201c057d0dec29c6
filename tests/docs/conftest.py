"""The commands and files in the manual, and a working directory in which they run."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rsablate.data.demo import draw_scene
from rsablate.data.readers import dior, rsod

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:\S*python -m rsablate\.|(?:\S*/)?rsablate )(\w+)(.*)")
FILE_HEADER = re.compile(r"(?:# @package \w+\n)?# (\S+\.(?:py|yaml))\n")
SCENE_COUNT = 12


@dataclass(frozen=True)
class Page:
    path: Path

    @property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @property
    def prose(self):
        return FENCE.sub("", self.text)

    @property
    def commands(self):
        """(name, arguments) from code blocks and inline code. One with `...` is incomplete."""
        blocks = "\n".join(code for _, code in FENCE.findall(self.text))
        lines = re.sub(r"[\\^]\n", " ", blocks).splitlines() + re.findall(r"`([^`\n]+)`", self.prose)
        matches = filter(None, (COMMAND.fullmatch(line.strip().removeprefix("$ ")) for line in lines))
        return [(m[1], tuple(shlex.split(m[2], comments=True))) for m in matches if "..." not in m[2]]

    @property
    def snippets(self):
        return [code for language, code in FENCE.findall(self.text) if language == "python"]

    @property
    def files(self):
        """The blocks that begin with their own path as a comment."""
        return {m[1]: code for _, code in FENCE.findall(self.text) if (m := FILE_HEADER.match(code))}


def pytest_generate_tests(metafunc):
    pages = list(map(Page, PAGES))
    commands = {command: page.path.stem for page in pages for command in page.commands}
    cases = {
        "page": {page.path.name: page for page in pages},
        "command": {
            f"{page}: {name} {' '.join(argv)}": (name, argv) for (name, argv), page in commands.items()
        },
        "snippet": {f"{page.path.stem}-{n}": code for page in pages for n, code in enumerate(page.snippets)},
    }
    for name in cases.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, cases[name].values(), ids=cases[name].keys())


@pytest.fixture(scope="session")
def get_page():
    return lambda path: Page(ROOT / path)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory, tiny_data):
    """A small generated dataset for each `data=` that the manual uses, in that dataset's own layout."""
    root = tmp_path_factory.mktemp("datasets")
    for index in range(SCENE_COUNT):
        for seed, kind in enumerate(("nwpu", "rsod", "dior"), start=10):
            pixels, boxes, labels = draw_scene(np.random.default_rng([seed, index]))
            objects = zip(labels, boxes.round().astype(int), strict=True)
            if kind == "nwpu":
                image, label = f"positive image set/{index:03}.jpg", f"ground truth/{index:03}.txt"
                text = "".join(f"({x1},{y1}),({x2},{y2}),{c + 1}\n" for c, (x1, y1, x2, y2) in objects)
            else:
                image, label = f"JPEGImages/{index:03}.jpg", f"Annotations/{index:03}.xml"
                text = _format_voc_xml(objects, {"rsod": rsod, "dior": dior}[kind].CLASS_NAMES)
            _create_parent(root / kind / label).write_text(text, encoding="utf-8")
            Image.fromarray(pixels).save(_create_parent(root / kind / image))
    for split, indices in {"train": range(8), "val": range(8, 10), "test": range(10, SCENE_COUNT)}.items():
        _create_parent(root / f"dior/ImageSets/Main/{split}.txt").write_text(
            "".join(f"{n:03}\n" for n in indices)
        )
    return {"yolo": tiny_data, **{path.name: path for path in root.iterdir()}}


@pytest.fixture
def workspace(tmp_path, tiny_data, monkeypatch):
    """The working directory of a reader who has saved every file that the manual shows."""
    for directory in ("examples", "benchmarks/sweeps"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    for path in PAGES:
        for name, content in Page(path).files.items():
            _create_parent(tmp_path / name).write_text(content, encoding="utf-8")
    monkeypatch.setattr("rsablate.data.demo.get_demo_root", lambda: tiny_data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # also undoes what --config-dir adds
    return tmp_path


@pytest.fixture
def substitute_datasets(datasets):
    """Arguments with each dataset directory replaced by generated data of the requested kind."""
    from rsablate.studies.request import load_study_file

    def substitute(argv):
        keys = dict(argument.split("=", 1) for argument in argv if "=" in argument)
        study = load_study_file(keys["sweep"]).settings if {"sweep", "data.root"} <= keys.keys() else {}
        kind = keys.get("data", study.get("data", "nwpu"))  # the manual's stored run is on NWPU
        kinds = {"data.root": kind, "training_root": "nwpu"} | {f"roots.{name}": name for name in datasets}
        split = (argument.partition("=") for argument in argv)
        return [
            f"{key}={datasets[kinds[key]]}" if key in kinds else key + sign + rest
            for key, sign, rest in split
        ]

    return substitute


def _create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _format_voc_xml(objects, names):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    tags = (f"<object><name>{names[c]}</name>{box.format(*corners)}</object>" for c, corners in objects)
    return f"<annotation>{''.join(tags)}</annotation>"
