"""Faster forms of two blocks, for inference on a CPU. Their results are those of the blocks that they replace."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.blocks import ConvBlock, MaxPoolBlock
from pipeline.model.network import Network, network_input
from pipeline.runtime.hardware import has_bf16_instructions


@torch.inference_mode()
def use_cpu_kernels(network: Network, size: Size, dtype: torch.dtype) -> None:
    """Replace blocks in a network whose BatchNorm is folded."""
    can_pack = dtype == torch.bfloat16 and has_bf16_instructions() and _packing_works()
    for name, shape in _input_shapes(network, size, dtype).items():
        block = network.get_submodule(name)
        if isinstance(block, MaxPoolBlock):
            if block.spec == specs.MaxPool(2, 2, 1) and shape[2] % 2 == shape[3] % 2 == 0:
                network.set_submodule(name, _HalvingMax())
        elif can_pack and isinstance(block, ConvBlock) and isinstance(block.activation, nn.LeakyReLU | nn.ReLU):
            network.set_submodule(
                name, _PackedConv(block.conv, getattr(block.activation, "negative_slope", 0.0), shape)
            )


def _packing_works() -> bool:
    """Its operators are private, so any release of torch may change or drop them."""
    conv, features = nn.Conv2d(8, 8, 3, padding=1, device="meta").to_empty(device="cpu"), torch.ones(1, 8, 4, 4)
    conv.load_state_dict({"weight": torch.linspace(-1, 1, 576).view(8, 8, 3, 3), "bias": torch.ones(8)})
    try:
        packed = _PackedConv(conv, 0.1, list(features.shape))(features)
    except (AttributeError, TypeError, RuntimeError):
        return False
    return torch.allclose(packed, nn.functional.leaky_relu(conv(features), 0.1), atol=1e-3)


def _input_shapes(network: Network, size: Size, dtype: torch.dtype) -> dict[str, list[int]]:
    """By the name of each block that may have a faster form."""
    shapes: dict[str, list[int]] = {}

    def note(name: str, _block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        shapes[name] = list(inputs[0].shape)

    with ExitStack() as hooks:
        for name, block in network.named_modules():
            if isinstance(block, ConvBlock | MaxPoolBlock):
                hooks.enter_context(block.register_forward_pre_hook(partial(note, name)))
        network(network_input(torch.zeros(1, size[1], size[0], 3), dtype))
    return shapes


class _PackedConv(nn.Module):
    """Keeps its weights in oneDNN's layout, which torch would otherwise make anew in each call, and fuses the ReLU."""

    def __init__(self, conv: nn.Conv2d, slope: float, input_shape: list[int]) -> None:
        super().__init__()
        self._geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self._geometry, input_shape)
        self._bias, self._slope = conv.bias, slope

    def forward(self, features: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            features, self._weight, self._bias, *self._geometry, "leaky_relu", [self._slope], ""
        )


class _HalvingMax(nn.Module):
    """torch's pooling also finds where each maximum was, which only a backward pass needs."""

    def forward(self, features: Tensor) -> Tensor:
        rows = torch.maximum(features[:, :, ::2], features[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])
