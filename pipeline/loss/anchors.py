"""The three losses of YOLOv3's anchor head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.data.batch import Targets
from pipeline.loss import assign, terms
from pipeline.loss.assign import Assignment
from pipeline.loss.losses import GlobalCounts, Loss, Terms
from pipeline.model.heads.anchors import Grid, centres_and_sizes


class AnchorLoss(Loss[Grid]):
    """CIoU, with objectness trained toward the IoU so that a score ranks boxes by their quality. Per box."""

    needs_anchors = True

    def assign(self, logits: list[Tensor], targets: Targets, grids: Sequence[Grid]) -> list[Assignment]:
        return assign.assign_dynamic(logits, targets, grids, self.config.anchor_ratio)

    def head_terms(self, logits: Tensor, wanted: Assignment, grid: Grid, counts: GlobalCounts, head: int) -> Terms:
        box, quality = terms.overlap_error(logits, wanted, grid)
        weight = assign.BOX_WEIGHT * counts.labels.clamp(min=counts.images)  # Backgrounds alone must not explode.
        return {
            "box": box / weight,
            "objectness": terms.objectness_error(logits, wanted, self.config.negatives, quality) / weight,
            "class": terms.class_error(logits, wanted) / weight,
        }


class ClassicLoss(Loss[Grid]):
    """The widely copied PyTorch port. Per prior, but the class term is per positive and class."""

    needs_anchors = True

    def count(self, targets: Targets, grids: Sequence[Grid]) -> Tensor:
        return torch.stack([head.positive.sum() for head in self.assign([], targets, grids)])

    def assign(self, logits: list[Tensor], targets: Targets, grids: Sequence[Grid]) -> list[Assignment]:
        return [assign.assign_best_per_head(targets, grid, self.config.ignore_iou) for grid in grids]

    def head_terms(self, logits: Tensor, wanted: Assignment, grid: Grid, counts: GlobalCounts, head: int) -> Terms:
        priors = counts.images * grid.count
        return {
            **dict(zip("xywh", terms.coordinate_errors(logits, wanted, grid) / priors, strict=True)),
            "objectness": terms.objectness_error(logits, wanted, self.config.negatives) / priors,
            "class": terms.class_error(logits, wanted) / (counts.labels[head].clamp(min=1) * grid.spec.classes),
        }


class PaperLoss(Loss[Grid]):
    """The loss whose gradient Darknet's yolo layer writes out by hand. Per image."""

    needs_anchors = True

    def assign(self, logits: list[Tensor], targets: Targets, grids: Sequence[Grid]) -> list[Assignment]:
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
