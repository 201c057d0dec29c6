"""Study files, option files and data keys are read as the user wrote them."""

import io
import sys
from importlib import import_module

import pytest

from rsablate import train
from rsablate.config.command import report_user_errors
from rsablate.config.composition import compose_settings
from rsablate.errors import UserError
from rsablate.studies.request import load_study_file

CLASS_NAMES = ("010", "0.10", "No", "true")


def write_file(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def test_labels_and_names_of_a_study_keep_their_text(tmp_path, compose_request):
    text = """
name: 007
title: 1.10
settings: {baseline: No, data: {class_names: [010, 0.10, No, true]}}
rows:
  010: &first {epochs: 010}
  0.10: {<<: *first, attention: se}
  No:
"""
    request = compose_request(f"sweep={write_file(tmp_path / 'study.yaml', text)}")
    assert [row.label for row in request.rows] == ["010", "0.10", "No"]
    assert (request.study.name, request.study.title, request.common.baseline) == ("007", "1.10", "No")
    assert (request.rows[1].runs[0].epochs, request.common.data.class_names) == (10, CLASS_NAMES)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("rows:\n  1: {}\n  1: {epochs: 3}", "duplicate key 1"),
        ("settings: {recipe.lr: 1, recipe: {lr: 2}}", "recipe.lr is set twice"),
    ],
)
def test_duplicate_key_of_a_study_is_rejected(tmp_path, text, reason):
    with pytest.raises(UserError, match=f"study.yaml.*{reason}"):
        load_study_file(str(write_file(tmp_path / "study.yaml", text)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_option_file_keeps_its_header_and_class_names(tmp_path, encoding):
    text = "# @package _global_\r\nepochs: 3\r\ndata:\r\n  class_names: [010, 0.10, No, true]\r\n"
    write_file(tmp_path / "experiment/mine.yaml", text, encoding)
    settings = compose_settings(["+experiment=mine"], [tmp_path])
    assert (settings.epochs, settings.data.class_names) == (3, CLASS_NAMES)


def test_class_names_on_the_command_line_keep_their_text():
    assert compose_settings(["data.class_names=[010,0.10, No,true]"]).data.class_names == CLASS_NAMES


@pytest.mark.parametrize("command_name", ["train", "doctor", "audit"])
def test_data_root_alone_selects_the_format(tiny_data, capsys, command_name):
    import_module(f"rsablate.{command_name}").main([f"data.root={tiny_data}", "--cfg", "job"])
    assert "kind: yolo" in capsys.readouterr().out


def test_data_root_alone_selects_the_format_of_each_row(tiny_data, compose_request):
    request = compose_request("-m", "attention=none,se", f"data.root={tiny_data}")
    assert {(row.runs[0].data.kind, row.runs[0].image_size) for row in request.rows} == {("yolo", 640)}


def test_data_option_of_an_experiment_is_not_replaced(tiny_data, tmp_path):
    write_file(tmp_path / "experiment/mine.yaml", "# @package _global_\ndefaults: [{override /data: voc}]")
    assert compose_settings(["+experiment=mine", f"data.root={tiny_data}"], [tmp_path]).data.kind == "voc"


@pytest.mark.parametrize(
    "arguments", ["data=demo data.root={}", "roots.nwpu={}", "+experiment=mine", "data.root={}"]
)
def test_demo_data_never_replaces_a_directory(tmp_path, capsys, arguments):
    write_file(tmp_path / "experiment/mine.yaml", "# @package _global_\ndata: {root: somewhere}")
    with pytest.raises(SystemExit, match="2"):
        train.main(["--config-dir", str(tmp_path), *(part.format(tmp_path) for part in arguments.split())])
    assert "data=" in capsys.readouterr().err


def test_error_with_an_undecodable_path_is_printed(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BytesIO(), errors="backslashreplace"))
    with pytest.raises(SystemExit, match="2"), report_user_errors():
        raise UserError("no file \udcff.png")
    sys.stderr.flush()
    assert b"no file \\udcff.png" in sys.stderr.buffer.getvalue()
