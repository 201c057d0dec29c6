"""Starting weights that were trained on held-out images are rejected, and `score` leaves those images out."""

import json
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from rsablate import score, train
from rsablate.config.command_line import parse_command_line
from rsablate.data.demo import write_scenes
from rsablate.errors import UserError
from rsablate.files import compute_file_digest, read_json
from rsablate.runs.store import RunStore
from rsablate.runs.weights_file import load_class_names
from rsablate.studies.plan import make_plan
from rsablate.studies.preflight import check_starting_weights
from rsablate.studies.request import build_request

TINY_RUN = (
    *("model.widths=[8,16,16,32,32]", "model.neck_widths=[16,32,32]", "model.depths=[1,1,1,1]"),
    *("image_size=64", "batch_size=4", "epochs=1", "device=cpu", "precision=fp32", "threads=1", "data=yolo"),
)


def write_dataset(root, pool, train_indices, val_indices, transform=None):
    """Write the scenes of `pool` with these indices. `transform` makes renamed JPEG copies of them."""
    for split, indices in (("train", train_indices), ("val", val_indices)):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for index in indices:
            source, stem = pool / f"images/train/{index:03}.png", f"scene{index}"
            if transform:
                transform(Image.open(source)).save(root / f"images/{split}/{stem}.jpg", quality=70)
            else:
                shutil.copy(source, root / f"images/{split}/{stem}.png")
            shutil.copy(pool / f"labels/train/{index:03}.txt", root / f"labels/{split}/{stem}.txt")
    return f"data.root={root}"


@pytest.fixture(scope="module")
def lineage(tmp_path_factory):
    """A parent run trained on scenes 0 to 3, and its child, fine-tuned on 4 to 7."""
    root = tmp_path_factory.mktemp("lineage")
    write_scenes(root / "pool", {"train": 14})
    runs, weights = [], []
    for name, indices in (("parent", range(4)), ("child", range(4, 8))):
        data = write_dataset(root / name, root / "pool", indices, [12, 13])
        train.main([*TINY_RUN, data, *weights, f"runs_dir={root / 'runs'}"])
        runs += [path.parent for path in root.glob("runs/*/result.json") if path.parent not in runs]
        weights = [f"weights={runs[-1]}"]
    return SimpleNamespace(root=root, pool=root / "pool", parent=runs[0], child=runs[1])


@pytest.fixture
def format_1_lineage(lineage, tmp_path):
    """Copies of the runs whose weights, like those of format 1, have no record of their images."""
    runs, parent_digest = [], None
    for source in (lineage.parent, lineage.child):
        run = shutil.copytree(source, tmp_path / "runs" / source.name)
        torch.save(torch.load(run / "weights.pt"), run / "weights.pt")
        result = read_json(run / "result.json") | {"format": 1, "file_digests": {}}
        del result["checksum"]
        result["settings"]["weights"], parent_digest = parent_digest, compute_file_digest(run / "weights.pt")
        (run / "result.json").write_text(json.dumps(result))
        runs.append(run)
    return SimpleNamespace(parent=runs[0], child=runs[1])


def check_plan(tmp_path, *arguments):
    argv = [*TINY_RUN, f"runs_dir={tmp_path / 'runs'}", *arguments]
    check_starting_weights(make_plan(build_request(parse_command_line("train", argv))))


def test_training_rejects_images_of_the_run_and_of_its_ancestors(lineage, tmp_path, capsys):
    data = write_dataset(tmp_path / "data", lineage.pool, [8, 9], [0, 4, 5, 10])
    with pytest.raises(SystemExit, match="2"):
        train.main([*TINY_RUN, data, f"weights={lineage.child}", f"runs_dir={tmp_path / 'runs'}"])
    assert "3 of the 4 val images" in capsys.readouterr().err and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "transform",
    [lambda image: image.resize((150, 150)), lambda image: image.transpose(Image.Transpose.ROTATE_90)],
    ids=["resized", "rotated"],
)
def test_copied_weights_recognize_copied_images(lineage, tmp_path, transform):
    weights = shutil.copy(lineage.child / "weights.pt", tmp_path / "best.pt")
    data = write_dataset(tmp_path / "data", lineage.pool, [8, 9], [0, 4, 10, 11], transform)
    with pytest.raises(UserError, match=r"2 of the 4 val images.*scene0\.jpg"):
        check_plan(tmp_path, data, f"weights={weights}")


