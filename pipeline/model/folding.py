"""Folding BatchNorm in a module whose wiring we do not know, by reading the graph that autograd records."""

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


@torch.enable_grad()
def fold_traced(model: nn.Module, example: Tensor) -> None:
    """Merge each BatchNorm that is the only reader of a convolution into that convolution."""
    # timm collects some feature maps with hooks, which a replaced module would lose.
    modules: dict[str, Any] = {name: module for name, module in model.named_modules() if not module._forward_hooks}
    convs = {module.weight: module for module in modules.values() if type(module) is nn.Conv2d}
    norms = {
        module.weight: name for name, module in modules.items() if type(module) in (nn.BatchNorm2d, BatchNormAct2d)
    }
    readers = _readers(model(example))
    for operation, read_by in readers.items():
        if "Convolution" not in operation.name() or len(read_by) != 1 or "BatchNorm" not in read_by[0].name():
            continue
        conv_weight, norm_weight = (_own_weight(node, readers) for node in (operation, read_by[0]))
        if conv_weight in convs and norm_weight in norms:
            conv, norm = convs[conv_weight], modules[norms[norm_weight]]
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            # timm's BatchNorm may carry the activation.
            model.set_submodule(norms[norm_weight], norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())


def _own_weight(operation: Any, readers: dict[Any, list[Any]]) -> Any:
    """The parameter that an operation takes as its second input, unless another operation takes it too."""
    source = operation.next_functions[1][0]
    return getattr(source, "variable", None) if len(readers.get(source, ())) == 1 else None


def _readers(outputs: list[Tensor]) -> dict[Any, list[Any]]:
    """For each operation behind the outputs, the operations that read its result."""
    waiting: list[Any] = [torch.stack([output.sum() for output in outputs]).grad_fn]
    readers: dict[Any, list[Any]] = {}
    while waiting:
        operation = waiting.pop()
        for source, _ in operation.next_functions:
            if source is not None:
                waiting += [] if source in readers else [source]
                readers.setdefault(source, []).append(operation)
    return readers
