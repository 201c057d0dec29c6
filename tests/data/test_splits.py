"""Generated splits, and the overlap search that grouped splits depend on."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from pydantic import ValidationError

from rsablate.data.audit.analysis import audit_dataset, compute_audit_results
from rsablate.data.dataset import load_dataset
from rsablate.data.settings import DataSettings
from rsablate.data.splits import assign_groups
from rsablate.errors import UserError

LABEL_LINE = "0 .5 .5 .25 .25\n"


def encode_jpeg(pixels):
    return cv2.imencode(".jpg", pixels)[1].tobytes()


@pytest.fixture(scope="module")
def overlapping_root(tmp_path_factory, factory):
    """Twelve training images with one identical patch. Five of them overlap a validation image."""
    terrains = [factory.draw_terrain(seed) for seed in range(12)]
    for terrain in terrains:
        terrain[150:200, 150:200] = factory.draw_terrain(99, 50)
    rotated = cv2.warpAffine(terrains[1], cv2.getRotationMatrix2D((150, 150), 37, 1), (420, 420))
    train_images = [terrain[:280, :280] for terrain in terrains]
    val_images = [
        terrains[0][110:390, 90:370],
        rotated[:280, :280],
        train_images[2][:, ::-1],
        cv2.resize(train_images[3], (200, 200)),
        train_images[4],
    ]
    files = {}
    for split, views in (("train", train_images), ("val", val_images)):
        for number, view in enumerate(views):
            files |= {
                f"images/{split}/{number}.jpg": encode_jpeg(view),
                f"labels/{split}/{number}.txt": LABEL_LINE,
            }
    return factory.write_files(tmp_path_factory.mktemp("ground"), files)


def test_translated_rotated_mirrored_scaled_and_duplicate_images_overlap(overlapping_root):
    settings = DataSettings(kind="yolo", root=overlapping_root)
    audit_results = compute_audit_results(audit_dataset(settings, quick=False))
    assert audit_results["overlaps"] == [[f"images/train/{n}.jpg", f"images/val/{n}.jpg"] for n in range(5)]
    assert audit_results["overlaps_across_splits"] == audit_results["overlaps"]
    assert "5 of 5 val images overlap a training image" in load_dataset(settings).format_summary()[-1]


def test_grouped_split_keeps_overlapping_images_together(overlapping_root):
    distinct_splits = set()
    for seed in range(5):
        dataset = load_dataset(
            DataSettings(kind="yolo", root=overlapping_root, split="grouped", split_seed=seed)
        )
        split = dataset.images.set_index("image")["split"]
        assert all(split[f"images/train/{n}.jpg"] == split[f"images/val/{n}.jpg"] for n in range(5))
        distinct_splits.add(tuple(split))
    assert len(distinct_splits) > 1


def test_predefined_split_skips_overlap_search(load_files, make_sample):
    dataset = load_files("yolo", make_sample("yolo") | {"val/images/unsearched.jpg": None})
    assert dataset.overlaps is None
    assert "rsablate.audit" in dataset.format_summary()[-1]


def test_generated_split_is_cached_and_deterministic(overlapping_root, tmp_path, monkeypatch):
    settings = DataSettings(kind="yolo", root=overlapping_root, split="random", ratios=(7, 2, 1))
    first = load_dataset(settings)
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path))
    assert load_dataset(settings).fingerprint == first.fingerprint
    assert len(list(tmp_path.glob("splits/*.json"))) == 1
    assert first.images["split"].value_counts().to_dict() == {"train": 12, "val": 3, "test": 2}
    assert first.scored_split == "test"


@pytest.mark.parametrize("seed", range(10))
def test_every_split_has_every_class_and_requested_size(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 1, 1, 2, 6], 200)
    box_counts = rng.poisson([3, 0.3, 0.1, 0], (200, 4))
    box_counts[rng.choice(200, 3, replace=False), 3] = 1
    assignment = assign_groups(sizes, box_counts, np.array([7, 2, 1]), seed)
    assert all(box_counts[assignment == split].sum(axis=0).all() for split in range(3))
    assert np.bincount(assignment, sizes) / sizes.sum() == pytest.approx([0.7, 0.2, 0.1], abs=0.02)


def test_oversized_group_and_singleton_class_are_assigned_to_train():
    box_counts = np.array([[9, 0]] + [[1, 0]] * 9 + [[0, 1]])
    for seed in range(5):
        assignment = assign_groups(np.array([30] + [1] * 10), box_counts, np.array([8, 0, 2]), seed)
        assert (assignment[0], assignment[-1], set(assignment)) == (0, 0, {0, 2})


def test_empty_scored_split_is_rejected(load_files, factory):
    files = {f"images/{n}.jpg": factory.encode_image() for n in range(6)} | {
        f"labels/{n}.txt": LABEL_LINE for n in range(6)
    }
    with pytest.raises(UserError, match=r"leaves none for val.*Overlapping images"):
        load_files("yolo", files)
    with pytest.raises(UserError, match=r"val split .* has no box"):
        load_files("yolo", {f"labels/{n}.txt": "" for n in range(5)}, split="random")


@pytest.mark.parametrize("ratios", [(0, 1, 1), (1, 0, 0), (8, 2), (8, -1, 2)])
def test_invalid_ratios_are_rejected(ratios):
    with pytest.raises(ValidationError, match="ratios"):
        DataSettings(kind="demo", ratios=ratios)


def test_duplicate_files_across_splits_are_reported_without_search(load_files, make_sample, factory):
    duplicates = dict.fromkeys(("train/images/a.jpg", "val/images/c.jpg"), factory.encode_image(seed=77))
    dataset = load_files("yolo", make_sample("yolo") | duplicates)
    assert dataset.overlaps is None
    assert "1 of 2 val images overlap a training image" in dataset.format_summary()[-1]


def test_ratios_with_predefined_split_log_warning(load_files, make_sample, caplog):
    load_files("yolo", make_sample("yolo"))
    assert not caplog.text
    load_files("yolo", {}, ratios=[7, 1, 2])
    assert "data.ratios is not used" in caplog.text


def test_narrow_overlap_is_detected(tmp_path, factory):
    terrain = factory.draw_terrain(5, 1000)
    views = {"train": terrain[:500, :520], "val": terrain[:500, 484:]}
    for split, view in views.items():
        factory.write_files(
            tmp_path, {f"images/{split}/1.jpg": encode_jpeg(view), f"labels/{split}/1.txt": LABEL_LINE}
        )
    assert audit_dataset(DataSettings(kind="yolo", root=tmp_path), quick=False).overlaps.tolist() == [[0, 1]]


def test_only_overlaps_with_training_images_are_leaks(load_files, make_sample):
    dataset = load_files("yolo", make_sample("yolo"))  # images 0 and 1 are in train, 2 and 3 in val
    dataset = replace(dataset, overlaps=np.array([[0, 1], [1, 2], [2, 3]]))
    assert dataset.find_leaked_images().tolist() == [2]
    cross_split_pairs = compute_audit_results(dataset)["overlaps_across_splits"]
    assert cross_split_pairs == [["train/images/b.jpg", "val/images/c.jpg"]]


def test_assignment_is_pinned():
    """The fingerprints of stored runs depend on this result. If it changes, so must SPLIT_CACHE_VERSION."""
    index = np.arange(30)
    box_counts = np.column_stack([index % 5, index % 3 == 0, index % 7 == 0])
    assignment = assign_groups(1 + index % 4 // 3, box_counts, np.array([6, 3, 1]), seed=0)
    assert "".join(map(str, assignment)) == "110210020010000001001000100111"
