"""Box voting (Gidaris and Komodakis, arXiv 1505.01749) among neighbouring cells, which evens out each one's error.

It comes before NMS and has no threshold, so an exported graph holds it too.
"""

import torch
from torch import Tensor, nn

from pipeline.model.heads.anchor_free import Points

_IOU_POWER, _SCORE_POWER = 6, 3  # so high that a cell which sees another object, or none, has next to no say
_LEAST_WEIGHT, _LEAST_AREA = 1e-20, 1e-9


class BoxVoting(nn.Module):
    def __init__(self, points: Points) -> None:
        super().__init__()
        levels = zip(points.level_starts.tolist(), points.level_shapes.tolist(), strict=True)
        voters = torch.cat([start + _neighbours(*shape) for start, shape in levels], dim=1)
        self._voters = voters.flatten().to(points.centres.device)

    def forward(self, corners: Tensor, scores: Tensor) -> Tensor:
        """Each box becomes a weighted mean of the nine round it."""
        cells = torch.cat([corners, scores.amax(dim=2, keepdim=True).pow(_SCORE_POWER)], dim=2)
        # OpenCV gathers only along the first axis. The points then go last, where arithmetic is fastest.
        voters = cells.transpose(0, 1).index_select(0, self._voters).permute(1, 2, 0).reshape(-1, 5, 9, cells.shape[1])
        own, others, trust = corners.transpose(1, 2)[:, :, None], voters[:, :4], voters[:, 4:]
        shared = _area((own[:, 2:].minimum(others[:, 2:]) - own[:, :2].maximum(others[:, :2])).relu())
        union = _area(own[:, 2:] - own[:, :2]) + _area(others[:, 2:] - others[:, :2]) - shared
        weights = (shared / (union + _LEAST_AREA)).pow(_IOU_POWER) * trust + _LEAST_WEIGHT
        return ((others * weights).sum(dim=2) / weights.sum(dim=2)).transpose(1, 2)


def _area(sides: Tensor) -> Tensor:
    """It keeps its axis, since OpenCV would drop every axis of length one."""
    return sides[:, :1] * sides[:, 1:]


def _neighbours(columns: int, rows: int) -> Tensor:
    """(9, cells). At the edge of the map, the nearest cell stands in."""
    offsets = torch.tensor([-1, 0, 1])[:, None]
    near_rows, near_columns = ((torch.arange(count) + offsets).clamp(0, count - 1) for count in (rows, columns))
    return (near_rows[:, None, :, None] * columns + near_columns[None, :, None, :]).reshape(9, -1)
