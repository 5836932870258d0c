"""A decoupled, anchor-free head, after FCOS (arXiv 1904.01355) and YOLOX (arXiv 2107.08430)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.imaging.images import Size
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
        before, after = logits[..., :SIDES].clamp(max=_MAX_LOG_DISTANCE).exp().chunk(2, dim=-1)
        return torch.cat([self.centres - before * self.strides, self.centres + after * self.strides], dim=-1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., SIDES:].sigmoid()


class Branch(nn.Module):
    """All levels share its weights, so what is learned at one size serves the others. Only BatchNorm is their own."""

    def __init__(self, width: int, levels: int, fields: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(levels))
        self.shared: nn.Module = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.output = nn.Conv2d(width, fields, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """(images, points, fields)"""
        hidden = (own(self.shared(features)).relu_() for own, features in zip(self.levels, maps, strict=True))
        return torch.cat([cells_first(self.output(level), self.output.out_channels) for level in hidden], dim=1)

    def fold_batch_norm(self) -> None:
        """Each level gets a convolution of its own."""
        if isinstance(conv := self.shared, nn.Conv2d):
            self.levels = nn.ModuleList(fuse_conv_bn_eval(conv, norm) for norm in self.levels)  # type: ignore[arg-type]
            self.shared = nn.Identity()


class AnchorFreeHead(Head):
    def __init__(self, spec: specs.AnchorFreeHead, inputs: Sequence[Shape]) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.stems = nn.ModuleList(
            nn.Identity() if shape.channels == width else relu_conv(shape.channels, width, 1) for shape in inputs
        )
        self.boxes, self.classes = Branch(width, len(inputs), SIDES), Branch(width, len(inputs), spec.classes)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """(images, points, 4 + classes)"""
        maps = [stem(features) for stem, features in zip(self.stems, maps, strict=True)]
        return torch.cat([self.boxes(maps), self.classes(maps)], dim=2).float()

    def decoder(self, maps: Sequence[Shape], size: Size, device: torch.device) -> Points:
        return Points.build(maps, size, device)

    def output_layers(self) -> list[nn.Module]:
        return [self.boxes.output, self.classes.output]

    @torch.no_grad()
    def start_from_priors(self) -> None:
        class_bias = math.log(OBJECT_PRIOR / math.sqrt(self.spec.classes))
        for branch, bias in ((self.boxes, math.log(_FIRST_DISTANCE)), (self.classes, class_bias)):
            branch.output.weight.mul_(OUTPUT_GAIN)
            branch.output.get_parameter("bias").fill_(bias)

    def class_rows(self) -> dict[nn.Module, tuple[int, int]]:
        return {self.classes.output: (1, 0)}
