"""What backbones from elsewhere share. We do not know their wiring, so we find it out by running them."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


class ExternalBackbone(nn.Module, ABC):
    @abstractmethod
    def _blank_image(self) -> Tensor:
        """The smallest input that it takes."""

    @torch.no_grad()
    def modules_up_to(self, stride: int) -> list[nn.Module]:
        """The layers with weights, up to the last whose output has this stride or a finer one."""
        image, calls = self._blank_image(), []

        def note(module: nn.Module, _inputs: object, output: Any) -> None:
            is_map = isinstance(output, Tensor) and output.ndim == 4
            calls.append((module, is_map and output.shape[2] * stride >= min(image.shape[2:])))

        weighted = [module for module in self.modules() if list(module.parameters(recurse=False))]
        with ExitStack() as hooks:
            for module in weighted:
                hooks.enter_context(module.register_forward_hook(note))
            self.eval()([image])
        last = max((index for index, (_, is_fine) in enumerate(calls) if is_fine), default=-1)
        return [module for module, _ in calls[: last + 1]]

    def freeze_unused(self) -> None:
        """Some backbones keep layers that no feature map passes through, and DDP would wait for their gradients."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trainable:
            return
        total = torch.stack([features.sum() for features in self.eval()([self._blank_image()])]).sum()
        for parameter, gradient in zip(
            trainable, torch.autograd.grad(total, trainable, allow_unused=True), strict=True
        ):
            parameter.requires_grad_(gradient is not None)
