"""The three losses: each is an assignment, a choice of terms and a way to divide them.

Every divisor is a count over the global batch. So the losses of all ranks and micro-batches simply add up, and the
gradient does not depend on how the batch was split.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.config.schema import LossConfig
from pipeline.data.batch import Targets
from pipeline.loss import assign, terms
from pipeline.loss.assign import Assignment
from pipeline.model.head import Grid, centres_and_sizes

Terms = dict[str, Tensor]


class GlobalCounts(NamedTuple):
    images: int
    labels: Tensor  # `Loss.count`, summed over the ranks


@dataclass(frozen=True)
class Loss(ABC):
    config: LossConfig

    def count(self, targets: Targets, grids: list[Grid]) -> Tensor:
        """What these images add to the divisor. It is needed before the first forward pass of a step."""
        return targets.present.sum()

    @abstractmethod
    def assign(self, logits: list[Tensor], targets: Targets, grids: list[Grid]) -> list[Assignment]: ...

    @abstractmethod
    def head_terms(self, logits: Tensor, wanted: Assignment, grid: Grid, counts: GlobalCounts, head: int) -> Terms:
        """One head's terms, divided but not yet weighted."""

    def __call__(self, logits: list[Tensor], targets: Targets, grids: list[Grid], counts: GlobalCounts) -> Terms:
        """Each term summed over the heads, and their weighted sum as "loss"."""
        totals: Terms = {}
        for head, wanted in enumerate(self.assign(logits, targets, grids)):
            for name, value in self.head_terms(logits[head], wanted, grids[head], counts, head).items():
                totals[name] = totals[name] + value if name in totals else value
        weights = {"objectness": self.config.objectness, "class": self.config.classes}
        weighted = [weights.get(name, self.config.box) * value for name, value in totals.items()]
        return {"loss": sum(weighted[1:], weighted[0]), **totals}


class DefaultLoss(Loss):
    """CIoU, with objectness trained toward the IoU so that a score ranks boxes by their quality. Per box."""

    def assign(self, logits: list[Tensor], targets: Targets, grids: list[Grid]) -> list[Assignment]:
        return assign.assign_dynamic(logits, targets, grids, self.config.anchor_ratio)

    def head_terms(self, logits: Tensor, wanted: Assignment, grid: Grid, counts: GlobalCounts, head: int) -> Terms:
        box, quality = terms.overlap_error(logits, wanted, grid)
        weight = assign.BOX_WEIGHT * counts.labels.clamp(min=counts.images)  # Backgrounds alone must not explode.
        return {
            "box": box / weight,
            "objectness": terms.objectness_error(logits, wanted, self.config.negatives, quality) / weight,
            "class": terms.class_error(logits, wanted) / weight,
        }


class ClassicLoss(Loss):
    """The widely copied PyTorch port. Per slot, but the class term is per positive and class."""

    def count(self, targets: Targets, grids: list[Grid]) -> Tensor:
        return torch.stack([head.positive.sum() for head in self.assign([], targets, grids)])

    def assign(self, logits: list[Tensor], targets: Targets, grids: list[Grid]) -> list[Assignment]:
        return [assign.assign_best_per_head(targets, grid, self.config.ignore_iou) for grid in grids]

    def head_terms(self, logits: Tensor, wanted: Assignment, grid: Grid, counts: GlobalCounts, head: int) -> Terms:
        slots = counts.images * grid.slots
        return {
            **dict(zip("xywh", terms.coordinate_errors(logits, wanted, grid) / slots, strict=True)),
            "objectness": terms.objectness_error(logits, wanted, self.config.negatives) / slots,
            "class": terms.class_error(logits, wanted) / (counts.labels[head].clamp(min=1) * grid.spec.classes),
        }


class PaperLoss(Loss):
    """The loss whose gradient Darknet's yolo layer writes out by hand. Per image."""

    def assign(self, logits: list[Tensor], targets: Targets, grids: list[Grid]) -> list[Assignment]:
        return [
            assign.assign_best_overall(head, targets, grid, self.config.ignore_iou)
            for head, grid in zip(logits, grids, strict=True)
        ]

    def head_terms(self, logits: Tensor, wanted: Assignment, grid: Grid, counts: GlobalCounts, head: int) -> Terms:
        relative_sizes = centres_and_sizes(wanted.boxes)[1] / (grid.stride * grid.shape)
        x, y, w, h = terms.coordinate_errors(logits, wanted, grid, 2 - relative_sizes.prod(-1, keepdim=True))
        sums = {
            "x": x,
            "y": y,
            "w": w / 2,
            "h": h / 2,
            "objectness": terms.objectness_error(logits, wanted, self.config.negatives),
            "class": terms.class_error(logits, wanted),
        }
        return {name: value / counts.images for name, value in sums.items()}


def build_loss(config: LossConfig) -> Loss:
    match config.name:
        case "default":
            return DefaultLoss(config)
        case "classic":
            return ClassicLoss(config)
        case "paper":
            return PaperLoss(config)
