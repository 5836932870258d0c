"""YOLOv3's head, and the decoder that the loss, evaluation, prediction and ONNX share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.blocks import ConvBlock
from pipeline.model.heads.base import OBJECT_PRIOR, OUTPUT_GAIN, Head, cells_first
from pipeline.model.shapes import Shape, output_shapes
from pipeline.model.specs import BOX_FIELDS, Yolo

_MAX_LOG_SIZE = 10.0  # Far past any real box, and keeps areas finite.


class Slots(NamedTuple):
    """A slot is one anchor of one level. Each cell of that level has a prior for it. Pairs are x, y."""

    levels: Tensor  # (slots,)
    anchors: Tensor  # (slots, 2) in input pixels
    listed: Tensor  # (slots, anchors, 2), all the anchors that the level's [yolo] section lists, padded with zeros
    positions: Tensor  # (slots,) of the slot's own anchor among those
    strides: Tensor  # (slots, 2) input pixels per cell
    shapes: Tensor  # (slots, 2) columns and rows
    reaches: Tensor  # (slots, 1) how far outside its cell a prior can put a centre, in cells
    firsts: Tensor  # (slots,) the prior in the top left cell
    steps: Tensor  # (slots, 2) priors from one column, and from one row, to the next


@dataclass(frozen=True)
class Priors:
    """A prior is one anchor at one cell. Priors run through levels, rows, columns and then anchors."""

    classes: int
    slots: Slots
    levels: Tensor  # (priors,)
    level_counts: Tensor  # (levels,) of priors
    origins: Tensor  # (priors, 2), the least x and y that a prior can give a centre, in input pixels
    spans: Tensor  # (priors, 2), from there to the most
    anchors: Tensor  # (priors, 2)

    @classmethod
    def build(cls, levels: Sequence[tuple[Yolo, Shape]], size: Size, device: torch.device) -> "Priors":
        slots, origins, spans, anchors = [], [], [], []
        counts = [shape.height * shape.width * len(yolo.mask) for yolo, shape in levels]
        most_listed = max(len(yolo.anchors) for yolo, _ in levels)
        for level, (yolo, (_, rows, columns)) in enumerate(levels):
            stride, reach, step = (size[0] / columns, size[1] / rows), (yolo.scale_xy - 1) / 2, len(yolo.mask)
            listed = [tuple(map(float, anchor)) for anchor in yolo.anchors] + [(0.0, 0.0)] * most_listed
            for first, position in enumerate(yolo.mask, sum(counts[:level])):
                geometry = stride, (columns, rows), [reach], first, (step, step * columns)
                slots.append((level, listed[position], listed[:most_listed], position, *geometry))
            cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).repeat_interleave(step, 0)
            origins.append((cells - reach) * torch.tensor(stride))
            spans.append(yolo.scale_xy * torch.tensor(stride).expand(len(cells), 2))
            anchors.append(torch.tensor(listed)[list(yolo.mask)].repeat(rows * columns, 1))
        return cls(
            levels[0][0].classes,
            Slots(*(torch.tensor(column, device=device) for column in zip(*slots, strict=True))),
            torch.repeat_interleave(torch.tensor(counts)).to(device),
            torch.tensor(counts, device=device),
            *(torch.cat(parts).to(device) for parts in (origins, spans, anchors)),
        )

    @property
    def count(self) -> int:
        return self.origins.shape[0]

    @property
    def centres(self) -> Tensor:
        return self.origins.add(self.spans, alpha=0.5)

    def decode(self, logits: Tensor) -> Tensor:
        """From the head's output (images, priors, 5 + classes), or its first four fields, to corners in pixels."""
        offsets, log_sizes = logits[..., :4].chunk(2, dim=-1)
        centres = self.origins + offsets.sigmoid() * self.spans
        half_sizes = log_sizes.clamp(max=_MAX_LOG_SIZE).exp() * (self.anchors / 2)
        return torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., BOX_FIELDS:].sigmoid() * logits[..., 4:BOX_FIELDS].sigmoid()

    def encode(self, corners: Tensor) -> tuple[Tensor, Tensor]:
        """What `decode` needs to give these boxes: the sigmoids of x and y, and the logits of width and height."""
        centres, sizes = centres_and_sizes(corners)
        return (centres - self.origins) / self.spans, (sizes / self.anchors).log()


class AnchorHead(Head):
    def __init__(self, spec: specs.AnchorHead, inputs: Sequence[Shape]) -> None:
        super().__init__()
        self.spec = spec
        self.outputs = nn.ModuleList(
            ConvBlock(conv, shape.channels) for (conv, _), shape in zip(spec.levels, inputs, strict=True)
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        """(images, priors, 5 + classes)"""
        outputs = (output(features) for output, features in zip(self.outputs, maps, strict=True))
        return torch.cat([cells_first(logits, BOX_FIELDS + self.spec.classes) for logits in outputs], dim=1).float()

    def decoder(self, maps: Sequence[Shape], size: Size, device: torch.device) -> Priors:
        levels = zip(self.spec.levels, maps, strict=True)
        return Priors.build(
            [(yolo, output_shapes((conv,), [shape])[0]) for (conv, yolo), shape in levels], size, device
        )

    def output_layers(self) -> list[nn.Module]:
        return list(self.outputs)

    @torch.no_grad()
    def start_from_priors(self) -> None:
        for block, (conv, yolo) in zip(self.outputs, self.spec.levels, strict=True):
            output: Any = block.norm if conv.batch_norm else block.conv
            output.weight *= OUTPUT_GAIN
            bias = output.bias.view(len(yolo.mask), -1)
            bias[:, :4] = 0
            bias[:, 4] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
            bias[:, BOX_FIELDS:] = -math.log(yolo.classes)

    def class_rows(self) -> dict[nn.Module, tuple[int, int]]:
        levels = zip(self.outputs, self.spec.levels, strict=True)
        return {block: (len(yolo.mask), BOX_FIELDS) for block, (_, yolo) in levels}


def centres_and_sizes(corners: Tensor) -> tuple[Tensor, Tensor]:
    lows, highs = corners.chunk(2, dim=-1)
    return lows.lerp(highs, 0.5), highs - lows
