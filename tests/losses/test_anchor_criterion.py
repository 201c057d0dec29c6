"""Ratio matching, SimOTA and their criterion against loop-based references of the published rules."""

from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits, one_hot
from torchvision.ops import box_iou, complete_box_iou_loss

from rsablate.errors import UserError
from rsablate.losses.assigners.matching import get_level_grids
from rsablate.losses.assigners.ratio import assign_by_ratio
from rsablate.losses.assigners.simota import assign_simota


class Position(NamedTuple):
    image: int
    level: int
    row: int
    column: int
    anchor: int


def match_ratio_reference(scene):
    """Return a (position, target index) pair for each match."""
    matches = []
    for index, (image, box) in enumerate(zip(scene.image_index.tolist(), scene.boxes.tolist(), strict=True)):
        width, height = box[2] - box[0], box[3] - box[1]
        for level, stride in enumerate(scene.strides):
            rows, columns = scene.maps[level].shape[2:]
            x, y = (box[0] + box[2]) / 2 / stride, (box[1] + box[3]) / 2 / stride
            cells = [(int(y), int(x))]
            cells += [(int(y), int(x) + step) for step in get_neighbour_steps(x, columns)]
            cells += [(int(y) + step, int(x)) for step in get_neighbour_steps(y, rows)]
            for anchor, (w, h) in enumerate(scene.anchors[level]):
                if max(width / w, w / width, height / h, h / height) < 4:
                    matches += [(Position(image, level, *cell, anchor), index) for cell in cells]
    return matches


def get_neighbour_steps(centre, cells):
    if centre % 1 < 0.5:
        return [-1] if centre > 1 else []
    return [1] if (cells - centre) % 1 < 0.5 and cells - centre > 1 else []


def decode_reference(scene, maps, positions):
    """Return the boxes and the objectness and class logits at `positions`, which are sorted by level."""
    boxes, scores = [], []
    for level, stride in enumerate(scene.strides):
        level_positions = torch.tensor(
            [position for position in positions if position.level == level], dtype=torch.long
        )
        image, _, row, column, anchor = level_positions.view(-1, 5).T
        logits = maps[level].unflatten(1, (3, -1))[image, anchor, :, row, column]
        centre = (2 * logits[:, :2].sigmoid() - 0.5 + torch.stack((column, row), 1)) * stride
        size = (2 * logits[:, 2:4].sigmoid()) ** 2 * torch.tensor(scene.anchors[level])[anchor]
        boxes.append(torch.cat((centre - size / 2, centre + size / 2), 1))
        scores.append(logits[:, 4:])
    return torch.cat(boxes), torch.cat(scores)


def match_simota_reference(scene):
    candidates, matches = sorted(position for position, _ in match_ratio_reference(scene)), []
    for image in {position.image for position in candidates}:
        pool = [position for position in candidates if position.image == image]
        boxes, logits = decode_reference(scene, scene.maps, pool)
        scores = (logits[:, 1:].sigmoid() * logits[:, :1].sigmoid()).sqrt()
        costs, targets_by_candidate = {}, defaultdict(list)
        for index in (scene.image_index == image).nonzero().flatten().tolist():
            iou = box_iou(scene.boxes[index, None], boxes)[0]
            dynamic_k = max(1, int(iou.topk(min(10, len(pool))).values.sum()))
            class_targets = one_hot(scene.labels[index], scene.class_count).float().expand_as(scores)
            costs[index] = (
                binary_cross_entropy(scores, class_targets, reduction="none").sum(1) - 3 * (iou + 1e-8).log()
            )
            for candidate in costs[index].argsort(stable=True)[:dynamic_k].tolist():
                targets_by_candidate[candidate].append(index)
        indices, lowest_cost_targets = list(costs), torch.stack(list(costs.values())).argmin(0)
        for candidate, target_indices in targets_by_candidate.items():
            matches.append(
                (
                    pool[candidate],
                    target_indices[0]
                    if len(target_indices) == 1
                    else indices[lowest_cost_targets[candidate]],
                )
            )
    return matches


REFERENCE_ASSIGNERS = {"ratio": match_ratio_reference, "simota": match_simota_reference}


def compute_reference_terms(scene, maps):
    matches, levels = REFERENCE_ASSIGNERS[scene.assigner](scene), len(maps)
    box = obj = cls = torch.zeros(())
    for level, balance in enumerate([4, 1, 0.4] if levels == 3 else [4, 1, 0.25, 0.0625][:levels]):
        objectness = maps[level].unflatten(1, (3, -1))[:, :, 4]
        objectness_targets = torch.zeros(objectness.shape).numpy()
        positions = [position for position, _ in matches if position.level == level]
        indices = [index for position, index in matches if position.level == level]
        if positions:
            boxes, logits = decode_reference(scene, maps, positions)
            losses = complete_box_iou_loss(boxes, scene.boxes[indices])
            box = box + losses.mean()
            if scene.class_count > 1:
                class_targets = one_hot(scene.labels[indices], scene.class_count).float()
                cls = cls + binary_cross_entropy_with_logits(logits[:, 1:], class_targets)
            for position, loss in zip(positions, losses.tolist(), strict=True):
                target_position = (position.image, position.anchor, position.row, position.column)
                objectness_targets[target_position] = max(objectness_targets[target_position], 1 - loss)
        obj = obj + balance * binary_cross_entropy_with_logits(objectness, torch.tensor(objectness_targets))
    gains = torch.tensor([0.05, 0.7 * (scene.image_size / 640) ** 2, 0.3 * scene.class_count / 80])
    return torch.stack((box, obj, cls)) * gains * 3 / levels


