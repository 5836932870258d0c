"""Box voting (Gidaris and Komodakis, arXiv 1505.01749) among neighbouring cells, which evens out each one's error.

It comes before NMS and has no threshold, so an exported graph holds it too.
"""

import torch
from torch import Tensor, nn

from pipeline.loss.overlap import iou
from pipeline.model.heads.anchor_free import Points

_IOU_POWER, _SCORE_POWER = 6, 3  # so high that a cell which sees another object, or none, has next to no say
_LEAST_WEIGHT = 1e-20


class BoxVoting(nn.Module):
    def __init__(self, points: Points) -> None:
        super().__init__()
        levels = zip(points.level_starts.tolist(), points.level_shapes.tolist(), strict=True)
        voters = torch.cat([start + _neighbours(*shape) for start, shape in levels], dim=1)
        self._voters = voters.flatten().to(points.centres.device)

    def forward(self, corners: Tensor, scores: Tensor) -> Tensor:
        """Each box becomes a weighted mean of the nine round it."""
        images, points = -1, corners.shape[1]
        others = corners.index_select(1, self._voters).reshape(images, 9, points, 4)
        trust = scores.amax(dim=2).pow(_SCORE_POWER).index_select(1, self._voters).reshape(images, 9, points)
        weights = (iou(corners[:, None], others).pow(_IOU_POWER) * trust + _LEAST_WEIGHT)[..., None]
        return (others * weights).sum(dim=1) / weights.sum(dim=1)


def _neighbours(columns: int, rows: int) -> Tensor:
    """(9, cells). At the edge of the map, the nearest cell stands in."""
    offsets = torch.tensor([-1, 0, 1])[:, None]
    near_rows, near_columns = ((torch.arange(count) + offsets).clamp(0, count - 1) for count in (rows, columns))
    return (near_rows[:, None, :, None] * columns + near_columns[None, :, None, :]).reshape(9, -1)
