"""A decoupled, anchor-free head, after FCOS (arXiv 1904.01355) and YOLOX (arXiv 2107.08430)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipeline.images import Size
from pipeline.model import specs
from pipeline.model.blocks import relu_conv
from pipeline.model.heads.base import OBJECT_PRIOR, OUTPUT_GAIN, Head, cells_first
from pipeline.model.shapes import Shape

SIDES = 4  # The distances to a box's left, top, right and bottom come before the classes.
_FIRST_DISTANCE = 2.0  # in cells
_MAX_LOG_DISTANCE = 8.0  # Far past any real box, and keeps areas finite.


@dataclass(frozen=True)
class Points:
    """The cells of all levels, each level through rows and then columns. Pairs are x, y."""

    centres: Tensor  # (points, 2) in input pixels
    strides: Tensor  # (points, 2)
    level_shapes: Tensor  # (levels, 2) columns and rows
    level_starts: Tensor  # (levels,) the index of each one's first point

    @classmethod
    def build(cls, maps: Sequence[Shape], size: Size, device: torch.device) -> "Points":
        shapes = torch.tensor([(shape.width, shape.height) for shape in maps])
        counts = shapes.prod(dim=1)
        cells = [torch.cartesian_prod(torch.arange(shape.height), torch.arange(shape.width)).flip(1) for shape in maps]
        strides = (torch.tensor(size) / shapes).repeat_interleave(counts, dim=0)
        tensors = (torch.cat(cells) + 0.5) * strides, strides, shapes, counts.cumsum(0) - counts
        return cls(*(tensor.to(device) for tensor in tensors))

    def decode(self, logits: Tensor) -> Tensor:
        distances = logits[..., :SIDES].clamp(max=_MAX_LOG_DISTANCE).exp()
        before, after = distances[..., :2] * self.strides, distances[..., 2:] * self.strides
        return torch.cat([self.centres - before, self.centres + after], dim=-1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., SIDES:].sigmoid()


class AnchorFreeHead(Head):
    def __init__(self, spec: specs.AnchorFreeHead, inputs: Sequence[Shape]) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.stems = nn.ModuleList(
            nn.Identity() if shape.channels == width else relu_conv(shape.channels, width, 1) for shape in inputs
        )
        self.box_branches = nn.ModuleList(relu_conv(width, width, 3) for _ in inputs)
        self.class_branches = nn.ModuleList(relu_conv(width, width, 3) for _ in inputs)
        self.box_outputs = nn.ModuleList(nn.Conv2d(width, SIDES, 1) for _ in inputs)
        self.class_outputs = nn.ModuleList(nn.Conv2d(width, spec.classes, 1) for _ in inputs)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """One tensor for all levels, (images, points, 4 + classes)."""
        boxes, classes = [], []
        for level, features in enumerate(maps):
            features = self.stems[level](features)
            boxes.append(cells_first(self.box_outputs[level](self.box_branches[level](features)), SIDES))
            classes.append(
                cells_first(self.class_outputs[level](self.class_branches[level](features)), self.spec.classes)
            )
        return [torch.cat([torch.cat(boxes, dim=1), torch.cat(classes, dim=1)], dim=2).float()]

    def decoders(self, maps: Sequence[Shape], size: Size, device: torch.device) -> list[Points]:
        return [Points.build(maps, size, device)]

    def output_layers(self) -> list[nn.Module]:
        return [*self.box_outputs, *self.class_outputs]

    @torch.no_grad()
    def start_from_priors(self) -> None:
        class_bias = math.log(OBJECT_PRIOR / math.sqrt(self.spec.classes))
        for outputs, bias in ((self.box_outputs, math.log(_FIRST_DISTANCE)), (self.class_outputs, class_bias)):
            for output in outputs:
                output.get_parameter("weight").mul_(OUTPUT_GAIN)
                output.get_parameter("bias").fill_(bias)

    def class_rows(self) -> dict[nn.Module, tuple[int, int]]:
        return dict.fromkeys(self.class_outputs, (1, 0))