def list_positions(scene, image):
    return [
        Position(image, level, row, column, anchor)
        for level, outputs in enumerate(scene.maps)
        for row in range(outputs.shape[2])
        for column in range(outputs.shape[3])
        for anchor in range(3)
    ]


def run_assigner(scene):
    targets, batch_size = scene.build_targets(padding=3), len(scene.maps[0])
    positions = [list_positions(scene, image) for image in range(batch_size)]
    grids = get_level_grids(scene.maps, scene.strides)
    matches = assign_by_ratio(targets, grids, scene.head.anchors)
    if scene.assigner == "simota":
        predictions = zip(
            *(decode_reference(scene, scene.maps, image_positions) for image_positions in positions),
            strict=True,
        )
        boxes, logits = (torch.cat(parts)[matches.prediction_index] for parts in predictions)
        matches = assign_simota(matches, boxes, logits, targets, batch_size, len(positions[0]))
    flat_positions = [position for image_positions in positions for position in image_positions]
    return [
        (flat_positions[prediction_index], box)
        for prediction_index, box, positive in zip(*map(torch.Tensor.tolist, matches[:3]), strict=True)
        if positive
    ]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("assigner", REFERENCE_ASSIGNERS)
def test_assigner_equals_reference(make_scene, layout, assigner, seed):
    scene = make_scene(assigner, **layout, seed=seed)
    expected = REFERENCE_ASSIGNERS[assigner](scene)
    assert len(expected) >= len(scene.boxes) * 0.8
    assert Counter(run_assigner(scene)) == Counter(expected)


@pytest.mark.parametrize("assigner", REFERENCE_ASSIGNERS)
def test_criterion_equals_reference(make_scene, layout, assigner):
    scene = make_scene(assigner, **layout, seed=2)
    criterion = scene.build_criterion()
    actual = scene.compute_terms_and_gradients(lambda maps: criterion(maps, scene.build_targets(padding=2)))
    expected = scene.compute_terms_and_gradients(lambda maps: compute_reference_terms(scene, maps))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("assigner", REFERENCE_ASSIGNERS)
def test_assigner_equals_reference_for_centres_on_cell_boundaries(make_scene, assigner):
    centres = torch.cartesian_prod(
        torch.tensor([2.0, 4, 8, 12, 16, 56, 60, 62]), torch.tensor([3.0, 8, 20, 61])
    )
    scene = make_scene(assigner, [len(centres)], height=64, width=64)
    scene.boxes = torch.cat((centres - 10, centres + 10), 1)
    assert Counter(run_assigner(scene)) == Counter(REFERENCE_ASSIGNERS[assigner](scene))


def test_target_without_anchor_match_selects_only_candidates_of_its_image(make_scene):
    scene = make_scene("simota", [2, 1])
    scene.boxes = torch.tensor([[10.0, 10, 30, 30], [60, 60, 62, 62], [60, 60, 62, 62]])
    assert Counter(run_assigner(scene)) == Counter(match_simota_reference(scene))
    assert {position.image for position, _ in run_assigner(scene)} == {0}


@pytest.mark.parametrize("class_count", [1, 3])
def test_decoding_equals_reference(make_scene, class_count):
    scene = make_scene("ratio", [1, 1], class_count=class_count)
    boxes, logits = decode_reference(scene, scene.maps, list_positions(scene, image=1))
    scores = logits[:, :1].sigmoid() * (logits[:, 1:].sigmoid() if class_count > 1 else 1)
    actual = tuple(part[1] for part in scene.head.decode(scene.maps))
    torch.testing.assert_close(actual, (boxes, scores), rtol=1e-5, atol=1e-4)


def test_unknown_assigner_is_rejected_with_a_suggestion(make_scene):
    with pytest.raises(UserError, match=r"model\.loss\.assigner 'simoat'.*simota"):
        make_scene("ratio", [1]).build_criterion(assigner="simoat")


def test_size_ratio_of_exactly_four_is_not_matched(make_scene):
    scene = make_scene("ratio", [2])
    scene.boxes = torch.tensor([[10.0, 10, 50, 30], [10, 10, 49.5, 30]])  # the first anchor is 10 px wide
    matched = {box for position, box in run_assigner(scene) if (position.level, position.anchor) == (0, 0)}
    assert matched == {1}


@pytest.mark.parametrize("assigner", REFERENCE_ASSIGNERS)
def test_centre_on_the_far_border_is_matched_in_the_last_cell(make_scene, assigner):
    scene = make_scene(assigner, [1], height=64, width=64)
    scene.boxes = torch.tensor([[54.0, 54, 74, 74]])
    cells = {(position.level, position.row, position.column) for position, _ in run_assigner(scene)}
    assert cells and cells <= {(0, 7, 7), (1, 3, 3)}
