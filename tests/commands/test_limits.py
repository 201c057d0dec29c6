"""The limits of docs/limits.md: input past them is rejected quickly, in bounded memory and by name."""

import json
import subprocess
import sys

import pytest

ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
INTERPOLATIONS = "a0: x\n" + "".join(f"a{n + 1}: '{f'${{.a{n}}}' * 9}'\n" for n in range(11))
FILES = {
    "aliases": ALIASES,
    "deep": "settings:\n  x: " + "[" * 600 + "]" * 600,
    "recursive": "settings: &a\n  x: *a\n",
}
CASES = [
    (["-m", "seed=range(1000000000)"], "seed"),
    (["-m", "seed=shuffle(range(1000000000))"], "seed"),
    (["-m", "recipe.lr=range(0.1,1,0)"], "recipe.lr"),
    (["-m", "hydra/sweeper=basic", "seed=range(1000000000)"], "seed"),
    (["-m", "seed=range(200)", "epochs=range(1,200)"], "10,000 runs"),
    (["model.widths=[16,32,64,128,1000000]"], "model.widths"),
    (["model.neck_widths=[64,128,1000000]"], "model.neck_widths"),
    (["model.depths=[1,1,1,1000]"], "model.depths"),
    (["model.neck_depth=1000"], "model.neck_depth"),
    (["attention=cbam", "attention.kernel=1001"], "attention.kernel"),
    (["attention=smca", "attention.strips=[3,100001]"], "attention.strips"),
    (["upsampler=carafe", "upsampler.window=501"], "upsampler.window"),
    (["upsampler=carafe", "upsampler.hidden=100000000"], "upsampler.hidden"),
    (["model.loss.box=nan"], "model.loss.box"),
    (["+model.loss.typo=1"], "model.loss.typo"),
    (["epochs=1000000000"], "epochs"),
    (["threads=100000"], "threads"),
    (["threads='100000'"], "threads"),
    (["launcher=local", "launcher.runs_per_device=100000"], "launcher.runs_per_device"),
    (["recipe.nominal_batch=1000000000000"], "recipe.nominal_batch"),
    (["recipe.augment.scale_max=1e9"], "recipe.augment.scale_max"),
    (["evaluation.max_detections=10000000000"], "evaluation.max_detections"),
    (["data.tile_size=10000000000"], "data.tile_size"),
    (["+attention.x=" + "[" * 600 + "]" * 600], "attention.x"),
    (["attention=interpolations"], "attention.a"),
    (["--cfg", "job", "attention=interpolations"], "attention.a"),
    *(([f"sweep={name}"], f"{name}.yaml") for name in FILES),
    *(([f"attention={name}"], f"{name}.yaml") for name in FILES),
]
SCRIPT = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from rsablate import train
for argv in json.loads(sys.argv[1]):
    start, status = time.process_time(), None
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            train.main(argv)
        except SystemExit as error:
            status = error.code
    print(json.dumps([status, stderr.getvalue(), time.process_time() - start, "torch" in sys.modules]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("step", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_input_past_a_limit_is_rejected_by_name_within_3_seconds_and_3_gigabytes(tmp_path, step):
    for group in ("sweeps", "attention"):
        (tmp_path / group).mkdir()
        for name, text in (FILES | {"interpolations": INTERPOLATIONS}).items():
            (tmp_path / group / f"{name}.yaml").write_text(text)
    common, cases = ["--config-dir", str(tmp_path), f"runs_dir={tmp_path / 'runs'}"], CASES[::step]
    command = [sys.executable, "-c", SCRIPT, json.dumps([[*common, *argv] for argv, _ in cases])]
    process = subprocess.run(command, capture_output=True, text=True)
    outcomes = list(map(json.loads, process.stdout.splitlines()))
    for (argv, name), (status, message, seconds, has_torch) in zip(cases, outcomes, strict=False):
        assert (status, has_torch) == (2, False) and name in message and len(message) < 600, (argv, message)
        assert seconds < 3, argv
    assert len(outcomes) == len(cases), (cases[len(outcomes)], process.stderr[-2000:])
