import json
import shutil
import warnings
from pathlib import Path

import matplotlib.style
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rsablate.errors import UserError
from rsablate.reporting.analysis import analyse_study
from rsablate.reporting.figures.imagery import draw_detections, draw_heat_maps
from rsablate.reporting.figures.plots import (
    draw_accuracy_against_cost,
    draw_confusion_matrices,
    draw_differences,
    draw_learning_curves,
    draw_pr_curves,
)
from rsablate.reporting.figures.selection import Selection
from rsablate.reporting.figures.style import get_rc_settings
from rsablate.runs.store import RunStore

TWO_ROWS = {"attention": ["none", "se"]}


def build_selection(study_factory, study):
    analysis = analyse_study(study_factory.store, study, {}, "map50")
    return Selection(analysis, analysis.groups[0])


def test_detections_show_largest_error_differences_in_both_directions(study_factory):
    # Of each image's three boxes, the baseline detects 3, 2, 2, 1 and SE detects 1, 3, 2, 2.
    better, worse = draw_detections(
        build_selection(study_factory, study_factory.create_study(TWO_ROWS, with_figure_files=True))
    )
    assert better.caption.endswith("影像 [3].png, 影像 [1].png.")
    assert worse.caption.endswith("From the left: 影像 [0].png.")
    assert [axes.get_title() for axes in worse.figure.axes] == ["0 missed, 0 false", "2 missed, 1 false"]
    true_positives, false_positives, false_negatives = (
        boxes.get_paths() for boxes in worse.figure.axes[1].collections
    )
    assert (len(true_positives), len(false_negatives)) == (1, 2)
    assert false_positives[0].get_extents().extents.tolist() == [60, 55, 90, 75]


def test_difference_plot_shows_interval_and_per_seed_differences(study_factory):
    selection = build_selection(
        study_factory, study_factory.create_study(TWO_ROWS, [[0.5, 0.6, 0.7], [0.55, 0.61, 0.73]])
    )
    estimate = selection.analysis.differences[selection.ranked_variants[1]]
    (plot,) = draw_differences(selection)
    x_values = [list(line.get_xdata()) for line in plot.figure.axes[0].lines]
    assert [100 * estimate.low, 100 * estimate.high] in x_values
    assert pytest.approx([5, 1, 3]) in x_values
    assert plot.figure.axes[0].lines[-1].get_fillstyle() == "none"


def test_learning_curve_interpolates_seeds_validated_at_different_epochs(study_factory):
    study = study_factory.create_study([{}], [[0.6, 0.8]], with_figure_files=True)
    for seed, scores in enumerate([[0.1, None, 0.5, None, 0.6], [0.3, 0.4, None, None, 0.8]]):
        curve = pd.DataFrame({"epoch": range(1, 6), "loss": 1.0, "val_map50": scores})
        curve.to_csv(study_factory.get_run_files(study, 0, seed).curve_file, index=False)
    (plot,) = draw_learning_curves(build_selection(study_factory, study))
    epochs, means = plot.figure.axes[0].lines[0].get_data()
    assert list(epochs) == [1, 2, 3, 5]
    assert list(means) == pytest.approx([20, 35, (50 + 40 + 40 / 3) / 2, 70])


def test_runs_without_validation_plot_only_the_loss(study_factory):
    study = study_factory.create_study([{}], [[0.6]], with_figure_files=True)
    curve_file = study_factory.get_run_files(study, 0).curve_file
    pd.read_csv(curve_file).assign(val_map50=None).to_csv(curve_file, index=False)
    (plot,) = draw_learning_curves(build_selection(study_factory, study))
    assert [axes.get_ylabel() for axes in plot.figure.axes] == ["Training loss"]


def test_different_losses_have_separate_axes(study_factory):
    grid = {"box_loss": ["ciou", "wiou"], "attention": ["none", "se"]}
    study = study_factory.create_study(grid, seed_count=1, with_figure_files=True)
    (plot,) = draw_learning_curves(build_selection(study_factory, study))
    assert [len(axes.lines) for axes in plot.figure.axes] == [4, 2, 2]
    validation, ciou, wiou = ([line.get_color() for line in axes.lines] for axes in plot.figure.axes)
    assert validation == ciou + wiou


def test_large_study_shows_baseline_and_best_variants(study_factory):
    selection = build_selection(
        study_factory, study_factory.create_study({"epochs": range(12)}, np.linspace(0.1, 0.9, 12)[:, None])
    )
    assert [variant.row.values["epochs"] for variant in selection.select_top_variants()] == [0, *range(5, 12)]
    assert [variant.row.values["epochs"] for variant in selection.select_paired_runs()] == [0, 11]
    assert "best 7" in selection.describe_truncation()


