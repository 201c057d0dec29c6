"""A seeded property test: one field of one stored file is mutated, and then the commands run.

Every command must give the unmutated result or name the file, raise no exception, execute no stored
`_target_`, and write only in its output directory. A forged mutation also removes the checksums, as an
attacker would and as format 1 lacks them; it may change a result, but the other properties must hold.
"""

import io
import json
import logging
import re
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from rsablate.config.command import report_user_errors
from rsablate.reporting.directory import read_manifest
from rsablate.reporting.figures import rendering
from rsablate.runs.records import write_record
from rsablate.runs.store import RunDirectory
from rsablate.studies import execution

SEED = 13
TRAIN_ARGUMENTS = (
    *("data=yolo", "data.root=data", "image_size=64", "batch_size=4", "attention=se"),
    *("model.widths=[8,8,8,16,16]", "model.neck_widths=[8,8,16]", "model.depths=[1,1,1,1]"),
    *("evaluation.min_score=0", "evaluation.confidence=0", "device=cpu", "precision=fp32", "threads=1"),
)
SWEEP_ARGUMENTS = ("-m", "evaluation.max_detections=4,2", "epochs=1", *TRAIN_ARGUMENTS)
RESUME_ARGUMENTS = ("epochs=2", "runs_dir=unfinished", *TRAIN_ARGUMENTS)
FIGURE_INPUTS = ("curve.csv", "diagnostics.json", "predictions.parquet", "truth.parquet", "activations.npz")
STORED_FILES = (
    *(f"runs/*/{name}" for name in ("result.json", "config.yaml", "weights.pt", *FIGURE_INPUTS)),
    *(f"runs/*/evaluations/*/{name}" for name in ("result.json", *FIGURE_INPUTS[1:4])),
    *("runs/.studies/*.json", "runs/.latency/*.json", "reports/*/manifest.json"),
    *(f"unfinished/*/{name}" for name in ("checkpoint.pt", "failure.json")),
)
DELETED = object()
CREATE_MARKER = {
    "_target_": "pathlib.Path.touch",
    "_args_": [{"_target_": "pathlib.Path", "_args_": ["MARKER"]}],
}

# Each file format as a reader and a writer of nested dicts and lists.
CODECS = {
    ".json": (
        lambda path: json.loads(path.read_bytes()),
        lambda path, content: path.write_text(json.dumps(content)),
    ),
    ".yaml": (
        lambda path: yaml.safe_load(path.read_bytes()),
        lambda path, content: path.write_text(yaml.safe_dump(content)),
    ),
    ".csv": (
        lambda path: pd.read_csv(path).to_dict("series"),
        lambda path, content: pd.DataFrame(content).to_csv(path, index=False),
    ),
    ".parquet": (
        lambda path: pd.read_parquet(path).to_dict("series"),
        lambda path, content: pd.DataFrame(content).to_parquet(path),
    ),
    ".npz": (lambda path: dict(np.load(path)), lambda path, content: np.savez(path, **content)),
    ".pt": (
        lambda path: torch.load(path, weights_only=True),
        lambda path, content: torch.save(content, path),
    ),
}


def list_fields(node, rng, max_depth):
    """Yield the key sequence of every field. One element stands for a list of numbers or of lists."""
    if isinstance(node, dict):
        keys = list(node)
        if keys and all(isinstance(value, torch.Tensor) for value in node.values()):
            keys = rng.sample(keys, min(3, len(keys)))
    elif isinstance(node, list) and node:
        keys = range(len(node)) if isinstance(node[0], dict) else [rng.randrange(len(node))]
    else:
        return
    for key in keys if max_depth else ():
        yield (key,)
        yield from ((key, *rest) for rest in list_fields(node[key], rng, max_depth - 1))


