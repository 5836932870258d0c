"""Which priors answer for which boxes.

Each rule makes claims of shape (images, boxes, candidates), which are then scattered onto the priors. A claim is a
prior's index, or the index of a spare prior past the end. No shape depends on what the labels say, so nothing here
loops over images or levels, or waits for the GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.data.batch import Targets
from pipeline.loss.overlap import iou, shape_iou
from pipeline.model.heads.anchors import Priors, Slots, centres_and_sizes
from pipeline.model.specs import BOX_FIELDS

_FIT_LEVELS = 2**16
_MOST_POSITIVES = 10  # for one box, in the default rule
BOX_WEIGHT = 4  # What the positives of one box weigh together there. A negative weighs 1.


class Assignment(NamedTuple):
    positive: Tensor  # (images, priors)
    weight: Tensor  # (images, priors), of each positive's errors, and 0 elsewhere
    negative: Tensor  # (images, priors); a prior that is neither is ignored
    boxes: Tensor  # (images, priors, 4), meaningful where positive
    classes: Tensor  # (images, priors, classes), the goal for each class: true or false, or a score


@torch.no_grad()
def assign_dynamic(logits: Tensor, targets: Targets, priors: Priors, anchor_ratio: float) -> Assignment:
    """The default, after SimOTA (arXiv 2107.08430): of the priors nearby, those that predict a box best.

    A box gets as many as its best IoUs add up to, and at least one. They share one weight, so that a small box counts
    as much as a large one. The box that a prior predicts best wins it, and priors inside a crowd are not negatives.
    """
    nearby, usable = _priors_nearby(targets, priors, anchor_ratio)
    images = torch.arange(len(logits), device=logits.device)[:, None, None]
    overlaps = iou(priors.decode(logits)[images, nearby], targets.boxes[:, :, None]) * usable
    scores = logits[images, nearby, BOX_FIELDS + targets.classes[..., None]].sigmoid()
    scores *= logits[..., 4][images, nearby].sigmoid()
    merits = torch.where(usable, overlaps * scores ** (1 / 6), -1)  # The paper's cost is -3 log of this.

    most = min(_MOST_POSITIVES, nearby.shape[2])
    takes = overlaps.topk(most).values.sum(-1, keepdim=True).long().clamp(min=1)
    taken = usable & (merits >= merits.topk(most).values.gather(2, takes - 1))
    positive, owners = claim_owners(priors.count, torch.where(taken, nearby, priors.count), merits)

    weight = BOX_WEIGHT * positive / takes[..., 0].gather(1, owners)
    negative = ~(positive | in_crowd(targets, priors.centres))
    classes = torch.arange(priors.classes, device=logits.device) == targets.classes.gather(1, owners)[..., None]
    return Assignment(positive, weight, negative, boxes_of(targets, owners), classes)


def _priors_nearby(targets: Targets, priors: Priors, anchor_ratio: float) -> tuple[Tensor, Tensor]:
    """For each box, the priors of the four cells round its centre on each level, and which of them it can use.

    A prior must be able to reach the centre, and its anchor must be of about the box's shape.
    """
    slots, (centres, sizes) = priors.slots, centres_and_sizes(targets.boxes[:, :, None, None])
    misfit = torch.maximum(sizes / slots.anchors, slots.anchors / sizes).amax(-1)
    # A box that is unlike every anchor still gets the least unlike.
    suits = ((misfit < anchor_ratio) | (misfit == misfit.amin(-1, keepdim=True))) & targets.present[..., None, None]

    corner = torch.arange(4, device=centres.device)[:, None]
    from_middles = centres / slots.strides - 0.5
    cells = from_middles.floor() + torch.stack([corner % 2, corner // 2], dim=-1)
    offsets = (from_middles - cells).abs()
    reaches = ((offsets <= 0.5) | (offsets < 0.5 + slots.reaches)) & (cells >= 0) & (cells < slots.shapes)
    usable = reaches.all(-1) & suits
    return (_priors_at(cells, slots) * usable).flatten(2), usable.flatten(2)


def assign_best_per_level(targets: Targets, priors: Priors, ignore_iou: float) -> Assignment:
    """`classic`: each level's best anchor, at the box's cell. Anchors there that fit well are not negatives."""
    slots, (_, sizes) = priors.slots, centres_and_sizes(targets.boxes[:, :, None])
    # The port measures in cells, and counts both ends of a side.
    fit = shape_iou(sizes / slots.strides + 1, slots.anchors / slots.strides + 1)
    best_on_level = (fit[:, :, None] * (slots.levels[:, None] == slots.levels)).argmax(-1)
    wanted = _last_box_wins(targets, priors, best_on_level == torch.arange(fit.shape[2], device=fit.device))
    ignored, _ = claim_owners(priors.count, _claims_at_own_cell(targets, priors, fit > ignore_iou))
    return wanted._replace(negative=~ignored)


@torch.no_grad()
def assign_best_overall(logits: Tensor, targets: Targets, priors: Priors, ignore_iou: float) -> Assignment:
    """`paper`: the best of all the network's anchors, at the box's cell. Near misses are not negatives."""
    _, sizes = centres_and_sizes(targets.boxes[:, :, None, None])
    wanted = _last_box_wins(targets, priors, shape_iou(sizes, priors.slots.listed).argmax(-1) == priors.slots.positions)
    overlaps = iou(priors.decode(logits)[:, :, None], targets.boxes[:, None])
    return wanted._replace(negative=wanted.negative & ~((overlaps > ignore_iou) & targets.present[:, None]).any(-1))


def _last_box_wins(targets: Targets, priors: Priors, chosen_slots: Tensor) -> Assignment:
    """Boxes that land on one prior leave it the last one's geometry and all their classes."""
    claims, count = _claims_at_own_cell(targets, priors, chosen_slots), priors.classes
    positive, owners = claim_owners(priors.count, claims)
    classes = positive.new_zeros(len(claims), (priors.count + 1) * count)
    classes.scatter_(1, (claims * count + targets.classes[..., None]).flatten(1), True)
    return Assignment(
        positive, positive.float(), ~positive, boxes_of(targets, owners), classes.unflatten(1, (-1, count))[:, :-1]
    )


