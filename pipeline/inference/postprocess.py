"""From every prediction's scores to an image's detections."""

import torch
from torch import Tensor
from torchvision.ops import nms

MAX_CANDIDATES = 30_000  # A cap by count, never by the clock, so that results do not depend on the machine.


def select_detections(
    corners: Tensor, scores: Tensor, conf: float, iou: float, max_detections: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One image's corners, scores and classes, best first: every class above `conf`, then NMS within each class."""
    likely = (scores.amax(dim=1) > conf).nonzero()[:, 0]
    corners, scores = corners[likely], scores[likely]
    predictions, classes = (scores > conf).nonzero(as_tuple=True)
    candidates = scores[predictions, classes]
    limit = min(len(candidates), max(MAX_CANDIDATES, max_detections))
    # A box is only ever suppressed by a better one, so the best few candidates usually settle the whole answer.
    count = 4 * max_detections
    while True:
        best = candidates.topk(min(count, limit)).indices
        kept = best[_nms_by_class(corners[predictions[best]], candidates[best], classes[best], iou)[:max_detections]]
        if len(kept) == max_detections or count >= limit:
            return corners[predictions[kept]], candidates[kept], classes[kept]
        count *= 3


def _nms_by_class(corners: Tensor, scores: Tensor, classes: Tensor, iou: float) -> Tensor:
    if not len(corners):
        return torch.zeros_like(classes)
    # Each class is moved to a region of its own. In float32 that would round the boxes of late classes.
    apart = corners.double() + classes[:, None] * (corners.max() - corners.min() + 1).double()
    return nms(apart, scores.double(), iou)
