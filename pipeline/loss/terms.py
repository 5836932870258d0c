"""The parts that the losses are made of. Each is a sum over one head's priors; `losses` divides and weights them."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import softplus

from pipeline.loss.assign import Assignment
from pipeline.loss.overlap import complete_iou
from pipeline.model.heads.anchors import Grid
from pipeline.model.specs import BOX_FIELDS


def overlap_error(logits: Tensor, wanted: Assignment, grid: Grid) -> tuple[Tensor, Tensor]:
    """1 - CIoU over the positives, and each prior's IoU with its box."""
    complete, plain = complete_iou(grid.decode(logits), wanted.boxes)
    return ((1 - complete) * wanted.weight).sum(), plain.detach()


def coordinate_errors(logits: Tensor, wanted: Assignment, grid: Grid, weight: Tensor | float = 1.0) -> Tensor:
    """Four sums: cross-entropy of the x and y offsets, and squared error of the log width and height."""
    offsets, log_sizes = grid.encode(wanted.boxes)
    offset_errors = cross_entropy(logits[..., :2], offsets.clamp(0, 1), reduction="none")
    errors = torch.cat([offset_errors, (logits[..., 2:4] - log_sizes).square()], dim=-1)
    return torch.where(wanted.positive[..., None], errors * weight, 0).sum((0, 1))


def objectness_error(logits: Tensor, wanted: Assignment, negatives_weight: float, goal: Tensor | float = 1.0) -> Tensor:
    """Cross-entropy toward `goal` on positives, and toward 0 on negatives."""
    objectness = logits[..., 4]
    toward_zero = softplus(objectness)
    return ((toward_zero - goal * objectness) * wanted.weight + negatives_weight * toward_zero * wanted.negative).sum()


def class_error(logits: Tensor, wanted: Assignment) -> Tensor:
    errors = cross_entropy(logits[..., BOX_FIELDS:], wanted.classes.to(logits.dtype), reduction="none")
    return (errors.sum(-1) * wanted.weight).sum()
