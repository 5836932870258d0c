"""Which priors of a head answer for which boxes.

Each rule makes claims of shape (images, boxes, cells, anchors), which are then scattered onto the priors. No shape
depends on what the labels say, so nothing here loops over images or waits for the GPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.data.batch import Targets
from pipeline.loss.overlap import iou, shape_iou
from pipeline.model.heads.anchors import Grid, centres_and_sizes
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
def assign_dynamic(
    logits: list[Tensor], targets: Targets, grids: Sequence[Grid], anchor_ratio: float
) -> list[Assignment]:
    """The default, after SimOTA (arXiv 2107.08430): of the priors nearby, in all heads, those that predict a box best.

    A box gets as many as its best IoUs add up to, and at least one. They share one weight, so that a small box counts
    as much as a large one. The box that a prior predicts best wins it.
    """
    nearby = [_priors_nearby(targets, grid, anchor_ratio) for grid in grids]
    measured = [
        _agreement(head, targets, grid, priors) for head, grid, priors in zip(logits, grids, nearby, strict=True)
    ]
    overlaps, merits = (torch.cat([head[kind].flatten(2) for head in measured], dim=2) for kind in (0, 1))
    wanted = overlaps.topk(min(_MOST_POSITIVES, overlaps.shape[2])).values.sum(-1, keepdim=True).long().clamp(min=1)
    least_merit = merits.sort(descending=True).values.gather(2, wanted - 1)[..., None]
    return [
        _best_box_wins(
            targets, grid, torch.where(merit >= least_merit, priors, grid.count), merit, BOX_WEIGHT / wanted[..., 0]
        )
        for grid, priors, (_, merit) in zip(grids, nearby, measured, strict=True)
    ]


def _agreement(logits: Tensor, targets: Targets, grid: Grid, priors: Tensor) -> tuple[Tensor, Tensor]:
    """For each claim: the IoU of the prior's prediction with the box, and that weighted by its score for the class."""
    images = torch.arange(len(priors), device=priors.device)[:, None, None, None]
    claimed, priors = priors < grid.count, priors.clamp(max=grid.count - 1)
    overlaps = iou(grid.decode(logits)[images, priors], targets.boxes[:, :, None, None]) * claimed
    classes = logits[images, priors, BOX_FIELDS + targets.classes[..., None, None]]
    scores = classes.sigmoid() * logits[images, priors, 4].sigmoid()
    return overlaps, torch.where(claimed, overlaps * scores ** (1 / 6), -1)  # The paper's cost is -3 log of this.