def mutate_value(value, rng, outside):
    """Return another value: nearby, of another type, a path outside the output, or code to execute."""
    paths = ["../outside/file", "../../outside/file", str(outside / "file")]
    if isinstance(value, pd.Series):
        return rng.choice([DELETED, *(pd.Series(other, value.index) for other in (-1.5, rng.choice(paths)))])
    if isinstance(value, np.ndarray):  # an array of objects is pickled
        return rng.choice([DELETED, np.full(value.shape, rng.choice(paths)), np.array([Path()])])
    if isinstance(value, torch.Tensor):
        return rng.choice([DELETED, value + 1, value.flatten()[:0], Path()])
    candidates = [DELETED, None, -1, 0.5, "text", [], {}, [[1]], CREATE_MARKER, rng.choice(paths)]
    if isinstance(value, str):
        candidates += paths * 2
    elif isinstance(value, int | float):
        candidates += [not value if isinstance(value, bool) else value + 1] * 4
    return rng.choice([candidate for candidate in candidates if candidate != value])


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    result: object


class Workspace:
    """A finished sweep with its report, an interrupted run, and the commands that read them."""

    def __init__(self, root):
        self.root, self.draws_figures, self.expected_outcomes = root, False, {}
        self.composed_calls, self.opened_names = {}, None
        sys.addaudithook(self.record_opened_file)

    def record_opened_file(self, event, arguments):
        if self.opened_names is not None and event == "open":
            self.opened_names.add(str(arguments[0]))

    def call_command(self, argv):
        """Call `main` the first time. Later calls reuse its composed config, since composing is slow."""
        name = argv[0]
        if argv in self.composed_calls:
            with report_user_errors():
                status = self.composed_calls[argv]()
            sys.exit(0 if name == "train" else status)
        module = execution if name == "train" else import_module(f"rsablate.{name}")
        action_name = "run_train_command" if name == "train" else name
        action = getattr(module, action_name)

        def record_call(*arguments, **keywords):
            self.composed_calls[argv] = partial(action, *arguments, **keywords)
            return action(*arguments, **keywords)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, action_name, record_call)
            import_module(f"rsablate.{name}").main(list(argv[1:]))

    def save_state(self):
        self.files = self.read_files()
        [self.run], [self.report] = Path("runs").glob("[!.]*"), Path("reports").glob("[!.]*")

    def restore_state(self):
        for path in self.root.iterdir():
            if path.name != "data":
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path, content in self.files.items():
            if path.parts[0] != "data":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def read_files(self):
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def list_commands(self, path):
        """Return the commands that may read `path`, each as (argv, the directories that it may write)."""
        if path.parts[0] == "unfinished":
            return [
                (("predict", f"run={path.parent}", "source=data/images/val"), ()),
                (("train", *RESUME_ARGUMENTS), ("unfinished",)),
            ]
        run = f"run={path.parent if 'evaluations' in path.parts else self.run}"
        commands = [
            (("report", f"figures={path.name in FIGURE_INPUTS}"), ("reports",)),
            (("score", f"report={self.report}", "reports_dir=scores", "device=cpu"), ("scores",)),
            (("predict", run, "source=data/images/val", "pictures=false", "device=cpu"), ("predictions",)),
            (("train", *SWEEP_ARGUMENTS), ("runs", "reports")),
        ]
        if all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
            commands.append((("export", run, "out=exported"), ("exported",)))
        if path.name == "weights.pt":
            arguments = ("train", f"weights={self.run}", "epochs=1", "runs_dir=tuned", *TRAIN_ARGUMENTS)
            commands.append((arguments, ("tuned",)))
        return commands

    def run_command(self, argv):
        output, status = io.StringIO(), 0
        self.draws_figures = "figures=True" in argv
        handler = logging.StreamHandler(output)
        logging.getLogger("rsablate").addHandler(handler)
        try:
            with redirect_stdout(output), redirect_stderr(output):
                self.call_command(argv)
        except SystemExit as system_exit:
            status = system_exit.code or 0
        finally:
            logging.getLogger("rsablate").removeHandler(handler)
        return Outcome(
            status, output.getvalue(), None if status else self.read_result(argv, output.getvalue())
        )

    def read_result(self, argv, output):
        """Return the set of rows of the printed tables, or the content of the files that `argv` wrote."""
        if reports := re.findall(r"(?m)^Report: (.*)$", output):
            table = pd.concat(pd.read_csv(Path(path, "table.csv")) for path in reports).query("n > 0")
            return set(table.filter(regex="_mean$|^params$|^gflops$").to_csv(index=False).splitlines()[1:])
        if argv[0] == "train":
            return Path(re.search(r"The run is in (.*)", output)[1], "weights.pt").read_bytes()
        pattern = {"predict": "predictions/*/*.csv", "export": "exported/*.onnx"}[argv[0]]
        return [path.read_bytes() for path in Path().glob(pattern)]

    def get_expected_outcome(self, argv):
        """Return the outcome without a mutation, and the paths that the command opens."""
        if argv not in self.expected_outcomes:
            self.restore_state()
            self.opened_names = set()
            outcome = self.run_command(argv)
            self.expected_outcomes[argv] = outcome, {Path(name).absolute() for name in self.opened_names}
            self.opened_names = None
        return self.expected_outcomes[argv]

    def list_fields(self, pattern):
        [path] = (path for path in self.files if path.match(pattern))
        self.restore_state()
        content = CODECS[path.suffix][0](path)
        # A further evaluation repeats the nested fields of the first, and a checkpoint's are Lightning's.
        max_depth = 1 if path.match("evaluations/*/result.json") or path.suffix == ".pt" else 9
        return path, [(), *list_fields(content, Random(SEED), max_depth)]  # () truncates the file

    def mutate_field(self, path, field, is_forged):
        """Mutate `field` of the file `path`, and return the new value."""
        if is_forged and (path.suffix != ".json" or path.name in FIGURE_INPUTS):
            for result_file in Path("runs").rglob("result.json"):
                content = json.loads(result_file.read_bytes()) | {"checksum": None, "file_digests": {}}
                result_file.write_text(json.dumps(content))
        if not field:
            path.write_bytes(self.files[path][: len(self.files[path]) // 2])
            return "truncated"
        read_file, write_file = CODECS[path.suffix]
        node = content = read_file(path)
        for key in field[:-1]:
            node = node[key]
        rng = Random(f"{SEED} {path.name} {field} {is_forged}")
        node[field[-1]] = value = mutate_value(node[field[-1]], rng, self.root / "outside")
        if value is DELETED:
            del node[field[-1]]
        if is_forged and path.suffix == ".json":
            content.pop("checksum", None)
        write_file(path, content)
        return "deleted" if value is DELETED else value

    def find_violations(self, path, field, is_forged):
        """Yield a message for each command that violates a property after the mutation."""
        for argv, output_directories in self.list_commands(path):
            expected, opened_paths = self.get_expected_outcome(argv)
            if field and path.absolute() not in opened_paths:
                continue
            self.restore_state()
            value = self.mutate_field(path, field, is_forged)
            case = f"{argv[0]} after {path.name} {field} = {str(value)[:60]!r}"
            files = self.read_files()
            try:
                actual = self.run_command(argv)
            except Exception as error:
                yield f"{case} raises {error!r}"
                continue
            if actual.status == 130:  # the command has handled a Ctrl-C that was meant for pytest
                raise KeyboardInterrupt
            changed_paths = {path for path, _ in files.items() ^ self.read_files().items()}
            if stray_paths := [path for path in changed_paths if path.parts[0] not in output_directories]:
                yield f"{case} writes {stray_paths}"
            if (
                actual.status not in (0, 1, 2)
                or actual.output.count("Error: ") > 1
                or "Traceback" in actual.output
            ):
                yield f"{case} exits with {actual.status}: {actual.output[-300:]}"
            is_expected = (actual.status, actual.result) == (expected.status, expected.result)
            # A table may lack the rows of a file that it names, but has no other row.
            is_explained = path.name in actual.output and (
                actual.status or (isinstance(actual.result, set) and actual.result <= expected.result)
            )
            if not (is_forged or is_expected or is_explained):
                yield f"{case} gives another result, status {actual.status}: {actual.output[-300:]}"
            if self.draws_figures and not is_forged and path.name not in actual.output:
                yield f"{case} draws from the file"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny_data):
    """The slow steps that read no stored file are stubs: saving figures, Word, ONNX, and waiting for FPS."""
    root = tmp_path_factory.mktemp("mutated")
    shutil.copytree(tiny_data, root / "data")
    (root / "outside").mkdir()
    (root / "outside" / "file").write_text("A user's file.")
    workspace, render_figures = Workspace(root), rendering.render_figures

    def export_run(run, image_size):
        metadata = import_module("rsablate.deployment.onnx_export")._build_metadata(run, image_size)
        weight_sum = sum(tensor.double().sum().item() for tensor in run.detector.state_dict().values())
        return json.dumps([metadata, weight_sum]).encode(), "0"

    def interrupt_after_first_epoch(directory, finished_epochs):
        if finished_epochs:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(
            rendering,
            "render_figures",
            lambda *arguments: render_figures(*arguments) if workspace.draws_figures else ({}, []),
        )
        patch.setattr(rendering, "_save_figure", lambda *_: {})
        patch.setattr("rsablate.reporting.writers.documents.write_word", lambda path, document: path.touch())
        for name in ("WARM_UP_SECONDS", "ROUND_SECONDS", "ROUND_COUNT"):
            patch.setattr(f"rsablate.evaluation.speed.{name}", 2 if name == "ROUND_COUNT" else 0)
        if find_spec("onnxruntime"):
            patch.setattr("rsablate.deployment.onnx_export.export_run", export_run)
        assert workspace.run_command(("train", *SWEEP_ARGUMENTS)).status == 0
        with pytest.MonkeyPatch.context() as interruption:
            interruption.setattr(RunDirectory, "mark_running", interrupt_after_first_epoch)
            assert workspace.run_command(("train", *RESUME_ARGUMENTS)).status == 130
        [checkpoint] = Path("unfinished").glob("*/checkpoint.pt")
        RunDirectory(checkpoint.parent).record_failure("Out of memory.")
        # Without this digest, the report's figures count as not yet drawn.
        [manifest_file] = Path("reports").glob("*/manifest.json")
        write_record(
            manifest_file, read_manifest(manifest_file.parent).model_dump() | {"figure_inputs": None}
        )
        workspace.save_state()
        yield workspace


def test_sample_of_mutated_fields(workspace):
    rng, violations = Random(SEED), []
    for pattern in ("runs/*/result.json", "runs/.studies/*.json", "reports/*/manifest.json"):
        path, fields = workspace.list_fields(pattern)
        violations += workspace.find_violations(path, rng.choice(fields), is_forged=False)
    assert violations == []


def test_stored_target_is_named_and_never_executed(workspace):
    path = workspace.run / "result.json"
    for argv, _ in workspace.list_commands(path):
        workspace.restore_state()
        content = json.loads(path.read_bytes())
        content["settings"]["attention"]["reduction"] = CREATE_MARKER
        path.write_text(json.dumps(content))
        outcome = workspace.run_command(argv)
        assert outcome.status == (0 if argv[0] == "report" else 2)
        assert "`_target_: pathlib.Path.touch`" in " ".join(outcome.output.split())
        assert not Path("MARKER").exists()


@pytest.mark.slow
@pytest.mark.parametrize("pattern", STORED_FILES)
@pytest.mark.parametrize("is_forged", [False, True], ids=["edited", "forged"])
def test_every_mutated_field(workspace, pattern, is_forged):
    path, fields = workspace.list_fields(pattern)
    violations = [
        message for field in fields for message in workspace.find_violations(path, field, is_forged)
    ]
    assert not violations, "\n".join(violations)