def test_chinese_and_dollar_signs_are_rendered_literally(study_factory):
    if len(get_rc_settings()["font.family"]) < 2:
        pytest.skip("no Chinese font is installed")
    study_factory.class_names = ["飞机", r"$\nonsense$"]
    with (
        matplotlib.style.context(get_rc_settings()),
        warnings.catch_warnings(action="error", category=UserWarning),
    ):
        (plot,) = draw_confusion_matrices(
            build_selection(study_factory, study_factory.create_study([{}], with_figure_files=True))
        )
        plot.figure.draw_without_rendering()
    assert [label.get_text() for label in plot.figure.axes[0].get_yticklabels()] == [
        *study_factory.class_names,
        "background",
    ]


def test_confusion_matrix_is_normalized_per_ground_truth_class(study_factory):
    study = study_factory.create_study([{}], [[0.6]])
    diagnostics = {"class_names": ["ship"], "confusion": [[3, 1], [2, 0]]}
    study_factory.get_run_files(study, 0).diagnostics_file.write_text(json.dumps(diagnostics))
    (plot,) = draw_confusion_matrices(build_selection(study_factory, study))
    assert plot.figure.axes[0].collections[0].get_array().tolist() == [[75, 25], [100, 0]]


def test_pr_curve_averages_the_classes_that_have_a_curve(study_factory):
    study = study_factory.create_study([{}], [[0.6]], labels=["_custom"])
    diagnostics = {"pr_curves": {"airplane": [1, 1, 0], "ship": [1, 0.5, 0], "absent": None}}
    study_factory.get_run_files(study, 0).diagnostics_file.write_text(json.dumps(diagnostics))
    (plot,) = draw_pr_curves(build_selection(study_factory, study))
    assert plot.figure.axes[0].lines[0].get_xydata().tolist() == [[0, 1], [0.5, 0.75], [1, 0]]
    assert [text.get_text() for text in plot.figure.legends[0].get_texts()] == ["_custom"]


def test_cost_plot_shows_millions_of_parameters_and_gflops(study_factory):
    study = study_factory.create_study(TWO_ROWS, [[0.5], [0.6]])
    (plot,) = draw_accuracy_against_cost(build_selection(study_factory, study))
    baseline_points = [axes.lines[0].get_xydata()[0] for axes in plot.figure.axes]
    np.testing.assert_allclose(baseline_points, [[3.012798, 50], [2.02, 50]])


def test_paired_runs_use_the_lowest_shared_seed(study_factory):
    study = study_factory.create_study(TWO_ROWS)
    study_factory.get_run_files(study, 1, seed=0).result_file.unlink()
    assert [run.seed for run in build_selection(study_factory, study).select_paired_runs().values()] == [1, 1]


def test_heat_map_covers_its_image(study_factory):
    study = study_factory.create_study([{}], [[0.6]], with_figure_files=True)
    (plot,) = draw_heat_maps(build_selection(study_factory, study))
    assert [list(image.get_extent()) for image in plot.figure.axes[-1].images] == [[0, 96, 80, 0]] * 2


def test_detections_below_the_confidence_threshold_are_ignored(study_factory):
    study = study_factory.create_study(TWO_ROWS, seed_count=1, with_figure_files=True)
    study_factory.edit_result(study, 1, 0, "metrics", confidence=0.95)
    (worse,) = draw_detections(build_selection(study_factory, study))
    assert worse.figure.axes[-1].get_title() == "3 missed, 0 false"


def test_stored_results_are_not_drawn_over_replaced_images(tmp_path):
    fixture = Path(__file__).parents[1] / "format_1" / "fixture"
    data_root = shutil.copytree(fixture / "data", tmp_path / "data")
    store = RunStore(fixture / "runs")
    analysis = analyse_study(store, store.read_study(store.list_study_files()[0]), {}, "map50")
    for run in analysis.runs:
        run.provenance.data_root = str(data_root)
    assert len(list(draw_heat_maps(Selection(analysis, analysis.groups[0])))) == 1
    Image.new("RGB", (64, 64), "lime").save(data_root / "images" / "val" / "000.png")
    for draw_figures in (draw_heat_maps, draw_detections):
        with pytest.raises(UserError, match="have changed since training"):
            list(draw_figures(Selection(analysis, analysis.groups[0])))


def test_files_of_training_are_not_shown_for_a_changed_scored_split(study_factory):
    selection = build_selection(
        study_factory, study_factory.create_study([{}], [[0.6]], with_figure_files=True)
    )
    selection.group.runs[0].provenance.data_fingerprint = "corrected val labels"
    assert selection.group.runs[0].read_learning_curve()["val_map50"].isna().all()
    with pytest.raises(UserError, match="scored split changed"):
        list(draw_heat_maps(selection))
