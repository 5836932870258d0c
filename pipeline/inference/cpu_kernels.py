"""Faster forms of two blocks, for inference on a CPU. Their results are those of the blocks that they replace."""

import torch
from torch import Tensor, nn

from pipeline.images import Size
from pipeline.model import specs
from pipeline.model.blocks import ConvBlock
from pipeline.model.graph import Network
from pipeline.model.shapes import output_shapes


def use_cpu_kernels(network: Network, size: Size, dtype: torch.dtype) -> None:
    """Replace blocks in a network whose BatchNorm is folded."""
    shapes = output_shapes(network.layers, size)
    can_pack = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    for index, (layer, block) in enumerate(zip(network.layers, network.blocks, strict=True)):
        _, height, width = shapes[index - 1]
        if can_pack and isinstance(block, ConvBlock) and isinstance(block.activation, nn.LeakyReLU):
            network.blocks[index] = _PackedConv(block.conv, block.activation.negative_slope, [1, *shapes[index - 1]])
        elif layer == specs.MaxPool(2, 2, 1) and height % 2 == width % 2 == 0:
            network.blocks[index] = _HalvingMax()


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
