from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

from rsablate.errors import UserError
from rsablate.reporting.analysis import analyse_study
from rsablate.reporting.build import write_report
from rsablate.reporting.tables.contents import build_document
from rsablate.runs.latency_records import Timing, hash_architecture, write_timing

TWO_ROWS = {"attention": ["none", "se"]}
SCORES = [[0.70, 0.72, 0.74], [0.751, 0.770, 0.789]]


class TableView(dict):
    """The cells of `table`, by column heading."""

    def __init__(self, table):
        super().__init__({column.heading: column.cells for column in table.all_columns})
        self.table = table
        self.bold_rows = {column.heading: column.bold for column in table.columns}


@pytest.fixture
def build_tables(study_factory):
    """A function that returns a study's tables, by title."""

    def build_views(study, failures=None):
        document = build_document(analyse_study(study_factory.store, study, failures or {}, "map50"))
        return {table.title: TableView(table) for table in document.tables}

    return build_views


def test_comparison_has_mean_sd_bold_and_verdict(study_factory, build_tables):
    views = build_tables(study_factory.create_study(TWO_ROWS, SCORES))
    main, differences = views["Comparison"], views["Difference from No attention"]
    assert main["Attention"] == ["No attention", "SE"]
    assert main["mAP50"] == ["72.0 ± 2.0", "77.0 ± 1.9"]
    assert (main.bold_rows["mAP50"], main.bold_rows["GFLOPs"]) == ([1], [0])
    assert views["Errors and object sizes"].bold_rows["Misses"] == [1]
    assert (differences["Δ mAP50"], differences["Verdict"]) == (["+5.00"], ["better"])
    assert differences["95% interval"] == ["[+4.75, +5.25]"]
    assert main["Params (M)"] == ["3.013", "3.021"]
    assert views["Errors and object sizes"].bold_rows["False alarms"] == []  # all rows tie
    assert "this split only" in differences.table.caption
    for fact in ("NWPU VHR-10", "val split", "fast recipe", "30 epochs", "320 px", "seeds 0, 1, 2", "0.25"):
        assert fact in main.table.caption


def test_one_seed_has_no_interval_or_verdict(study_factory, build_tables):
    views = build_tables(study_factory.create_study(TWO_ROWS, [[0.2], [0.9]]))
    assert views["Comparison"]["mAP50"] == ["20.0", "90.0"]
    assert views["Difference from No attention"]["Verdict"] == ["no verdict"]
    assert "95% interval" not in views["Difference from No attention"]


def test_grid_of_binary_slots_is_an_ablation_table(study_factory, build_tables):
    views = build_tables(
        study_factory.create_study({"attention": ["smca", "none"], "box_loss": ["ciou", "siou"]}, baseline=2)
    )
    assert views["Ablation"]["SMCA"] == ["✓", "✓", "–", "–"]
    assert views["Ablation"]["SIoU"] == ["–", "✓", "–", "✓"]
    assert views["Difference from YOLOv8n"]["Variant"] == ["SMCA", "SMCA + SIoU", "SIoU"]
    assert views["Main effects and interactions"]["Effect"] == ["SMCA", "SIoU", "SMCA × SIoU"]


def test_labelled_rows_inherit_unset_keys_from_their_runs(study_factory, build_tables):
    rows = [{}, {"attention": "se"}, {"attention": "se", "box_loss": "siou"}]
    main = build_tables(study_factory.create_study(rows, labels=["Base", "A", "A + B"]))["Ablation"]
    assert (main["Variant"], main["SE"], main["SIoU"]) == (
        ["Base", "A", "A + B"],
        ["–", "✓", "✓"],
        ["–", "–", "✓"],
    )


def test_per_class_table_kind_shows_ap_per_class(study_factory, build_tables):
    main = next(iter(build_tables(study_factory.create_study(TWO_ROWS, SCORES, table="per_class")).values()))
    assert main["ship"] == ["71.0 ± 2.0", "76.0 ± 1.9"]


