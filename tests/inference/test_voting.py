import pytest
import torch

from pipeline.inference.voting import BoxVoting
from pipeline.model.heads.anchor_free import Points
from pipeline.model.shapes import Shape
from support import CPU


def test_neighbours_that_see_one_object_agree_and_the_others_have_no_say():
    points = Points.build([Shape(1, 4, 6), Shape(1, 2, 3)], (48, 32), CPU)
    corners, scores = torch.tensor([0.0, 0, 40, 30]).repeat(1, 30, 1), torch.full((1, 30, 2), 1e-3)
    left, below, other_object, far_away, next_level = 7, 14, 8, 23, 24
    corners[0, [left, below, far_away, next_level], 2] = torch.tensor([39.0, 41, 44, 44])
    corners[0, other_object] = torch.tensor([35.0, 0, 48, 30])
    scores[0, [left, below, other_object, far_away, next_level], 1] = 0.9
    voted = BoxVoting(points)(corners, scores)[0]
    assert 39.3 < voted[left, 2] < voted[below, 2] < 40.7
    for alone in (other_object, far_away, next_level):
        assert voted[alone] == pytest.approx(corners[0, alone], abs=0.01)


def test_empty_boxes_with_no_score_stay_finite():
    voting = BoxVoting(Points.build([Shape(1, 2, 2)], (16, 16), CPU))
    assert voting(torch.ones(2, 4, 4), torch.zeros(2, 4, 1)) == pytest.approx(torch.ones(2, 4, 4))
