"""The public releases in ../shared/data. These tests are skipped without them."""

import tarfile
from collections import Counter

import pytest

from rsablate.data.audit.analysis import audit_dataset, compute_audit_results
from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings


def test_nwpu_counts(shared_data):
    root = shared_data / "nwpu-vhr10"
    native = load_dataset(DataSettings(kind="nwpu", root=root, split="random"))
    assert native.count_boxes_per_class().sum(axis=1).tolist() == [
        757,
        302,
        655,
        390,
        524,
        159,
        163,
        224,
        124,
        598,
    ]
    assert native.images["split"].value_counts().to_dict() == {"train": 520, "val": 130}
    labels = shared_data / "nwpu-vhr10-coco.json"
    relabelled = load_dataset(DataSettings(kind="coco", root=root, annotations=labels, split="random"))
    assert (len(relabelled.images), len(relabelled.boxes)) == (650, 3921)


@pytest.mark.slow
def test_known_overlaps_are_found_and_kept_together(shared_data):
    root = shared_data / "nwpu-640"
    audit_results = compute_audit_results(audit_dataset(DataSettings(kind="yolo", root=root), quick=False))
    image_number_pairs = {
        frozenset(int(path[-7:-4]) for path in pair) for pair in audit_results["overlaps_across_splits"]
    }
    assert image_number_pairs >= set(map(frozenset, [(299, 307), (42, 31), (224, 223)]))
    assert 140 < len(audit_results["overlaps"]) < 180
    assert (
        compute_audit_results(load_dataset(DataSettings(kind="yolo", root=root, split="grouped")))[
            "overlaps_across_splits"
        ]
        == []
    )


@pytest.mark.slow
def test_dior_labels(shared_data, tmp_path, factory):
    with tarfile.open(shared_data / "dior-labels.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    image_bytes = factory.encode_image(800, 800)[:2000]  # only the header is read
    factory.write_files(
        tmp_path, {f"DIOR/JPEGImages/{number:05}.jpg": image_bytes for number in range(1, 23_464)}
    )
    dataset = load_dataset(DataSettings(kind="dior", root=tmp_path))
    assert dataset.images["split"].value_counts().to_dict() == {"train": 5862, "val": 5863, "test": 11_738}
    assert len(dataset.boxes) == 192_472 - 8
    kinds = Counter(problem.kind.name for problem in dataset.problems)
    assert kinds == {"empty_box": 7, "duplicate_box": 1, "wrong_size": 33}