def test_duplicate_within_the_dataset_does_not_prevent_fine_tuning(lineage, tmp_path):
    data = write_dataset(tmp_path / "data", lineage.pool, [0, 1], [0, 12])
    check_plan(tmp_path, data, f"weights={lineage.parent}")
    with pytest.raises(UserError, match="1 of the 2 val images"):
        check_plan(
            tmp_path, write_dataset(tmp_path / "b", lineage.pool, [1], [0, 12]), f"weights={lineage.parent}"
        )


def test_lineage_of_format_1_is_reconstructed_from_the_store(lineage, format_1_lineage, tmp_path):
    weights = shutil.copy(format_1_lineage.child / "weights.pt", tmp_path / "best.pt")
    data = write_dataset(tmp_path / "data", lineage.pool, [8, 9], [0, 4, 10])
    with pytest.raises(UserError, match="2 of the 3 val images"):
        check_plan(tmp_path, data, f"weights={weights}")


def run_score(capsys, tmp_path, *arguments):
    capsys.readouterr()
    score.main([*arguments, f"reports_dir={tmp_path / 'reports'}", "device=cpu", "json=true"])
    return json.loads(capsys.readouterr().out)


def test_score_leaves_out_the_images_of_every_ancestor(lineage, tmp_path, capsys):
    leaked = write_dataset(tmp_path / "leaked", lineage.pool, [8], [0, 4, 10, 11])
    clean = write_dataset(tmp_path / "clean", lineage.pool, [8], [10, 11])
    output, expected = (
        run_score(capsys, tmp_path, f"run={lineage.child}", "data=yolo", data) for data in (leaked, clean)
    )
    assert output["datasets"][0]["trained_on"] == ["images/val/scene0.png", "images/val/scene4.png"]
    assert output["runs"][0]["protocol"] == expected["runs"][0]["protocol"]
    assert output["runs"][0]["metrics"] == expected["runs"][0]["metrics"]
    for name in ("table.md", "table.csv", "table.tex", "report.html"):
        assert "2 trained-on images left out" in Path(output["folder"], name).read_text("utf-8")


def test_score_states_that_a_lost_ancestor_is_unknown(lineage, format_1_lineage, tmp_path, capsys):
    shutil.rmtree(format_1_lineage.parent)
    output = run_score(capsys, tmp_path, f"run={format_1_lineage.child}")
    assert output["datasets"][0]["held_out"] is None
    assert "not known to be held out" in Path(output["folder"], "table.csv").read_text("utf-8")


def test_damaged_record_is_rejected(lineage, tmp_path):
    content = bytearray((lineage.child / "weights.pt").read_bytes())
    content[zipfile.ZipFile(lineage.child / "weights.pt").infolist()[-1].header_offset + 200] ^= 1
    (tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(UserError, match=r"best\.pt is damaged"):
        check_plan(tmp_path, f"data.root={lineage.root / 'child'}", f"weights={tmp_path / 'best.pt'}")


def test_corrected_val_label_scores_the_stored_weights(lineage, tmp_path, capsys):
    shutil.copytree(lineage.parent, tmp_path / "runs" / lineage.parent.name)
    data = shutil.copytree(lineage.root / "parent", tmp_path / "data")
    (data / "labels/val/scene12.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    train.main([*TINY_RUN, f"data.root={data}", f"runs_dir={tmp_path / 'runs'}"])
    assert "1 to score from stored weights, 0 to train" in "".join(capsys.readouterr())
    first, second = (read_json(path) for path in sorted(tmp_path.glob("runs/**/result.json"), reverse=True))
    assert first["protocol"]["boxes"] != second["protocol"]["boxes"]
    assert second["provenance"]["data_root"] == str(data)
    assert first["provenance"]["data_fingerprint"] != second["provenance"]["data_fingerprint"]


def test_copied_weights_keep_their_class_names(lineage, format_1_lineage, tmp_path):
    expected = read_json(lineage.parent / "result.json")["class_names"]
    for run, store in ((lineage.parent, tmp_path / "none"), (format_1_lineage.parent, tmp_path / "runs")):
        weights = Path(shutil.copy(run / "weights.pt", tmp_path / "best.pt"))
        assert load_class_names(weights, RunStore(store)) == expected
