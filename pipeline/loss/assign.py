"""Which slots of a head answer for which boxes.

Each rule makes claims of shape (images, boxes, cells, anchors), which are then scattered onto the slots. No shape
depends on what the labels say, so nothing here loops over images or waits for the GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.data.batch import Targets
from pipeline.loss.overlap import shape_iou
from pipeline.model.head import Grid, centres_and_sizes

_FIT_LEVELS = 1024


class Assignment(NamedTuple):
    positive: Tensor  # (images, slots)
    negative: Tensor  # (images, slots); a slot that is neither is ignored
    boxes: Tensor  # (images, slots, 4), meaningful where positive
    classes: Tensor  # (images, slots, classes), true for each wanted class


def assign_nearby(targets: Targets, grid: Grid, anchor_ratio: float) -> Assignment:
    """The default: every anchor of about the box's shape, in every cell that can reach its centre.

    A slot that several boxes claim goes to the closest. Slots inside a crowd are not negatives.
    """
    centres, sizes = centres_and_sizes(targets.boxes)
    ratios = sizes[:, :, None] / grid.all_anchors
    misfit = torch.maximum(ratios, 1 / ratios).amax(-1)
    # A box that is unlike every anchor still gets the least unlike.
    suits = ((misfit < anchor_ratio) | (misfit == misfit.amin(-1, keepdim=True)))[..., grid.mask]

    in_cells = (centres / grid.stride)[:, :, None]
    corner = torch.arange(4, device=centres.device)
    cells = (in_cells - 0.5).floor() + torch.stack([corner % 2, corner // 2], dim=1)  # the four round the centre
    offsets = (in_cells - cells - 0.5).abs().amax(-1)
    on_grid = ((cells >= 0) & (cells < grid.shape)).all(-1)
    reaches = on_grid & ((offsets <= 0.5) | (offsets < 0.5 + grid.reach))

    slots = _slots(grid, cells, reaches[..., None] & suits[:, :, None] & targets.present[..., None, None])
    closeness = ((1 - offsets) * _FIT_LEVELS).long().clamp(0)[..., None].expand_as(slots)
    positive, owners = _owners(grid, slots, closeness)
    class_indices = torch.arange(grid.spec.classes, device=centres.device)
    classes = targets.classes.gather(1, owners)[..., None] == class_indices
    return Assignment(positive, ~positive & ~_in_crowd(targets, grid), _boxes_of(targets, owners), classes)


def assign_best_per_head(targets: Targets, grid: Grid, ignore_iou: float) -> Assignment:
    """`classic`: each head's best anchor, at the box's cell. Anchors there that fit well are not negatives."""
    _, sizes = centres_and_sizes(targets.boxes)
    # The port measures in cells, and counts both ends of a side.
    fit = shape_iou(sizes[:, :, None] / grid.stride + 1, grid.all_anchors[grid.mask] / grid.stride + 1)
    best = fit.argmax(-1, keepdim=True) == torch.arange(len(grid.mask), device=fit.device)
    ignored, _ = _owners(grid, _slots_at_own_cell(targets, grid, fit > ignore_iou))
    return _last_box_wins(targets, grid, best)._replace(negative=~ignored)


def assign_best_overall(targets: Targets, grid: Grid) -> Assignment:
    """`paper`: the best of all the network's anchors, at the box's cell, if this head has that anchor."""
    _, sizes = centres_and_sizes(targets.boxes)
    best = shape_iou(sizes[:, :, None], grid.all_anchors).argmax(-1, keepdim=True)
    return _last_box_wins(targets, grid, best == grid.mask)


def _last_box_wins(targets: Targets, grid: Grid, anchors: Tensor) -> Assignment:
    """Boxes that land on one slot leave it the last one's geometry and all their classes."""
    slots = _slots_at_own_cell(targets, grid, anchors)
    positive, owners = _owners(grid, slots)
    count = grid.spec.classes
    classes = positive.new_zeros(len(slots), (grid.slots + 1) * count)
    classes.scatter_(1, (slots * count + targets.classes[..., None, None]).flatten(1), True)
    return Assignment(positive, ~positive, _boxes_of(targets, owners), classes.unflatten(1, (-1, count))[:, :-1])


def _slots_at_own_cell(targets: Targets, grid: Grid, anchors: Tensor) -> Tensor:
    centres, _ = centres_and_sizes(targets.boxes)
    cells = torch.minimum((centres / grid.stride).floor(), grid.shape - 1)  # A centre may lie on the far edge.
    return _slots(grid, cells[:, :, None], (anchors & targets.present[..., None])[:, :, None])


def _slots(grid: Grid, cells: Tensor, claimed: Tensor) -> Tensor:
    """The slot of each claim. What is not claimed goes to a spare slot past the end."""
    anchors = len(grid.mask)
    first = (cells[..., 1].long() * grid.columns + cells[..., 0].long()) * anchors
    return torch.where(claimed, first[..., None] + torch.arange(anchors, device=cells.device), grid.slots)


def _owners(grid: Grid, slots: Tensor, priority: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For each slot: whether it is claimed, and by which box. The highest priority wins, and then the last box."""
    images, rows = slots.shape[:2]
    rank = torch.arange(rows, device=slots.device)[:, None, None].expand_as(slots)
    if priority is not None:
        rank = priority * rows + rank
    best = slots.new_full((images, grid.slots + 1), -1).scatter_reduce(1, slots.flatten(1), rank.flatten(1), "amax")
    return best[:, :-1] >= 0, best[:, :-1] % rows


def _boxes_of(targets: Targets, owners: Tensor) -> Tensor:
    return targets.boxes.gather(1, owners[..., None].expand(-1, -1, 4))


def _in_crowd(targets: Targets, grid: Grid) -> Tensor:
    centres, crowds = ((grid.slot_cells + 0.5) * grid.stride)[:, None], targets.crowds[:, None]
    return ((centres > crowds[..., :2]) & (centres < crowds[..., 2:])).all(-1).any(-1)
