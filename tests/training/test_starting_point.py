import pytest
import torch

from rsablate.runs.variant import build_variant


@pytest.mark.parametrize(("setting", "cells"), [("null", 7.5), (1.5, 1.5)])
def test_untrained_boxes_start_at_recipes_size(make_settings, setting, cells):
    detector = build_variant(make_settings(f"recipe.start_box_cells={setting}"), list("abc")).detector.eval()
    boxes, _ = detector.head.decode(detector(torch.zeros(1, 3, 64, 64)))
    assert (boxes[0, 0, 2:] - boxes[0, 0, :2]).tolist() == pytest.approx([2 * cells * 8] * 2, rel=0.01)


def test_starting_weights_keep_their_own_boxes(make_settings, tmp_path):
    stored = build_variant(make_settings("recipe.start_box_cells=null"), list("abc")).detector.state_dict()
    torch.save(stored, tmp_path / "weights.pt")
    settings = make_settings("recipe.start_box_cells=1.5", f"weights={tmp_path / 'weights.pt'}")
    torch.testing.assert_close(build_variant(settings, list("abc")).detector.state_dict(), stored)
