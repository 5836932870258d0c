import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.schema import LossConfig
from pipeline.data.records import CROWD
from pipeline.loss.anchor_free import AnchorFreeLoss, assign_aligned
from pipeline.loss.assign import BOX_WEIGHT
from pipeline.loss.losses import GlobalCounts
from pipeline.model.heads.anchor_free import Points
from pipeline.model.shapes import Shape
from support import CPU, targets_of

WIDTH, HEIGHT, CLASSES = 128, 96, 3
POINTS = Points.build([Shape(1, HEIGHT // stride, WIDTH // stride) for stride in (8, 16, 32)], (WIDTH, HEIGHT), CPU)
a_box = st.tuples(st.floats(0, 120), st.floats(0, 90), st.floats(1, 120), st.floats(1, 90)).map(
    lambda box: (box[0], box[1], min(box[0] + box[2], WIDTH), min(box[1] + box[3], HEIGHT))
)


def random_logits(images):
    torch.manual_seed(0)
    return (torch.randn(images, len(POINTS.centres), 4 + CLASSES) / 2).requires_grad_()


def loss_of(logits, targets, counts=None):
    counts = counts or GlobalCounts(len(logits), targets.present.sum())
    return AnchorFreeLoss(LossConfig())(logits, targets, POINTS, counts)["loss"]


@given(a_box)
def test_any_box_gets_points_in_or_beside_it(box):
    wanted = assign_aligned(random_logits(1), targets_of([(1, *box)]), POINTS)
    centres, corners = POINTS.centres[wanted.positive[0]], torch.tensor(box)
    assert 1 <= len(centres) <= 10 and wanted.weight.max() > 0 and not wanted.weight[~wanted.positive].any()
    assert (centres >= corners[:2] - 4).all() and (centres <= corners[2:] + 4).all()
    assert wanted.weight.sum() == pytest.approx(BOX_WEIGHT)
    assert torch.equal(wanted.classes[0, :, 1] > 0, wanted.weight[0] > 0) and not wanted.classes[..., ::2].any()


def test_a_point_goes_to_the_box_that_it_predicts_and_is_trained_toward_its_iou():
    outer, inner, point = (20.0, 20.0, 84.0, 76.0), (40.0, 36.0, 64.0, 60.0), 5 * 16 + 6
    logits, centre = torch.full((1, len(POINTS.centres), 4 + CLASSES), -1.0), POINTS.centres[point]
    for kind, box in enumerate((outer, inner)):
        logits[0, point, :4] = ((torch.tensor(box) - centre.repeat(2)).abs() / 8).log()
        assert POINTS.decode(logits)[0, point].tolist() == pytest.approx(box)
        wanted = assign_aligned(logits, targets_of([(0, *outer), (1, *inner)]), POINTS)
        assert wanted.boxes[0, point].tolist() == list(box)
        assert wanted.classes[0, point, kind] == pytest.approx(1)


def test_backgrounds_lower_every_score_outside_a_crowd():
    logits = random_logits(1)
    loss_of(logits, targets_of([(CROWD, 0, 0, 64, 96)])).backward()
    assert torch.equal((logits.grad[0, :, 4:] > 0).all(dim=1), POINTS.centres[:, 0] > 64)
    assert not logits.grad[..., :4].any()


@pytest.mark.parametrize("logit", [-1e4, 1e4])
def test_extreme_logits_and_a_centre_on_the_edge_stay_finite(logit):
    logits = torch.full_like(random_logits(1), logit).requires_grad_()
    loss = loss_of(logits, targets_of([(0, WIDTH - 5, HEIGHT - 5, WIDTH + 5, HEIGHT + 5)]))
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


@given(st.lists(st.lists(a_box, max_size=5), min_size=3, max_size=3))
def test_the_shares_of_a_batch_add_up_to_its_loss(images):
    logits, labels = random_logits(3), [[(n % CLASSES, *box) for n, box in enumerate(boxes)] for boxes in images]
    whole = targets_of(*labels)
    counts = GlobalCounts(3, whole.present.sum())
    shares = [loss_of(logits[index : index + 1], targets_of(rows), counts) for index, rows in enumerate(labels)]
    torch.testing.assert_close(sum(shares), loss_of(logits, whole))