def test_rows_are_compared_only_within_their_dataset(study_factory, build_tables):
    scores = [[0.9, 0.9], [0.5, 0.5], [0.8, 0.8], [0.6, 0.6]]
    views = build_tables(
        study_factory.create_study(
            {"model": ["yolov3", "yolov8n"], "data": ["rsod", "nwpu"]}, scores, baseline=2
        )
    )
    assert views["Models"]["Dataset"] == ["RSOD", "RSOD", "NWPU VHR-10", "NWPU VHR-10"]
    assert views["Models"].bold_rows["mAP50"] == [0, 3]
    assert views["Difference from YOLOv8n"]["Δ mAP50"] == ["+10.00", "−10.00"]
    assert "data or its split differs" in views["Models"].table.notes[0]


def test_swept_split_or_evaluation_key_is_stated(study_factory, build_tables):
    views = build_tables(study_factory.create_study({"data.split_seed": [0, 1]}))
    assert views["Comparison"]["Dataset"] == [f"NWPU VHR-10 (data.split_seed={n})" for n in (0, 1)]
    assert not any(title.startswith("Difference") for title in views)
    notes = build_tables(study_factory.create_study({"evaluation.nms_iou": [0.5, 0.7]}))[
        "Comparison"
    ].table.notes
    assert "evaluation.nms_iou changes how detections are scored" in notes[0]


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("provenance", "data_fingerprint"),
        ("provenance", "numerics"),
        ("provenance", "code"),
        ("settings", "precision"),
        ("settings", "epochs"),
    ],
)
def test_runs_with_different_conditions_are_not_averaged(study_factory, build_tables, section, key):
    study = study_factory.create_study(TWO_ROWS, SCORES)
    study_factory.edit_result(study, 0, 0, section, **{key: 2 if key == "numerics" else "other"})
    main = build_tables(study)["Comparison"]
    assert (main["n"][0], main["mAP50"][0]) == ("2 (1 left out)", "73.0 ± 1.4")
    assert main.table.notes == [f"No attention, seed 0, left out: it differs from seed 1 in {key}"]


def test_unequal_pretrained_fractions_are_flagged(study_factory, build_tables):
    study = study_factory.create_study(TWO_ROWS, seed_count=1)
    for index, fraction in enumerate((1.0, 0.56)):
        study_factory.edit_result(study, index, 0, pretrained_share=fraction)
    assert "No attention 100.0%; SE 56.0%" in build_tables(study)["Comparison"].table.notes[0]


def test_missing_runs_are_listed_with_their_cause(study_factory, build_tables):
    study = study_factory.create_study({"attention": ["none", "se", "ca", "cbam", "eca"]}, seed_count=1)
    run_files = [study_factory.store.get_run_directory(row.runs[0]) for row in study.rows]
    for files in run_files[:3]:
        files.result_file.unlink()
    run_files[0].record_failure("the loss is not finite")
    run_files[3].result_file.write_text('{"format": 1, "id"')
    main = build_tables(study, {study.rows[1].runs[0]: "its process died"})["Comparison"]
    assert main["n"] == ["0 (1 failed)", "0 (1 failed)", "0 (1 unfinished)", "0 (1 damaged)", "1"]
    assert main["mAP50"][:4] == ["–"] * 4
    notes = "\n".join(main.table.notes)
    for cause in (
        "No attention, seed 0, failed: the loss is not",
        "its process died",
        str(run_files[3].result_file),
    ):
        assert cause in notes


@pytest.mark.parametrize(
    "metrics",
    [None, {}, {"map50": "high"}, dict.fromkeys(["precision", "recall", "map50", "map"], float("nan"))],
)
def test_invalid_metrics_mark_run_as_damaged(study_factory, build_tables, metrics):
    study = study_factory.create_study(TWO_ROWS)
    study_factory.edit_result(study, 1, 0, metrics=metrics)
    assert build_tables(study)["Comparison"]["n"] == ["3", "2 (1 damaged)"]


def test_demo_data_is_labelled_in_every_table(study_factory, build_tables):
    views = build_tables(study_factory.create_study({"data": ["demo"], **TWO_ROWS}, axes=["attention"]))
    assert len(views) == 5
    assert [title for title, view in views.items() if "Demo data" not in view.table.caption] == ["Cost"]


