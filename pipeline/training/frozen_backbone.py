"""The first part of a fine-tuning run, in which only the neck and the head learn.

A new head's first gradients are noise that would wipe out what the backbone knows (Kumar et al., arXiv 2202.10054).
These steps are also much cheaper, since the backbone has no backward pass and its BatchNorm is folded.
"""

import copy
from typing import Self

from torch import Tensor, nn

from pipeline.model.network import Network


class OnFrozenBackbone(nn.Module):
    """A network's own neck and head, on a fixed copy of its backbone."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        fixed = copy.deepcopy(network).requires_grad_().fold_batch_norm()  # Folding reads autograd's graph.
        self.backbone, self.neck, self.head = fixed.backbone.requires_grad_(False), network.neck, network.head
        self._set_network_mode = network.train

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.neck(self.backbone([images])))

    def train(self, mode: bool = True) -> Self:
        self._set_network_mode(mode)  # The copy of the backbone stays in eval mode.
        return self
