"""From every prediction's scores to an image's detections."""

import cv2
import numpy as np
import torch
from torch import Tensor

MAX_CANDIDATES = 30_000  # A cap by count, never by the clock, so that results do not depend on the machine.

Selected = tuple[Tensor, Tensor, Tensor]  # one image's corners, scores and classes


def select_detections(corners: Tensor, scores: Tensor, conf: float, iou: float, max_detections: int) -> list[Selected]:
    """For each image of a batch, on the CPU and best first: every class above `conf`, then NMS within each class."""
    limit = max(MAX_CANDIDATES, max_detections)
    if scores.is_cpu:
        candidates = [_candidates(*image, conf) for image in zip(corners, scores, strict=True)]
    else:
        candidates = _candidates_together(corners, scores, conf, limit)
    return [_best_apart(*image, iou, max_detections, limit) for image in candidates]


def _candidates(corners: Tensor, scores: Tensor, conf: float) -> Selected:
    """In NumPy, since torch would wake its threads, and they would then spin against those of ONNX Runtime."""
    predictions, classes = map(torch.from_numpy, np.divmod(np.flatnonzero(scores.numpy() > conf), scores.shape[1]))
    return corners[predictions], scores[predictions, classes], classes


def _candidates_together(corners: Tensor, scores: Tensor, conf: float, limit: int) -> list[Selected]:
    """This waits for the GPU twice for the whole batch."""
    counts = (scores > conf).sum((1, 2)).clamp(max=limit).tolist()
    best, positions = scores.flatten(1).topk(max(counts))
    boxes = corners.gather(1, (positions // scores.shape[2])[..., None].expand(-1, -1, 4))
    rows = torch.cat([boxes, best[..., None], (positions % scores.shape[2])[..., None]], dim=2).cpu()
    return [(image[:n, :4], image[:n, 4], image[:n, 5].long()) for image, n in zip(rows, counts, strict=True)]


def _best_apart(
    corners: Tensor, scores: Tensor, classes: Tensor, iou: float, max_detections: int, limit: int
) -> Selected:
    # A box is only ever suppressed by a better one, so the best few candidates usually settle the whole answer.
    count, limit = 4 * max_detections, min(len(scores), limit)
    while True:
        best = scores.topk(min(count, limit)).indices
        kept = best[_nms_by_class(corners[best], scores[best], classes[best], iou)[:max_detections]]
        if len(kept) == max_detections or count >= limit:
            return corners[kept], scores[kept], classes[kept]
        count *= 3


def _nms_by_class(corners: Tensor, scores: Tensor, classes: Tensor, iou: float) -> Tensor:
    if not len(corners):
        return torch.zeros_like(classes)
    # Each class is moved to a region of its own. In float32 that would round the boxes of late classes.
    apart = corners.double() + classes[:, None] * (corners.max() - corners.min() + 1).double()
    apart[:, 2:] -= apart[:, :2]
    # torchvision has the same NMS, but importing it takes as long as torch itself.
    return torch.tensor(cv2.dnn.NMSBoxes(apart.numpy(), scores.float().numpy(), 0, iou), dtype=torch.int64)  # type: ignore[arg-type]
