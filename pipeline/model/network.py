"""A detector's network: a backbone, a neck and a head."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.custom_backbone import CustomBackbone
from pipeline.model.graph import DarknetBackbone, LayerGraph
from pipeline.model.heads.anchor_free import AnchorFreeHead
from pipeline.model.heads.anchors import AnchorHead
from pipeline.model.heads.base import Decoder, Head
from pipeline.model.neck import PathAggregationNeck
from pipeline.model.shapes import feature_shapes, image_shape


class Network(nn.Module):
    backbone: Any  # It and the neck each take a list of maps and give a list.
    neck: nn.Module
    head: Head

    def __init__(self, architecture: specs.Architecture, size: Size) -> None:
        """`size` is any input size that the architecture accepts. The weights do not depend on it."""
        super().__init__()
        self.architecture = architecture
        backbone, neck, head = architecture.backbone, architecture.neck, architecture.head
        features, mixed = feature_shapes(architecture, size)
        if isinstance(backbone, specs.Graph):
            self.backbone = DarknetBackbone(backbone, [image_shape(size)])
        elif isinstance(backbone, specs.CustomBackbone):
            self.backbone = CustomBackbone(backbone.path, size)
        else:
            from pipeline.model.backbone import TimmBackbone  # timm takes seconds to import.

            self.backbone = TimmBackbone(backbone)
        self.neck = LayerGraph(neck, features) if isinstance(neck, specs.Graph) else PathAggregationNeck(neck, features)
        self.head = AnchorHead(head, mixed) if isinstance(head, specs.AnchorHead) else AnchorFreeHead(head, mixed)
        self._decoders: dict[tuple[Size, torch.device], Decoder] = {}
        self._in_eval_mode: list[nn.Module] = []  # so that their BatchNorm keeps its statistics

    def forward(self, images: Tensor) -> Tensor:
        """From RGB in 0..1 (images, 3, height, width) to the head's logits."""
        return self.head(self.neck(self.backbone([images])))

    def decoder(self, size: Size, device: torch.device) -> Decoder:
        if (size, device) not in self._decoders:
            _, maps = feature_shapes(self.architecture, size)
            self._decoders[size, device] = self.head.decoder(maps, size, device)
        return self._decoders[size, device]

    def freeze(self, modules: Iterable[nn.Module]) -> None:
        self._in_eval_mode += [module.requires_grad_(False).eval() for module in modules]

    def freeze_batch_norm(self) -> None:
        self._in_eval_mode += [module.eval() for module in self.modules() if hasattr(module, "running_mean")]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._in_eval_mode:
            module.eval()
        return self

    def fold_batch_norm(self) -> Self:
        """For inference only: merge each BatchNorm into the convolution before it."""
        for module in list(self.eval().modules())[1:]:
            if hasattr(module, "fold_batch_norm"):
                module.fold_batch_norm()  # type: ignore[operator]
        return self


def network_input(images: Tensor, dtype: torch.dtype) -> Tensor:
    """From uint8 (images, height, width, 3) to what `Network` takes. The memory is already channels-last."""
    return images.permute(0, 3, 1, 2).to(dtype) / 255


def run_network(network: nn.Module, images: Tensor, dtype: torch.dtype) -> Tensor:
    """The logits of uint8 images, in mixed precision."""
    with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
        return network(network_input(images, dtype))
