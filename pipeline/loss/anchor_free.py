"""The default loss of the anchor-free head: task-aligned assignment, CIoU and the quality focal loss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from pipeline.data.batch import Targets
from pipeline.loss.assign import BOX_WEIGHT, Assignment, boxes_of, claim_owners, in_crowd
from pipeline.loss.losses import GlobalCounts, Loss, Terms
from pipeline.loss.overlap import complete_iou, iou
from pipeline.model.heads.anchor_free import SIDES, Points
from pipeline.model.heads.anchors import centres_and_sizes

_WINDOW = 4  # cells a side, round a box's centre on each level, from which its positives come
_POSITIVES = 10  # for one box
_IOU_POWER, _SCORE_POWER = 4, 0.5  # TOOD's power of 6 leaves a box few points to learn from in a short run.
_DIVISOR_PER_BOX = 10  # Puts the terms on the scale of the anchor loss, so that one set of weights suits both.


@dataclass(frozen=True)
class AnchorFreeLoss(Loss[Points]):
    needs_anchors = False

    def assign(self, logits: Tensor, targets: Targets, points: Points) -> Assignment:
        return assign_aligned(logits, targets, points)

    def terms(self, logits: Tensor, wanted: Assignment, points: Points, counts: GlobalCounts) -> Terms:
        sides, classes = logits.split([SIDES, logits.shape[-1] - SIDES], dim=-1)
        complete, _ = complete_iou(points.decode(sides), wanted.boxes)
        # A score is trained toward its box's quality, and errors that are small already count for little (GFL).
        goal = wanted.classes
        errors = cross_entropy(classes, goal, reduction="none") * (classes.sigmoid() - goal).square()
        divisor = _DIVISOR_PER_BOX * counts.labels.clamp(min=counts.images)  # Backgrounds alone must not explode.
        return {
            "box": ((1 - complete) * wanted.weight).sum() / divisor,
            "class": (errors.sum(-1) * (wanted.positive + self.config.negatives * wanted.negative)).sum() / divisor,
        }


@torch.no_grad()
def assign_aligned(logits: Tensor, targets: Targets, points: Points) -> Assignment:
    """After TOOD (arXiv 2108.07755): a box takes the points whose IoU and score are best together.

    The positives of a box share one weight by merit, so that a box that is still found badly counts in full.
    A positive's goal for its class is its share of the box's best merit, times the box's best IoU.
    """
    count = logits.shape[1]
    nearby, usable = _points_nearby(targets, points)
    images = torch.arange(len(logits), device=logits.device)[:, None, None]
    overlaps = iou(points.decode(logits)[images, nearby], targets.boxes[:, :, None]) * usable
    scores = logits[images, nearby, SIDES + targets.classes[..., None]].sigmoid()
    merits, best = (overlaps**_IOU_POWER * scores**_SCORE_POWER).topk(_POSITIVES)
    chosen, overlaps = torch.where(usable, nearby, count).gather(2, best), overlaps.gather(2, best)

    # A point that two boxes take goes to the one that it fits better.
    positive, owners = claim_owners(count, chosen, overlaps)
    rows = torch.arange(chosen.shape[1], device=logits.device)[:, None]
    won = (owners[images, chosen.clamp(max=count - 1)] == rows) & (chosen < count)
    merits, overlaps = merits * won, overlaps * won
    quality = merits / merits.amax(2, keepdim=True).clamp(min=1e-30) * overlaps.amax(2, keepdim=True)
    shares = merits / merits.sum(2, keepdim=True).clamp(min=1e-30)
    goal, weight = (
        logits.new_zeros(len(logits), count + 1).scatter_add(1, chosen.flatten(1), values.flatten(1))[:, :-1]
        for values in (quality, BOX_WEIGHT * shares)
    )
    classes = torch.zeros_like(logits[..., SIDES:]).scatter_(
        2, targets.classes.gather(1, owners)[..., None], goal[..., None]
    )
    negative = ~positive & ~in_crowd(targets, points.centres)
    return Assignment(positive, weight, negative, boxes_of(targets, owners), classes)


def _points_nearby(targets: Targets, points: Points) -> tuple[Tensor, Tensor]:
    """For each box, the points of its windows (images, boxes, candidates), and which of them lie inside it."""
    centres, sizes = (tensor[:, :, None, None] for tensor in centres_and_sizes(targets.boxes))
    strides, shapes = points.strides[points.level_starts][:, None], points.level_shapes[:, None]
    window = torch.arange(_WINDOW**2, device=centres.device)
    cells = (centres / strides - (_WINDOW - 1) / 2).floor() + torch.stack([window % _WINDOW, window // _WINDOW], dim=1)
    # A box that is smaller than the finest cell still gets the cell that it lies in.
    inside = ((cells + 0.5) * strides - centres).abs() <= torch.maximum(sizes, strides.amin(0)) / 2
    usable = (inside & (cells >= 0) & (cells < shapes)).all(-1) & targets.present[..., None, None]
    indices = points.level_starts[:, None] + cells[..., 1].long() * shapes[..., 0] + cells[..., 0].long()
    return (indices * usable).flatten(2), usable.flatten(2)
