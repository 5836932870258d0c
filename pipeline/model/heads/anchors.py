"""YOLOv3's head, and the decoder that the loss, evaluation, prediction and ONNX share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.blocks import ConvBlock
from pipeline.model.heads.base import OBJECT_PRIOR, OUTPUT_GAIN, Head, cells_first
from pipeline.model.shapes import Shape, output_shapes
from pipeline.model.specs import BOX_FIELDS, Yolo

_MAX_LOG_SIZE = 10.0  # Far past any real box, and keeps areas finite.


@dataclass(frozen=True)
class Grid:
    """A prior is one anchor at one cell. Priors run through rows, then columns, then anchors. Pairs are x, y."""

    spec: Yolo
    columns: int
    rows: int
    shape: Tensor  # (2,) columns and rows
    stride: Tensor  # (2,) input pixels per cell
    all_anchors: Tensor  # (the network's anchors, 2) in input pixels
    mask: Tensor  # (this head's anchors,) as indices into `all_anchors`
    prior_cells: Tensor  # (priors, 2)
    prior_anchors: Tensor  # (priors, 2)

    @classmethod
    def build(cls, spec: Yolo, columns: int, rows: int, input_size: Size, device: torch.device) -> "Grid":
        shape, mask = torch.tensor([columns, rows], device=device), torch.tensor(spec.mask, device=device)
        anchors = torch.tensor(spec.anchors, dtype=torch.float32, device=device)
        cells = torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device))
        return cls(
            spec,
            columns,
            rows,
            shape,
            stride=torch.tensor(input_size, device=device) / shape,
            all_anchors=anchors,
            mask=mask,
            prior_cells=cells.flip(1).repeat_interleave(len(spec.mask), dim=0).float(),
            prior_anchors=anchors[mask].repeat(rows * columns, 1),
        )

    @property
    def count(self) -> int:
        return self.rows * self.columns * len(self.spec.mask)

    @property
    def reach(self) -> float:
        """How far outside its cell a prior can put a centre, in cells."""
        return (self.spec.scale_xy - 1) / 2

    def decode(self, logits: Tensor) -> Tensor:
        """From a head's output (images, priors, 5 + classes) to corners in input pixels (images, priors, 4)."""
        centres = (logits[..., :2].sigmoid() * self.spec.scale_xy - self.reach + self.prior_cells) * self.stride
        half_sizes = logits[..., 2:4].clamp(max=_MAX_LOG_SIZE).exp() * self.prior_anchors / 2
        return torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits[..., BOX_FIELDS:].sigmoid() * logits[..., 4:BOX_FIELDS].sigmoid()

    def encode(self, corners: Tensor) -> tuple[Tensor, Tensor]:
        """What `decode` needs to give these boxes: the sigmoids of x and y, and the logits of width and height."""
        centres, sizes = centres_and_sizes(corners)
        offsets = (centres / self.stride - self.prior_cells + self.reach) / self.spec.scale_xy
        return offsets, (sizes / self.prior_anchors).log()


class AnchorHead(Head):
    def __init__(self, spec: specs.AnchorHead, inputs: Sequence[Shape]) -> None:
        super().__init__()
        self.spec = spec
        self.outputs = nn.ModuleList(
            ConvBlock(conv, shape.channels) for (conv, _), shape in zip(spec.levels, inputs, strict=True)
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """For each level, (images, priors, 5 + classes)."""
        fields = BOX_FIELDS + self.spec.classes
        return [cells_first(output(map_), fields).float() for output, map_ in zip(self.outputs, maps, strict=True)]

    def decoders(self, maps: Sequence[Shape], size: Size, device: torch.device) -> list[Grid]:
        grids = []
        for (conv, yolo), shape in zip(self.spec.levels, maps, strict=True):
            _, rows, columns = output_shapes((conv,), [shape])[0]
            grids.append(Grid.build(yolo, columns, rows, size, device))
        return grids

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
    return (corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]
