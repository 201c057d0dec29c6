"""Boundary conditions of the assigners and criteria that random scenes do not reach."""

import pytest
import torch

from rsablate.losses import AnchorFreeCriterion, CIoULoss, TaskAlignedAssigner
from rsablate.losses.assigners.matching import (
    CPU_CHUNK_SIZE,
    Grid,
    Matches,
    get_level_grids,
    resolve_conflicts,
    split_rows,
)
from rsablate.losses.assigners.ratio import assign_by_ratio
from rsablate.losses.assigners.simota import assign_simota


def test_row_wider_than_a_chunk_gets_its_own_chunk():
    assert split_rows(torch.zeros(2), CPU_CHUNK_SIZE + 1) == [slice(0, 1), slice(1, 2)]


def test_level_with_fewer_predictions_than_top_k_has_positives(make_scene, assigner):
    scene = make_scene(assigner, [1], height=32, width=64, strides=(32,))
    scene.boxes = torch.tensor([[0.0, 0, 32, 32]])
    assert scene.build_criterion()(scene.maps, scene.build_targets())[0] > 0


def test_anchor_criterion_copies_the_anchors(make_scene):
    scene = make_scene("ratio", [3])
    criterion = scene.build_criterion()
    expected = criterion(scene.maps, scene.build_targets())
    scene.head.anchors.mul_(2)
    assert torch.equal(criterion(scene.maps, scene.build_targets()), expected)


def test_small_boxes_are_not_widened_by_default(make_scene):
    scene = make_scene("task_aligned", [1])
    scene.boxes = torch.tensor([[12.5, 12.5, 19.5, 19.5]])
    criterion = AnchorFreeCriterion(
        scene.head, box_loss=CIoULoss(), assigner=TaskAlignedAssigner(), box=1, cls=1, dfl=1
    )
    assert criterion(scene.maps, scene.build_targets())[0] == 0


def test_ratio_assigner_clamps_a_negative_centre_to_the_first_cell(make_scene):
    scene = make_scene("ratio", [1], strides=(8,))
    scene.boxes = torch.tensor([[-12.0, -12, 8, 8]])
    matches = assign_by_ratio(scene.build_targets(), get_level_grids(scene.maps, [8]), scene.head.anchors)
    assert matches.prediction_index[matches.positive].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("valid", "expected_points"), [(True, [5]), (False, [])])
def test_task_aligned_selects_points_strictly_inside_valid_targets(make_scene, valid, expected_points):
    scene = make_scene("task_aligned", [1])
    scene.boxes = torch.tensor([[4.0, 4, 20, 20]])  # every side passes through point centres
    targets = scene.build_targets()._replace(valid=torch.tensor([valid]))
    boxes, logits = scene.boxes.expand(1, 16, 4), torch.zeros(1, 16, 3)
    matches = TaskAlignedAssigner().assign(boxes, logits, targets, [Grid(4, 4, 8)], 0)
    assert matches.prediction_index[matches.positive].tolist() == expected_points


def test_negative_slots_have_target_indices_in_range():
    candidates, selected = torch.zeros(2, 1, dtype=torch.long), torch.zeros(2, 1, dtype=torch.bool)
    target_index, positive = resolve_conflicts(candidates, selected, torch.tensor([[99], [-1]]), 1)
    assert (target_index.tolist(), positive.tolist()) == ([1, 0], [False, False])


@pytest.mark.parametrize("logit", [-200.0, 200.0])
def test_simota_ranks_by_iou_when_scores_are_saturated(make_scene, logit):
    scene = make_scene("simota", [1])
    scene.boxes = torch.tensor([[0.0, 0, 20, 20]])
    candidates = Matches(torch.arange(2), torch.zeros(2, dtype=torch.long), torch.ones(2, dtype=torch.bool))
    boxes = torch.tensor([[10.0, 10, 30, 30], [1, 1, 20, 20]])
    matches = assign_simota(candidates, boxes, torch.full((2, 4), logit), scene.build_targets(), 1, 2)
    assert matches.prediction_index[matches.positive].tolist() == [1]
