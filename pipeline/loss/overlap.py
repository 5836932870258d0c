"""Measures of how well boxes agree. Boxes are corners (..., 4), and leading dimensions broadcast."""

import math

import torch
from torch import Tensor

_TINY = 1e-9


def iou(first: Tensor, second: Tensor) -> Tensor:
    (lows, highs), (other_lows, other_highs) = first.chunk(2, dim=-1), second.chunk(2, dim=-1)
    shared = (torch.minimum(highs, other_highs) - torch.maximum(lows, other_lows)).relu()
    return _over_union(shared, highs - lows, other_highs - other_lows)


def shape_iou(first_sizes: Tensor, second_sizes: Tensor) -> Tensor:
    """The IoU that boxes of these sizes (..., 2) would have if they shared a centre."""
    return _over_union(torch.minimum(first_sizes, second_sizes), first_sizes, second_sizes)


def complete_iou(predicted: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """CIoU (Zheng et al., arXiv 1911.08287), which also has a gradient for boxes that do not touch, and plain IoU."""
    (lows, highs), (wanted_lows, wanted_highs) = predicted.chunk(2, dim=-1), wanted.chunk(2, dim=-1)
    sizes, wanted_sizes = highs - lows, wanted_highs - wanted_lows
    inner = highs.clamp(max=wanted_highs) - lows.clamp(min=wanted_lows)
    overlap = _over_union(inner.relu(), sizes, wanted_sizes)

    hull, twice_apart = sizes + wanted_sizes - inner, lows + highs - (wanted_lows + wanted_highs)
    distance = twice_apart.square().sum(-1) / (4 * hull.square().sum(-1) + _TINY)
    aspect = (_diagonal_angle(sizes) - _diagonal_angle(wanted_sizes)).square() * (4 / math.pi**2)
    aspect_weight = (aspect / (1 - overlap + aspect + _TINY)).detach()
    return overlap - distance - aspect_weight * aspect, overlap


def _diagonal_angle(sizes: Tensor) -> Tensor:
    widths, heights = sizes.unbind(-1)
    return torch.atan2(widths, heights + _TINY)


def _over_union(shared: Tensor, first: Tensor, second: Tensor) -> Tensor:
    intersection = _area(shared)
    return intersection / (_area(first) + _area(second) - intersection + _TINY)


def _area(sizes: Tensor) -> Tensor:
    return torch.mul(*sizes.unbind(-1))  # The gradient of `prod` would wait for the GPU to look for zeros.
