"""What the loss, prediction and fine-tuning need of a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.model.shapes import Shape

OBJECT_PRIOR = 0.01
OUTPUT_GAIN = 0.1  # Random weights at full size would drown the priors.


class Decoder(Protocol):
    """Reads a head's output, (images, predictions, fields), at one input size."""

    def decode(self, logits: Tensor) -> Tensor:
        """Corners in input pixels, (images, predictions, 4)."""

    def scores(self, logits: Tensor) -> Tensor:
        """From 0 to 1, (images, predictions, classes)."""


class Head(nn.Module, ABC):
    @abstractmethod
    def output_layers(self) -> list[nn.Module]:
        """Those that give logits."""

    @abstractmethod
    def decoder(self, maps: Sequence[Shape], size: Size, device: torch.device) -> Decoder:
        """For what `forward` gives on maps of these shapes."""

    @abstractmethod
    def start_from_priors(self) -> None:
        """Begin by predicting "rarely an object", so that early steps are not spent learning it."""

    @abstractmethod
    def class_rows(self) -> dict[nn.Module, tuple[int, int]]:
        """Each layer with a row for each class: its groups of rows, and the rows before the classes in a group."""

    @torch.no_grad()
    def load_for_classes(self, weights: dict[str, Tensor], source_of_class: dict[int, int]) -> None:
        """Load the same head as trained for other classes. A class with no source keeps its present rows."""
        own, weights, class_rows = self.state_dict(), dict(weights), self.class_rows()
        for prefix, layer in self.named_modules():
            if layer not in class_rows:
                continue
            groups, first = class_rows[layer]
            rows = [*range(first), *(first + index for index in source_of_class)]
            source_rows = [*range(first), *(first + index for index in source_of_class.values())]
            for name in layer.state_dict(prefix=f"{prefix}."):
                if name in weights and own[name].ndim:
                    source = weights.pop(name).unflatten(0, (groups, -1))
                    own[name].unflatten(0, (groups, -1))[:, rows] = source[:, source_rows]
        self.load_state_dict(own | weights)


def cells_first(logits: Tensor, fields: int) -> Tensor:
    """From a convolution's output to (images, predictions, fields)."""
    return logits.permute(0, 2, 3, 1).reshape(logits.shape[0], -1, fields)
