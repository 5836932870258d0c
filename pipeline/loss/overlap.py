"""Measures of how well boxes agree. Boxes are corners (..., 4), and leading dimensions broadcast."""

import math

import torch
from torch import Tensor

from pipeline.model.heads.anchors import centres_and_sizes

_TINY = 1e-9


def iou(first: Tensor, second: Tensor) -> Tensor:
    shared = (torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])).clamp(0)
    return _over_union(shared, first[..., 2:] - first[..., :2], second[..., 2:] - second[..., :2])


def shape_iou(first_sizes: Tensor, second_sizes: Tensor) -> Tensor:
    """The IoU that boxes of these sizes (..., 2) would have if they shared a centre."""
    return _over_union(torch.minimum(first_sizes, second_sizes), first_sizes, second_sizes)


def complete_iou(predicted: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """CIoU (Zheng et al., arXiv 1911.08287), which also has a gradient for boxes that do not touch, and plain IoU."""
    overlap = iou(predicted, wanted)
    (centres, sizes), (wanted_centres, wanted_sizes) = centres_and_sizes(predicted), centres_and_sizes(wanted)
    hull = torch.maximum(predicted[..., 2:], wanted[..., 2:]) - torch.minimum(predicted[..., :2], wanted[..., :2])
    distance = (centres - wanted_centres).square().sum(-1) / (hull.square().sum(-1) + _TINY)
    aspect = (_diagonal_angle(sizes) - _diagonal_angle(wanted_sizes)).square() * (4 / math.pi**2)
    aspect_weight = (aspect / (1 - overlap + aspect + _TINY)).detach()
    return overlap - distance - aspect_weight * aspect, overlap


def _diagonal_angle(sizes: Tensor) -> Tensor:
    return torch.atan2(sizes[..., 0], sizes[..., 1] + _TINY)


def _over_union(shared: Tensor, first: Tensor, second: Tensor) -> Tensor:
    intersection = _area(shared)
    return intersection / (_area(first) + _area(second) - intersection + _TINY)


def _area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # The gradient of `prod` would wait for the GPU to look for zeros.