def store_timing(study_factory, study, device, rounds_by_row):
    speeds = {
        hash_architecture(study_factory.get_run_files(study, index).read_result()): {
            "fps": rounds,
            "fps_with_nms": [fps - 10 for fps in rounds],
        }
        for index, rounds in rounds_by_row.items()
    }
    write_timing(study_factory.store, Timing(device=device, speeds=speeds))


def test_fps_comes_with_its_spread_from_the_one_timing_that_covers_most_rows(study_factory, build_tables):
    study = study_factory.create_study({"attention": ["none", "se", "ca"]})
    store_timing(study_factory, study, "GPU", {2: [300, 300]})
    store_timing(study_factory, study, "Laptop CPU", {2: [87, 87]})
    store_timing(study_factory, study, "Laptop CPU", {0: [29, 30, 31], 1: [28, 30, 32]})
    views = build_tables(study)
    assert views["Comparison"]["FPS"] == ["30.0 ± 1.0", "30.0 ± 2.0", "–"]
    assert views["Cost"]["FPS with NMS"] == ["20.0 ± 1.0", "20.0 ± 2.0", "–"]
    assert "on Laptop CPU. Rows were timed together, in 3 interleaved" in views["Comparison"].table.caption


PUBLISHED_TITLE = "Ours beside the published figures"


def test_published_values_require_same_detector_and_dataset(study_factory, build_tables):
    grid = {"model": ["yolov7_tiny", "yolov6n"], "data": ["rsod", "nwpu", "demo"]}
    view = build_tables(study_factory.create_study(grid, published="kuang_table5"))[PUBLISHED_TITLE]
    assert view["Dataset"] == ["RSOD", "RSOD", "NWPU VHR-10", "NWPU VHR-10"]
    assert view["mAP50 published"] == ["94.8", "–", "88.2", "–"]
    assert "Kuang et al. 2025" in view.table.caption
    assert PUBLISHED_TITLE not in build_tables(
        study_factory.create_study(grid | {"data": ["nwpu"]}, published="kuang_table1")
    )


def test_published_differences_are_compared_with_measured_differences(study_factory, build_tables):
    study_factory.class_names = ["aircraft", "oiltank", "overpass", "playground"]
    rows = [{"data": "rsod"}, {"data": "rsod", "attention": "ema", "neck": "slim_pan", "box_loss": "wiou"}]
    view = build_tables(
        study_factory.create_study(rows, SCORES, labels=["Base", "Full"], published="cheng_table3")
    )[PUBLISHED_TITLE]
    assert (view["Δ mAP50 ours"], view["Δ mAP50 published"]) == (["–", "+5.0"], ["–", "+2.3"])


def test_published_class_scores_are_compared_with_measured_scores(study_factory, build_tables):
    study_factory.class_names = ["aircraft", "oiltank", "overpass", "playground"]
    view = build_tables(study_factory.create_study([{"data": "rsod"}], [[0.7]], published="kuang_table2"))[
        PUBLISHED_TITLE
    ]
    assert (view["oiltank ours"], view["oiltank published"]) == (["69.0"], ["97.4"])


def test_unknown_published_table_is_rejected(study_factory, build_tables):
    with pytest.raises(UserError, match="kuang_table1"):
        build_tables(study_factory.create_study(TWO_ROWS, published="kuang1"))


@pytest.mark.parametrize(
    ("shared", "swept", "labels"),
    [
        ({"box_loss": "siou"}, {"neck": ["pan", "slim_pan"]}, ["YOLOv8n + SIoU", "Slim-PAN"]),
        ({"model": "yolov6n"}, {"upsampler": ["transposed", "nearest"]}, ["YOLOv6n", "Nearest"]),
        ({}, {"preset": ["none", "scs_yolo"]}, ["No preset", "SCS-YOLO + No attention"]),
    ],
)
def test_modified_row_is_not_labelled_as_unmodified_detector(
    study_factory, build_tables, shared, swept, labels
):
    (axis,) = swept
    rows = [shared | {"attention": "none", axis: option} for option in swept[axis]]
    views = build_tables(study_factory.create_study(rows, axes=[axis, "attention"]))
    assert views["Cost"]["Variant"] == labels


