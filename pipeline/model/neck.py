"""A light neck for timm backbones, after PANet (Liu et al., arXiv 1803.01534)."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate

from pipeline.model import specs
from pipeline.model.blocks import ConvBlock, relu_conv
from pipeline.model.shapes import Shape

_LEVELS = len(specs.FEATURE_STRIDES)


class PathAggregationNeck(nn.Module):
    """Maps come finest first. Levels are added, not concatenated, which halves the cost of mixing them."""

    def __init__(self, spec: specs.PathAggregation, inputs: Sequence[Shape]) -> None:
        super().__init__()
        width, finer, inputs = spec.width, inputs[:-_LEVELS], inputs[-_LEVELS:]
        # A backbone that was trained to classify has lost much of where edges lie by stride 8.
        self.detail = ConvBlock(specs.Conv(width, 2, 2, activation="relu"), finer[0].channels) if finer else None
        self.lateral = nn.ModuleList(relu_conv(shape.channels, width, 1) for shape in inputs)
        self.top_down = nn.ModuleList(relu_conv(width, width, 3) for _ in inputs)
        self.downsample = nn.ModuleList(relu_conv(width, width, 3, stride=2) for _ in inputs[1:])
        self.bottom_up = nn.ModuleList(relu_conv(width, width, 3) for _ in inputs[1:])

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = [lateral(feature) for lateral, feature in zip(self.lateral, features[-_LEVELS:], strict=True)]
        if self.detail:
            maps[0] = maps[0] + self.detail(features[0])
        maps[-1] = self.top_down[-1](maps[-1])
        for level in reversed(range(len(maps) - 1)):
            maps[level] = self.top_down[level](maps[level] + interpolate(maps[level + 1], scale_factor=2))
        for level in range(len(maps) - 1):
            maps[level + 1] = self.bottom_up[level](maps[level + 1] + self.downsample[level](maps[level]))
        return maps
