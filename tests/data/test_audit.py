import json
from pathlib import Path

import docx
import pytest
import rsablate.conf
import yaml
from pydantic import ValidationError

from rsablate.audit import main
from rsablate.data.audit.analysis import audit_dataset
from rsablate.data.settings import DataSettings


def run_command(capsys, *arguments):
    try:
        main(list(arguments))
    except SystemExit as error:
        return error.code or 0, capsys.readouterr().out
    return 0, capsys.readouterr().out


def test_json_output_and_report_files(tmp_path, make_sample, factory, capsys):
    duplicates = {"train/images/b.jpg": factory.encode_image(), "val/images/d.jpg": factory.encode_image()}
    root = factory.write_files(tmp_path / "遥感 data [1]", make_sample("voc") | duplicates)
    status, stdout = run_command(
        capsys, "data=voc", f"data.root={root}", f"reports_dir={tmp_path / 'out'}", "json=true"
    )
    audit_results = json.loads(stdout)
    assert status == 0
    assert (audit_results["images"], audit_results["boxes"], audit_results["problems"]) == (4, 4, [])
    assert audit_results["classes"]["ship"] == {"train": 1, "val": 1, "all": 2}
    assert audit_results["splits"]["val"] == {"images": 2, "boxes": 1}
    assert audit_results["overlaps"] == [list(duplicates)]
    output_directory = tmp_path / "out" / f"audit-voc-{audit_results['fingerprint'][:8]}"
    assert audit_results["folder"] == str(output_directory)
    assert json.loads((output_directory / "audit.json").read_bytes()) == audit_results
    assert json.loads((output_directory / "split.json").read_bytes()) == {
        "train": ["train/images/a.jpg", "train/images/b.jpg"],
        "val": ["val/images/c.jpg", "val/images/d.jpg"],
    }
    figure_names = {path.name for path in output_directory.glob("pictures/*")}
    assert figure_names == {"box_sizes.png", "contact_sheet.png", "overlaps_1.png"}


def test_dataset_tables_count_instances_and_edits_are_kept(tmp_path, factory, capsys):
    splits = {
        "train": {"a": [("=a_b & <i>", 0, 0, 31, 33), ("ship", 0, 0, 32, 32)], "b": []},
        "val": {"c": [("ship", 0, 0, 8, 8), ("ship", 9, 9, 19, 19, "<difficult>1</difficult>")]},
    }
    files = factory.make_dataset_files("voc", splits)
    root = factory.write_files(
        tmp_path, {name: text and text.replace("& <i>", "&amp; &lt;i>") for name, text in files.items()}
    )
    arguments = ["data=voc", f"data.root={root}", f"reports_dir={root / 'out'}", "quick=true"]
    run_command(capsys, *arguments)
    [directory] = root.glob("out/*")
    assert (directory / "dataset.csv").read_text().splitlines() == [
        "split,class_name,images,instances,small,medium,large",
        "train,'=a_b & <i>,1,1,1,0,0",
        "train,ship,1,1,0,1,0",
        "train,,2,2,1,1,0",
        "val,'=a_b & <i>,0,0,0,0,0",
        "val,ship,1,2,2,0,0",
        "val,,1,2,2,0,0",
    ]
    markdown = (directory / "dataset.md").read_text(encoding="utf-8").replace(" ", "")
    assert "|Val|1|2|2.0|2|0|0|9.0|1|" in markdown and "|ship|2|3|1|2|2|1|0|10.0|" in markdown
    assert r"=a\_b \& \textless{}i" in (directory / "dataset.tex").read_text(encoding="utf-8")
    assert "=a_b &amp; &lt;i&gt;" in (directory / "dataset.html").read_text(encoding="utf-8")
    assert docx.Document(directory / "dataset.docx").tables[1].cell(1, 0).text == "=a_b & <i>"
    assert {path.name for path in directory.glob("figures/*")} == {"dataset.png", "dataset.pdf"}

    (directory / "dataset.tex").write_text("edited")
    _, stdout = run_command(capsys, *arguments, "json=true")  # the other command changes dataset.md too
    assert [path.read_text() for path in directory.glob("backup-*/[!.]*")] == ["edited"]
    assert json.loads(stdout)["problems"] == []  # the first audit's pictures are not read as data


def test_broken_files_are_listed_and_exit_status_is_1(tmp_path, make_sample, factory, capsys):
    broken = {"train/labels/b.txt": "ship 1 2", "val/images/d.jpg": factory.encode_image()[:1200]}
    root = factory.write_files(tmp_path / "data", make_sample("yolo") | broken)
    status, stdout = run_command(capsys, "data=yolo", f"data.root={root}", f"reports_dir={tmp_path / 'out'}")
    assert status == 1
    assert "  train/labels/b.txt, line 1: expected" in stdout
    assert "  val/images/d.jpg: cannot be decoded" in stdout
    assert len(next(tmp_path.glob("out/*/problems.txt")).read_text(encoding="utf-8").splitlines()) == 2
    assert not list(tmp_path.glob("out/*/dataset.*"))


def test_config_defaults_match_data_settings():
    base = yaml.safe_load((Path(rsablate.conf.__file__).parent / "data" / "_base.yaml").read_bytes())
    assert DataSettings(**base | {"kind": "voc"}) == DataSettings(kind="voc")


@pytest.mark.parametrize("key", ["data.split", "data.tile_size", "json"])
def test_invalid_value_error_names_full_key(capsys, key):
    with pytest.raises(SystemExit):
        main([f"{key}=wrong"])
    assert capsys.readouterr().err.startswith(f"Error: {key}=wrong: ")


def test_quick_audit_does_not_decode_images(tmp_path, make_sample, factory):
    truncated = {"val/images/d.jpg": factory.encode_image()[:1200]}
    root = factory.write_files(tmp_path, make_sample("yolo") | truncated)
    dataset = audit_dataset(DataSettings(kind="yolo", root=root), quick=True)
    assert (len(dataset.images), dataset.problems, dataset.overlaps) == (4, [], None)


@pytest.mark.parametrize(
    ("key", "value"),
    [("bands", (1, 2)), ("value_range", (5, 5)), ("value_range", (5,)), ("class_names", ("a", "a"))],
)
def test_invalid_settings_error_names_key_and_value(key, value):
    with pytest.raises(ValidationError, match=rf"data\.{key} must .* got \['?{value[0]}"):
        DataSettings(kind="voc", **{key: value})