def _priors_nearby(targets: Targets, grid: Grid, anchor_ratio: float) -> Tensor:
    """Every anchor of about the box's shape, in those of the four cells round its centre that can reach it."""
    centres, sizes = centres_and_sizes(targets.boxes)
    ratios = sizes[:, :, None] / grid.all_anchors
    misfit = torch.maximum(ratios, 1 / ratios).amax(-1)
    # A box that is unlike every anchor still gets the least unlike.
    suits = ((misfit < anchor_ratio) | (misfit == misfit.amin(-1, keepdim=True)))[..., grid.mask]

    in_cells = (centres / grid.stride)[:, :, None]
    corner = torch.arange(4, device=centres.device)
    cells = (in_cells - 0.5).floor() + torch.stack([corner % 2, corner // 2], dim=1)
    offsets = (in_cells - cells - 0.5).abs().amax(-1)
    on_grid = ((cells >= 0) & (cells < grid.shape)).all(-1)
    reaches = on_grid & ((offsets <= 0.5) | (offsets < 0.5 + grid.reach))
    return _prior_indices(grid, cells, reaches[..., None] & suits[:, :, None] & targets.present[..., None, None])


def _best_box_wins(targets: Targets, grid: Grid, priors: Tensor, fit: Tensor, weights: Tensor) -> Assignment:
    """`fit` rates each claim from 0 to 1, and `weights` are by box. Priors inside a crowd are not negatives."""
    positive, owners = claim_owners(grid.count, priors, fit)
    classes = targets.classes.gather(1, owners)[..., None] == torch.arange(grid.spec.classes, device=priors.device)
    negative = ~positive & ~in_crowd(targets, (grid.prior_cells + 0.5) * grid.stride)
    return Assignment(positive, weights.gather(1, owners) * positive, negative, boxes_of(targets, owners), classes)


def assign_best_per_head(targets: Targets, grid: Grid, ignore_iou: float) -> Assignment:
    """`classic`: each head's best anchor, at the box's cell. Anchors there that fit well are not negatives."""
    _, sizes = centres_and_sizes(targets.boxes)
    # The port measures in cells, and counts both ends of a side.
    fit = shape_iou(sizes[:, :, None] / grid.stride + 1, grid.all_anchors[grid.mask] / grid.stride + 1)
    best = fit.argmax(-1, keepdim=True) == torch.arange(len(grid.mask), device=fit.device)
    ignored, _ = claim_owners(grid.count, _priors_at_own_cell(targets, grid, fit > ignore_iou))
    return _last_box_wins(targets, grid, best)._replace(negative=~ignored)


@torch.no_grad()
def assign_best_overall(logits: Tensor, targets: Targets, grid: Grid, ignore_iou: float) -> Assignment:
    """`paper`: the best of all the network's anchors, at the box's cell. Near misses are not negatives."""
    _, sizes = centres_and_sizes(targets.boxes)
    best = shape_iou(sizes[:, :, None], grid.all_anchors).argmax(-1, keepdim=True)
    wanted = _last_box_wins(targets, grid, best == grid.mask)
    overlaps = iou(grid.decode(logits)[:, :, None], targets.boxes[:, None])
    return wanted._replace(negative=wanted.negative & ~((overlaps > ignore_iou) & targets.present[:, None]).any(-1))


def _last_box_wins(targets: Targets, grid: Grid, anchors: Tensor) -> Assignment:
    """Boxes that land on one prior leave it the last one's geometry and all their classes."""
    priors = _priors_at_own_cell(targets, grid, anchors)
    positive, owners = claim_owners(grid.count, priors)
    count = grid.spec.classes
    classes = positive.new_zeros(len(priors), (grid.count + 1) * count)
    classes.scatter_(1, (priors * count + targets.classes[..., None, None]).flatten(1), True)
    return Assignment(
        positive, positive.float(), ~positive, boxes_of(targets, owners), classes.unflatten(1, (-1, count))[:, :-1]
    )


def _priors_at_own_cell(targets: Targets, grid: Grid, anchors: Tensor) -> Tensor:
    centres, _ = centres_and_sizes(targets.boxes)
    cells = torch.minimum((centres / grid.stride).floor(), grid.shape - 1)  # A centre may lie on the far edge.
    return _prior_indices(grid, cells[:, :, None], (anchors & targets.present[..., None])[:, :, None])


def _prior_indices(grid: Grid, cells: Tensor, claimed: Tensor) -> Tensor:
    """The prior of each claim. What is not claimed goes to a spare prior past the end."""
    anchors = len(grid.mask)
    first = (cells[..., 1].long() * grid.columns + cells[..., 0].long()) * anchors
    return torch.where(claimed, first[..., None] + torch.arange(anchors, device=cells.device), grid.count)


def claim_owners(count: int, priors: Tensor, fit: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For each of `count` priors: whether it is claimed, and by which box. The best fit wins, and then the last box."""
    images, rows = priors.shape[:2]
    priors = priors.flatten(2)
    rank = torch.arange(rows, device=priors.device)[:, None].expand_as(priors)
    if fit is not None:
        rank = (fit.flatten(2) * _FIT_LEVELS).long().clamp(0) * rows + rank
    best = priors.new_full((images, count + 1), -1).scatter_reduce(1, priors.flatten(1), rank.flatten(1), "amax")
    return best[:, :-1] >= 0, best[:, :-1] % rows


def boxes_of(targets: Targets, owners: Tensor) -> Tensor:
    return targets.boxes.gather(1, owners[..., None].expand(-1, -1, 4))


def in_crowd(targets: Targets, centres: Tensor) -> Tensor:
    centres, crowds = centres[:, None], targets.crowds[:, None]
    return ((centres > crowds[..., :2]) & (centres < crowds[..., 2:])).all(-1).any(-1)
