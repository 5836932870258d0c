"""The module that runs a list of layer specs."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipeline.images import Size
from pipeline.model import blocks, specs
from pipeline.model.head import Grid
from pipeline.model.shapes import output_shapes
from pipeline.model.specs import BOX_FIELDS, Layers

_OBJECT_PRIOR = 0.01
_HEAD_GAIN = 0.1  # Random weights at full size would drown the priors.


class Network(nn.Module):
    def __init__(self, layers: Layers, size: Size) -> None:
        """`size` is any input size that the layers accept. The weights do not depend on it."""
        super().__init__()
        shapes = output_shapes(layers, size)
        self.layers = layers
        self.heads = specs.heads(layers)
        self.blocks = nn.ModuleList(_block(layer, shapes[index - 1].channels) for index, layer in enumerate(layers))
        self._sources = [specs.sources(layer, index) for index, layer in enumerate(layers)]
        self._last_reader = {source: index for index, sources in enumerate(self._sources) for source in sources}
        self._grids: dict[tuple[Size, torch.device], list[Grid]] = {}
        self._frozen: list[nn.Module] = []  # These stay in evaluation mode, so BatchNorm keeps its statistics.

    def forward(self, images: Tensor) -> list[Tensor]:
        """From RGB in 0..1 (images, 3, height, width) to each head's logits (images, slots, 5 + classes)."""
        maps: dict[int, Any] = {-1: images}
        logits = []
        for index, (block, sources) in enumerate(zip(self.blocks, self._sources, strict=True)):
            maps[index] = block(*(maps[source] for source in sources))
            if index in self.heads:
                fields = BOX_FIELDS + self.heads[index].classes
                logits.append(maps[index].permute(0, 2, 3, 1).reshape(images.shape[0], -1, fields).float())
            for source in sources:
                if self._last_reader[source] == index:
                    maps.pop(source, None)
        return logits

    def grids(self, size: Size, device: torch.device) -> list[Grid]:
        if (size, device) not in self._grids:
            shapes = output_shapes(self.layers, size)
            self._grids[size, device] = [
                Grid.build(head, shapes[index].width, shapes[index].height, size, device)
                for index, head in self.heads.items()
            ]
        return self._grids[size, device]

    @property
    def backbone(self) -> nn.Module:
        return self.blocks[: specs.backbone_length(self.layers)]

    def freeze_backbone(self) -> None:
        self.backbone.requires_grad_(False)
        self._frozen.append(self.backbone.eval())

    def freeze_batch_norm(self) -> None:
        self._frozen += [module.eval() for module in self.modules() if hasattr(module, "running_mean")]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    @torch.no_grad()
    def start_from_priors(self) -> None:
        """Begin by predicting "rarely an object, and any class", so that early steps are not spent learning it."""
        for index, head in self.heads.items():
            block: Any = self.blocks[index - 1]
            output = block.norm if block.spec.batch_norm else block.conv
            output.weight *= _HEAD_GAIN
            bias = output.bias.view(len(head.mask), -1)
            bias[:, :4] = 0
            bias[:, 4] = math.log(_OBJECT_PRIOR / (1 - _OBJECT_PRIOR))
            bias[:, BOX_FIELDS:] = -math.log(head.classes)

    def fold_batch_norm(self) -> Self:
        """For inference only: merge each BatchNorm into the convolution before it."""
        for block in self.eval().blocks:
            if hasattr(block, "fold_batch_norm"):
                block.fold_batch_norm()  # type: ignore[operator]
        return self


def network_input(images: Tensor, dtype: torch.dtype) -> Tensor:
    """From uint8 (images, height, width, 3) to what `Network` takes. The memory is already channels-last."""
    return images.permute(0, 3, 1, 2).to(dtype) / 255


def _block(layer: specs.Layer, in_channels: int) -> nn.Module:
    match layer:
        case specs.Conv():
            return blocks.ConvBlock(layer, in_channels)
        case specs.Shortcut():
            return blocks.ShortcutBlock(layer)
        case specs.Route():
            return blocks.RouteBlock(layer)
        case specs.MaxPool():
            return blocks.MaxPoolBlock(layer)
        case specs.Upsample():
            return nn.Upsample(scale_factor=layer.stride)
        case specs.Dropout():
            return nn.Dropout(layer.probability)
        case specs.Yolo():
            return nn.Identity()
        case specs.Feature():
            return blocks.FeatureBlock(layer)
        case specs.TimmBackbone():
            from pipeline.model.backbone import TimmBlock  # timm takes seconds to import.

            return TimmBlock(layer)
