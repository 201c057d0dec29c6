"""The task-aligned assigner and its criterion against loop-based references of the published rules."""

from collections import defaultdict

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchvision.ops import complete_box_iou, complete_box_iou_loss

from rsablate.losses import TaskAlignedAssigner
from rsablate.losses.assigners.matching import get_level_grids


def decode_reference(scene, maps):
    """Return the points' centres and strides in pixels, then the bin logits, boxes and class logits."""
    points = torch.tensor(
        [
            ((column + 0.5) * stride, (row + 0.5) * stride, stride)
            for level, stride in zip(maps, scene.strides, strict=True)
            for row in range(level.shape[2])
            for column in range(level.shape[3])
        ]
    )
    centres, strides = points[:, :2], points[:, 2:]
    outputs = torch.cat([level.flatten(2) for level in maps], 2).transpose(1, 2)
    bins = outputs[..., :64].unflatten(2, (4, 16))
    distances = bins.softmax(3) @ torch.arange(16.0) * strides
    boxes = torch.cat((centres - distances[..., :2], centres + distances[..., 2:]), 2)
    return centres, strides, bins, boxes, outputs[..., 64:]


@torch.no_grad()
def assign_reference(scene, centres, boxes, logits, small_box_side):
    """Return {(image index, point index): (target index, soft target)}."""
    overlaps, alignments, targets_by_point = {}, {}, defaultdict(list)
    images = scene.image_index.tolist()
    for index, (image, box, label) in enumerate(zip(images, scene.boxes, scene.labels, strict=True)):
        half_size = (box[2:] - box[:2]).clamp(min=small_box_side) / 2
        inside = ((centres - (box[:2] + box[2:]) / 2).abs() < half_size).all(1)
        overlap = complete_box_iou(box[None], boxes[image])[0].clamp(min=0) * inside
        alignment = logits[image, :, label].sigmoid() ** 0.5 * overlap**6
        overlaps[index], alignments[index] = overlap.tolist(), alignment.tolist()
        for point in alignment.argsort(descending=True, stable=True)[:10].tolist():
            if alignment[point] > 0:
                targets_by_point[image, point].append(index)

    points_by_target = defaultdict(list)
    for (image, point), target_indices in targets_by_point.items():
        conflicting = (
            target_indices
            if len(target_indices) == 1
            else [i for i, other in enumerate(images) if other == image]
        )
        points_by_target[max(conflicting, key=lambda index: overlaps[index][point])].append(point)
    assignment = {}
    for index, points in points_by_target.items():
        max_overlap = max(overlaps[index][point] for point in points)
        max_alignment = max(alignments[index][point] for point in points)
        for point in points:
            soft_target = alignments[index][point] * max_overlap / (max_alignment + 1e-9)
            assignment[images[index], point] = (index, soft_target)
    return assignment


def compute_reference_terms(scene, maps, small_box_side):
    centres, strides, bins, boxes, logits = decode_reference(scene, maps)
    assignment = assign_reference(scene, centres, boxes, logits, small_box_side)
    image, point = torch.tensor(list(assignment), dtype=torch.long).view(-1, 2).T
    index = torch.tensor([index for index, _ in assignment.values()], dtype=torch.long)
    soft_target = torch.tensor([soft_target for _, soft_target in assignment.values()])
    target = scene.boxes[index]

    box = (soft_target * complete_box_iou_loss(boxes[image, point], target)).sum()
    class_targets = torch.zeros_like(logits)
    class_targets[image, point, scene.labels[index]] = soft_target
    cls = binary_cross_entropy_with_logits(logits, class_targets, reduction="sum")
    distances = (
        torch.cat((centres[point] - target[:, :2], target[:, 2:] - centres[point]), 1) / strides[point]
    )
    dfl = 0
    for side, distance in enumerate(distances.clamp(0, 14.99).T):
        low, side_logits = distance.long(), bins[image, point, side]
        below = (low + 1 - distance) * cross_entropy(side_logits, low, reduction="none")
        above = (distance - low) * cross_entropy(side_logits, low + 1, reduction="none")
        dfl += (soft_target * (below + above)).sum() / 4
    return torch.stack((7.5 * box, 0.5 * cls, 1.5 * dfl)) / max(soft_target.sum(), 1)


def run_assigner(scene, boxes, logits, small_box_side):
    grids = get_level_grids(scene.maps, scene.strides)
    matches = TaskAlignedAssigner().assign(
        boxes, logits, scene.build_targets(padding=3), grids, small_box_side
    )
    soft_target = matches.quality
    assert not soft_target[~matches.positive].any()
    columns = (
        part[matches.positive].tolist()
        for part in (matches.prediction_index, matches.target_index, soft_target)
    )
    actual = [(divmod(key, boxes.shape[1]), (box, value)) for key, box, value in zip(*columns, strict=True)]
    assert len(dict(actual)) == len(actual)
    return dict(actual)


@pytest.mark.parametrize("small_box_side", [0, 16])
def test_assigner_equals_reference(make_scene, layout, small_box_side):
    scene = make_scene("task_aligned", **layout, seed=small_box_side)
    centres, _, _, boxes, logits = decode_reference(scene, scene.maps)
    expected = assign_reference(scene, centres, boxes, logits, small_box_side)
    actual = run_assigner(scene, boxes, logits, small_box_side)
    assert len(expected) >= min(len(scene.boxes) - 1, 100)
    assert {key: box for key, (box, _) in actual.items()} == {key: box for key, (box, _) in expected.items()}
    assert [actual[key][1] for key in expected] == pytest.approx(
        [value for _, value in expected.values()], abs=1e-4
    )


def test_criterion_equals_reference(make_scene, layout):
    scene = make_scene("task_aligned", **layout, seed=1)
    criterion = scene.build_criterion(small_box_side=16)
    actual = scene.compute_terms_and_gradients(lambda maps: criterion(maps, scene.build_targets(padding=2)))
    expected = scene.compute_terms_and_gradients(lambda maps: compute_reference_terms(scene, maps, 16))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_box_between_points_has_positives_only_with_small_box_side(make_scene):
    scene = make_scene("task_aligned", [1])
    scene.boxes[0] = torch.tensor([12.0, 12.0, 20.0, 20.0])
    assert scene.build_criterion(small_box_side=0)(scene.maps, scene.build_targets())[0] == 0
    assert scene.build_criterion(small_box_side=16)(scene.maps, scene.build_targets())[0] > 0


def test_decoding_equals_reference(make_scene):
    scene = make_scene("task_aligned", [1, 1])
    *_, boxes, logits = decode_reference(scene, scene.maps)
    torch.testing.assert_close(scene.head.decode(scene.maps), (boxes, logits.sigmoid()), rtol=0, atol=1e-4)


def test_distances_beyond_the_last_bin_are_clamped(make_scene):
    scene = make_scene("task_aligned", [1], height=32, width=320, strides=(8,))
    scene.boxes[0] = torch.tensor([2.0, 2, 318, 30])
    scene.maps[0][:, [15, 47]] += 20  # the last bin of the left and right distances
    actual = scene.build_criterion()(scene.maps, scene.build_targets())
    assert actual[2] > 0
    torch.testing.assert_close(actual, compute_reference_terms(scene, scene.maps, 0), rtol=1e-4, atol=1e-5)