def _claims_at_own_cell(targets: Targets, priors: Priors, chosen_slots: Tensor) -> Tensor:
    slots, (centres, _) = priors.slots, centres_and_sizes(targets.boxes[:, :, None])
    cells = torch.minimum((centres / slots.strides).floor(), slots.shapes - 1)  # A centre may lie on the far edge.
    return torch.where(chosen_slots & targets.present[..., None], _priors_at(cells, slots), priors.count)


def _priors_at(cells: Tensor, slots: Slots) -> Tensor:
    """From a cell for each slot (..., slots, 2) to that slot's prior there."""
    return slots.firsts + (cells.long() * slots.steps).sum(-1)


def claim_owners(count: int, claims: Tensor, fit: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For each of `count` priors: whether it is claimed, and by which box. The best fit wins, and then the last box."""
    images, rows, _ = claims.shape
    rank = torch.arange(rows, device=claims.device)[:, None].expand_as(claims)
    if fit is not None:
        rank = (fit * _FIT_LEVELS).long().clamp(0) * rows + rank
    best = claims.new_full((images, count + 1), -1).scatter_reduce(1, claims.flatten(1), rank.flatten(1), "amax")
    return best[:, :-1] >= 0, best[:, :-1] % rows


def boxes_of(targets: Targets, owners: Tensor) -> Tensor:
    return targets.boxes.gather(1, owners[..., None].expand(-1, -1, 4))


def in_crowd(targets: Targets, centres: Tensor) -> Tensor:
    centres, crowds = centres[:, None], targets.crowds[:, None]
    return ((centres > crowds[..., :2]) & (centres < crowds[..., 2:])).all(-1).any(-1)