def test_runs_with_same_fingerprint_and_different_data_keys_are_averaged(study_factory, build_tables):
    study = study_factory.create_study(TWO_ROWS, SCORES)
    study_factory.edit_result(study, 0, 0, "settings", "data", split="grouped")
    assert build_tables(study)["Comparison"]["n"] == ["3", "3"]


def test_fps_tie_between_devices_selects_the_faster(study_factory, build_tables):
    study = study_factory.create_study([{}], seed_count=1)
    for device, fps in (("CPU", 30), ("GPU", 300)):
        store_timing(study_factory, study, device, {0: [fps]})
    assert build_tables(study)["Cost"]["FPS"] == ["300.0"]


def test_preset_is_not_inherited_from_a_run(study_factory):
    study = study_factory.create_study([{"preset": "scs_yolo"}], seed_count=1)
    study.rows[0].values.clear()
    (variant,) = analyse_study(study_factory.store, study, {}, "map50").variants
    assert (variant.get_axis_value("preset"), variant.get_axis_value("epochs")) == (None, 30)


def test_repeated_label_is_extended_with_the_swept_value(study_factory, build_tables):
    study = study_factory.create_study({"attention": ["se"], "epochs": [10, 20]}, labels=["A", "A"])
    assert build_tables(study)["Comparison"]["Variant"] == ["A, epochs=10", "A, epochs=20"]


def test_differing_precision_is_flagged_unless_it_is_an_axis(study_factory, build_tables):
    rows = [{"attention": "none", "precision": "fp32"}, {"attention": "se", "precision": "bf16"}]
    assert build_tables(study_factory.create_study(rows))["Comparison"].table.notes == []
    assert build_tables(study_factory.create_study(rows, axes=["attention"]))["Comparison"].table.notes == [
        "Rows also differ in floating-point precision: No attention fp32; SE bf16."
    ]


def test_caption_gives_the_range_of_confidence_thresholds(study_factory, build_tables):
    study = study_factory.create_study(TWO_ROWS, seed_count=1)
    assert "taken at confidence 0.25. " in build_tables(study)["Comparison"].table.caption
    study_factory.edit_result(study, 1, 0, "metrics", confidence=0.412)
    assert "(0.25 to 0.41)." in build_tables(study)["Comparison"].table.caption


def test_each_dataset_block_starts_with_a_rule(study_factory, build_tables):
    rows = [{"data": "rsod"}, {"data": "rsod", "attention": "se"}, {"data": "nwpu"}]
    assert build_tables(study_factory.create_study(rows, seed_count=1))["Comparison"].table.breaks == [2]


def test_interaction_verdict_is_a_sign_and_main_effect_verdict_a_comparison(study_factory, build_tables):
    scores = np.array([0.5, 0.4, 0.6, 0.52])[:, None] + np.random.default_rng(0).normal(0, 1e-4, (4, 3))
    study = study_factory.create_study(TWO_ROWS | {"box_loss": ["ciou", "siou"]}, scores)
    effects = build_tables(study)["Main effects and interactions"]
    assert effects["Verdict"] == ["better", "worse", "positive"]


def test_key_without_effect_does_not_exclude_a_seed(study_factory, build_tables):
    study = study_factory.create_study(TWO_ROWS, SCORES)
    for seed in study.rows[0].runs:
        study_factory.edit_result(
            study, 0, seed, "settings", "recipe", optimizer="sgd", squares_momentum=seed
        )
    assert build_tables(study)["Comparison"]["n"][0] == "3"


