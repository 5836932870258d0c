"""The errors that the anchor head's losses are made of, for each prior of each image."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import softplus

from pipeline.loss.assign import Assignment
from pipeline.model.heads.anchors import Priors
from pipeline.model.specs import BOX_FIELDS


def split_fields(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The box, the objectness and the classes. Each slice would have a gradient as large as all the logits."""
    box, objectness, classes = logits.split([4, 1, logits.shape[-1] - BOX_FIELDS], dim=-1)
    return box, objectness.squeeze(-1), classes


def coordinate_errors(box: Tensor, wanted: Assignment, priors: Priors) -> Tensor:
    """Four for each positive: cross-entropy of the x and y offsets, and squared error of the log width and height."""
    offsets, log_sizes = priors.encode(wanted.boxes)
    offset_errors = cross_entropy(box[..., :2], offsets.clamp(0, 1), reduction="none")
    errors = torch.cat([offset_errors, (box[..., 2:] - log_sizes).square()], dim=-1)
    return torch.where(wanted.positive[..., None], errors, 0)


def objectness_errors(
    objectness: Tensor, wanted: Assignment, negatives_weight: float, goal: Tensor | float = 1.0
) -> Tensor:
    """Cross-entropy toward `goal` on positives, and toward 0 on negatives."""
    weight = wanted.weight + negatives_weight * wanted.negative
    return softplus(objectness) * weight - objectness * (goal * wanted.weight)


def class_errors(classes: Tensor, wanted: Assignment) -> Tensor:
    return cross_entropy(classes, wanted.classes.to(classes.dtype), reduction="none").sum(-1) * wanted.weight
