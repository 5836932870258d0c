"""A CPU's bf16 backward pass is 3 to 12 times slower than fp32 for a strided or 5x5 depthwise convolution."""

from functools import partial

import torch
from torch import Tensor, nn


def use_fast_depthwise(network: nn.Module) -> None:
    for conv in network.modules():
        if isinstance(conv, nn.Conv2d) and conv.groups > 1 and (conv.stride != (1, 1) or conv.kernel_size != (3, 3)):
            conv.forward = partial(_in_fp32, conv)  # type: ignore[method-assign]


def _in_fp32(conv: nn.Conv2d, features: Tensor) -> Tensor:
    if not conv.weight.requires_grad:
        return type(conv).forward(conv, features)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, features.float()).to(features.dtype)
