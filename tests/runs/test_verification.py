"""Stored files are verified before use, and none selects a path outside the output directory."""

import errno
import json
import shutil

import pytest

from rsablate.errors import UserError
from rsablate.runs.result import RunResult
from rsablate.runs.store import RunStore
from rsablate.runs.study import Row, Study

RUN_ID = "0123456789abcdef"


@pytest.fixture
def run(tmp_path):
    directory = RunStore(tmp_path / "runs").get_run_directory(RUN_ID)
    directory.path.mkdir(parents=True)
    directory.curve_file.write_text("epoch,loss\n1,0.5\n")
    metrics = dict.fromkeys(["precision", "recall", "map50", "map"], 0.5)
    fields = {"choices": {}, "params": 1, "gflops": 1, "num_classes": 1, "settings": {}, "provenance": {}}
    directory.write_result(RunResult(id=RUN_ID, seed=0, metrics=metrics, **fields))
    return directory


def edit_json(path, **updates):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | updates))


def test_edited_result_is_rejected_and_is_not_trained_over(run):
    edit_json(run.result_file, seed=1, settings={"attention": {"_target_": "pathlib.Path.touch"}})
    for read in (run.read_result, run.is_finished):
        with pytest.raises(UserError, match=r"result\.json was modified.*`_target_: pathlib\.Path\.touch`"):
            read()


def test_reformatted_result_is_accepted(run):
    run.result_file.write_text(json.dumps(json.loads(run.result_file.read_bytes()), sort_keys=True))
    assert run.read_result().metrics["map50"] == 0.5


def test_result_in_the_directory_of_another_run_is_rejected(run):
    store = RunStore(run.path.parent)
    for name in ("f" * 16, "a copy"):
        shutil.copytree(run.path, store.root / name)
    assert store.get_run_directory("a copy").read_result().id == RUN_ID
    with pytest.raises(UserError, match=f"belongs to the run {RUN_ID}"):
        store.get_run_directory("f" * 16).read_result()


@pytest.mark.parametrize("name", ["../outside", "/outside", "C:outside", "..\\outside", "..", ""])
def test_stored_id_cannot_be_a_path(run, name):
    edit_json(run.result_file, id=name, checksum=None)
    with pytest.raises(UserError, match="damaged: id"):
        run.read_result()
    with pytest.raises(ValueError, match="file name"):
        Row(values={}, runs={0: name})


def test_edited_file_of_a_run_is_rejected(run):
    assert run.verify_file(run.curve_file) == run.curve_file
    run.curve_file.write_text("epoch,loss\n1,0.4\n")
    with pytest.raises(UserError, match=r"curve\.csv is damaged"):
        run.verify_file(run.curve_file)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"cause": 3}', '{"cause": ""}', "[" * 100_000])
def test_damaged_failure_record_names_its_file(run, content):
    run.failure_file.write_text(content)
    assert str(run.failure_file) in run.read_failure_cause()


@pytest.mark.parametrize("updates", [{"name": "../outside"}, {"baseline": 1}, {"baseline": -1}, {"rows": []}])
def test_invalid_study_record_is_rejected_without_a_checksum(tmp_path, updates):
    store, study = RunStore(tmp_path), Study(name="a", command="", axes=[], rows=[Row(values={}, runs={})])
    store.save_study(study)
    [path] = store.list_study_files()
    assert store.read_study(path) == study
    edit_json(path, **updates, checksum=None)
    with pytest.raises(UserError, match=r"a\.json is damaged"):
        store.read_study(path)


def test_attempt_does_not_write_through_links(run, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "thesis.txt").write_text("text")
    try:
        run.running_file.symlink_to(outside / "thesis.txt")
        run.log_file.symlink_to(outside / "thesis.txt")
        run.code_path.symlink_to(outside, target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot create symbolic links")
    run.prepare_attempt()
    run.mark_running(0)
    assert (outside / "thesis.txt").read_text() == "text"
    assert not run.log_file.exists() and not run.code_path.exists()


def test_file_system_without_locks_is_an_error_and_leaves_no_soft_lock(run, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with (
        pytest.raises(OSError, match="does not support file locks"),
        RunStore(run.path.parent).claim_run(RUN_ID),
    ):
        pass