def test_new_slots_and_levels_have_readable_labels(study_factory, build_tables):
    grid = {"bottleneck": ["model_default", "faster"], "levels": [[3, 4, 5], [2, 3, 4, 5]]}
    views = build_tables(study_factory.create_study({"model": ["yolo11n"], **grid}, axes=list(grid)))
    assert views["Ablation"]["Faster bottleneck"] == ["–", "–", "✓", "✓"]
    assert views["Ablation"]["P2-P5"] == ["–", "✓", "–", "✓"]
    assert views["Cost"]["Variant"] == ["YOLO11n", "P2-P5", "Faster bottleneck", "Faster bottleneck + P2-P5"]

    second = "attention@second.attention"
    grid = {"head": ["model_default", "seam", "dyhead"], second: ["none", "cbam"]}
    views = build_tables(study_factory.create_study(grid, seed_count=1))
    assert views["Comparison"]["Head"][::2] == ["Default", "SEAM", "DyHead"]
    assert views["Comparison"]["Second attention"][:2] == ["None", "CBAM"]
    assert views["Cost"]["Variant"][:4] == [
        "YOLOv8n",
        "CBAM (second)",
        "SEAM head",
        "SEAM head + CBAM (second)",
    ]


def test_tables_state_protocol_subsets_size_bins_and_pretrained_fraction(study_factory, build_tables):
    study = study_factory.create_study([{"weights": "0" * 64}], seed_count=1)
    protocol = {"name": "aitod", "description": "AI-TOD's AP", "nms": "soft", "size_bins": [8, 16, 32]}
    study_factory.edit_result(study, 0, 0, "protocol", **protocol, subsets=["inshore"])
    metrics = {"map50@inshore": 0.4, "map@inshore": 0.2, "map_very_tiny": 0.01, "map_tiny": 0.1}
    study_factory.edit_result(study, 0, 0, "metrics", **metrics)
    study_factory.edit_result(study, 0, 0, pretrained_share=0.9731)
    views = build_tables(study)
    main, sizes = views["Comparison"], views["Errors and object sizes"]
    assert "AI-TOD's AP, Soft-NMS" in main.table.caption and "COCO" not in main.table.caption
    assert "pretrained weights (97.3% of the parameters)" in main.table.caption
    assert (main["mAP50 inshore"], views["Subsets"]["mAP50:95 inshore"]) == (["40.0"], ["20.0"])
    assert (sizes["AP very tiny"], sizes["AP tiny"]) == (["1.0"], ["10.0"])
    assert "under 8² px are very tiny, under 16² px tiny, under 32² px small" in sizes.table.caption


@pytest.mark.parametrize("class_names", [["aircraft"], ["aircraft", "oiltank", "overpass", "playground"]])
def test_mean_over_fewer_classes_is_marked_beside_published_figure(study_factory, build_tables, class_names):
    study_factory.class_names = class_names
    study = study_factory.create_study(
        [{"data": "rsod", "model": "yolov7_tiny"}], [[0.7]], published="kuang_table1"
    )
    study_factory.edit_result(study, 0, 0, "per_class", **{name: {"ap50": None} for name in class_names[1:]})
    view = build_tables(study)[PUBLISHED_TITLE]
    assert (view["mAP50 ours"], view["mAP50 published"]) == (["70.0*"], ["94.8"])
    assert "1 class" in view.table.notes[0] and "4" in view.table.notes[0]


def test_absent_class_is_stated_in_every_format(study_factory, capsys):
    study = study_factory.create_study(TWO_ROWS, seed_count=1)
    for row_index in (0, 1):
        study_factory.edit_result(study, row_index, 0, "per_class", ship={"ap50": None, "boxes": 0})
    report = write_report(study_factory.store, study, study_factory.reports_dir, figures=False)
    report.print_summary()
    texts = [
        (report.directory / name).read_text("utf-8") for name in ("table.md", "table.tex", "report.html")
    ]
    texts += [
        capsys.readouterr().out,
        ZipFile(report.directory / "table.docx").read("word/document.xml").decode(),
    ]
    assert all("no box of ship" in " ".join(text.split()) for text in texts)
    assert list(pd.read_csv(report.directory / "table.csv")["absent_classes"]) == ["ship", "ship"]
    unmarked = [table.title for table in report.document.tables if "1 of 2 classes" not in table.caption]
    assert unmarked == ["Cost"]
