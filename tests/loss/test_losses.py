import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, complete_box_iou_loss

from pipeline.config.load import load_config
from pipeline.config.schema import LossConfig
from pipeline.data.records import CROWD
from pipeline.loss.anchors import AnchorLoss
from pipeline.loss.factory import build_loss
from pipeline.loss.losses import GlobalCounts
from pipeline.loss.overlap import complete_iou
from pipeline.model.heads.anchors import Priors
from pipeline.model.shapes import Shape
from pipeline.model.specs import AnchorHead, Yolo
from support import CPU, real_data, targets_of

RECIPES = ["quick", "classic", "paper"]
WIDTH, HEIGHT, CLASSES = 128, 96, 3
ANCHORS = ((8, 10), (20, 14), (30, 40), (70, 50))
a_box = st.tuples(st.floats(0, 100), st.floats(0, 70), st.floats(1, 120), st.floats(1, 90)).map(
    lambda box: (box[0], box[1], min(box[0] + box[2], WIDTH), min(box[1] + box[3], HEIGHT))
)


LEVELS = [(32, (1, 2, 3)), (16, (0, 1))]  # The masks overlap, as some published ones do.
COUNTS = [4 * 3 * 3, 8 * 6 * 2]


def grids(scale_xy=1.0):
    levels = [
        (Yolo(ANCHORS, mask, CLASSES, scale_xy), Shape(1, HEIGHT // stride, WIDTH // stride)) for stride, mask in LEVELS
    ]
    return Priors.build(levels, (WIDTH, HEIGHT), CPU)


def random_logits(images):
    torch.manual_seed(0)
    return torch.cat([torch.randn(images, count, 5 + CLASSES) / 2 for count in COUNTS], dim=1).requires_grad_()


def terms_of(recipe, logits, targets, priors, *overrides):
    loss = build_loss(load_config(recipe, overrides).loss, AnchorHead(()))
    return loss(logits, targets, priors, GlobalCounts(len(targets.boxes), loss.count(targets, priors)))


@given(a_box, a_box)
def test_overlaps_agree_with_torchvision(first, second):
    first, second = torch.tensor([first]), torch.tensor([second])
    complete, plain = complete_iou(first, second)
    assert plain.item() == pytest.approx(box_iou(first, second).item(), abs=1e-5)
    assert 1 - complete.item() == pytest.approx(complete_box_iou_loss(first, second).item(), abs=1e-4)


@given(a_box)
def test_the_default_gives_any_box_priors_that_can_decode_to_it(box):
    priors = grids(scale_xy=2.0)
    wanted = AnchorLoss(LossConfig()).assign(random_logits(1), targets_of([(1, *box)]), priors)
    offsets, log_sizes = priors.encode(wanted.boxes)
    decoded = priors.decode(torch.cat([offsets.logit(), log_sizes], dim=-1))[wanted.positive]
    assert len(decoded) and torch.allclose(decoded, torch.tensor(box), atol=1e-2)
    assert wanted.classes[wanted.positive].tolist() == [[False, True, False]] * len(decoded)


def test_the_default_takes_the_nearby_priors_that_predict_a_box_best():
    priors, box = grids(2.0), (44.0, 36.0, 76.0, 72.0)
    logits = torch.full((1, priors.count, 5 + CLASSES), -3.0)
    # By level, row, column and anchor: three priors that can reach the centre, and two far away.
    exact, far = [(1 * 4 + 1) * 3 + 1, (2 * 4 + 2) * 3 + 2, COUNTS[0] + (3 * 8 + 3) * 2 + 1], [0, COUNTS[0]]
    offsets, log_sizes = priors.encode(torch.tensor(box).expand(1, priors.count, 4))
    logits[0, exact, :4] = torch.cat([offsets.logit(), log_sizes], dim=-1)[0, exact]
    logits[0, far, 4:] = 9
    wanted = AnchorLoss(LossConfig()).assign(logits, targets_of([(1, *box)]), priors)
    assert wanted.positive[0].nonzero()[:, 0].tolist() == exact


def test_a_crowd_is_neither_positive_nor_negative():
    wanted = AnchorLoss(LossConfig()).assign(random_logits(1), targets_of([(CROWD, 0, 0, 64, 96)]), grids(2.0))
    assert not wanted.positive.any()
    assert wanted.negative[0].tolist() == ([False] * 6 + [True] * 6) * 3 + ([False] * 8 + [True] * 8) * 6


@pytest.mark.parametrize("recipe", RECIPES)
def test_with_no_boxes_objectness_still_trains_and_every_output_has_a_gradient(recipe):
    logits = random_logits(2)
    terms = terms_of(recipe, logits, targets_of([], []), grids())
    terms["loss"].backward()
    assert terms["class"] == 0
    assert (logits.grad[..., 4] > 0).all() and logits.grad.count_nonzero() == logits[..., 4].numel()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("logit", [-1e4, 1e4])
def test_extreme_logits_and_a_centre_on_the_edge_stay_finite(recipe, logit):
    logits = torch.full_like(random_logits(1), logit).requires_grad_()
    loss = terms_of(recipe, logits, targets_of([(0, WIDTH - 5, HEIGHT - 5, WIDTH + 5, HEIGHT + 5)]), grids())["loss"]
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


def test_the_weights_are_settings():
    logits, targets = random_logits(1), targets_of([(0, 10, 10, 50, 60)])
    terms = terms_of("quick", logits, targets, grids(), "loss.box=2", "loss.objectness=3", "loss.classes=7")
    torch.testing.assert_close(terms["loss"], 2 * terms["box"] + 3 * terms["objectness"] + 7 * terms["class"])


def test_classic_matches_the_port_in_terms_and_gradients():
    reference = np.load(real_data("reference/classic_loss.npz"))
    size, rows = tuple(reference["image_wh"].tolist()), reference["targets"]
    corners = np.hstack([rows[:, 2:4] - rows[:, 4:] / 2, rows[:, 2:4] + rows[:, 4:] / 2]) * (size * 2)
    targets = targets_of(*(np.hstack([rows[:, 1:2], corners])[rows[:, 0] == image] for image in range(3)))
    outputs = [torch.tensor(reference[f"head{level}"], requires_grad=True) for level in range(3)]
    levels = [
        (Yolo(anchors, (0, 1, 2), 4), Shape(*output.shape[1:]))
        for anchors, output in zip(reference["anchors"].tolist(), outputs, strict=True)
    ]
    logits = torch.cat([output.permute(0, 2, 3, 1).reshape(3, -1, 9) for output in outputs], dim=1)
    terms = terms_of("classic", logits, targets, Priors.build(levels, size, CPU))
    terms["loss"].backward()
    assert list(terms) == ["loss", "x", "y", "w", "h", "objectness", "class"]
    np.testing.assert_allclose([term.item() for term in terms.values()], reference["terms"].sum(0), rtol=1e-5)
    for level, output in enumerate(outputs):
        np.testing.assert_allclose(output.grad, reference[f"grad{level}"], rtol=1e-5, atol=1e-8)
    assert terms["loss"].item() == pytest.approx(3.765617, abs=1e-5)


def darknet_deltas(logits, labels, stride, mask, ignore_thresh):
    """Darknet's rule for one image, prior by prior. A delta is minus the gradient."""

    def overlap(first, second):
        return box_iou(torch.tensor([first]).float(), torch.tensor([second]).float()).item()

    raw = logits.detach().view(HEIGHT // stride, WIDTH // stride, len(mask), -1)
    active, deltas, ignored = raw.sigmoid(), torch.zeros_like(raw), 0
    for row, column, n in np.ndindex(raw.shape[:3]):
        x, y = (column + active[row, column, n, 0]) * stride, (row + active[row, column, n, 1]) * stride
        w, h = (ANCHORS[mask[n]][axis] * math.exp(raw[row, column, n, 2 + axis]) for axis in (0, 1))
        best = max((overlap((x - w / 2, y - h / 2, x + w / 2, y + h / 2), box) for _, *box in labels), default=0)
        deltas[row, column, n, 4] = 0 if best > ignore_thresh else -active[row, column, n, 4]
        ignored += best > ignore_thresh
    seen = set()
    for label, x1, y1, x2, y2 in labels:
        x, y, w, h = (x1 + x2) / 2 / stride, (y1 + y2) / 2 / stride, x2 - x1, y2 - y1
        best = max(range(len(ANCHORS)), key=lambda n: overlap((0, 0, w, h), (0, 0, *ANCHORS[n])))
        if best in mask:
            prior, scale = (int(y), int(x), mask.index(best)), 2 - w / WIDTH * h / HEIGHT
            deltas[prior][:2] = scale * (torch.tensor([x % 1, y % 1]) - active[prior][:2])
            deltas[prior][2:4] = scale * ((torch.tensor([w, h]) / torch.tensor(ANCHORS[best])).log() - raw[prior][2:4])
            deltas[prior][4] = 1 - active[prior][4]
            if prior not in seen:
                deltas[prior][5:] = -active[prior][5:]
            deltas[prior][5 + label] = 1 - active[prior][5 + label]
            seen.add(prior)
    return deltas.flatten(0, 2), ignored


def test_paper_has_the_gradients_of_darknets_rule():
    on_one_prior = [(0, 30, 26, 62, 68), (2, 34, 30, 62, 70)]
    labels = [[*on_one_prior, (1, 70, 10, 91, 25), (1, 3, 70, 12, 81)], [], [(2, 20, 20, 100, 76)]]
    logits, ignored = random_logits(3), 0
    terms_of("paper", logits, targets_of(*labels), grids(), "loss.ignore_iou=0.4")["loss"].backward()
    for level, head, gradient in zip(LEVELS, logits.split(COUNTS, 1), logits.grad.split(COUNTS, 1), strict=True):
        for image, image_labels in enumerate(labels):
            deltas, count = darknet_deltas(head[image], image_labels, *level, 0.4)
            torch.testing.assert_close(gradient[image], -deltas / 3, atol=1e-6, rtol=1e-5)
            ignored += count
    assert ignored > 4
