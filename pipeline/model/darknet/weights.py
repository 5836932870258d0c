"""Darknet's .weights: a header, then each convolution's float32 values in layer order, with no names or shapes."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline.errors import UserError
from pipeline.images import Size
from pipeline.model.blocks import ConvBlock
from pipeline.model.graph import Network
from pipeline.model.shapes import kernel_weights, output_shapes
from pipeline.model.specs import Conv, Layers, heads

_VERSION = struct.Struct("<3i")  # major, minor, revision; the count of images seen follows
_VALUE = np.dtype("<f4")


def covered_layers(layers: Layers, size: Size, path: Path, backbone_suffices: bool = False) -> int:
    """How many leading layers a file holds. A backbone file, such as darknet53.conv.74, ends before the first head."""
    found, stray_bytes = divmod(path.stat().st_size - _header_bytes(path), _VALUE.itemsize)
    shapes = output_shapes(layers, size)
    needed, covered = 0, len(layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, Conv):
            needed += kernel_weights(layer, shapes[index - 1].channels) + layer.filters * (4 if layer.batch_norm else 1)
            covered = index + 1 if needed == found else covered
    if stray_bytes or not (found == needed or (backbone_suffices and covered < min(heads(layers)))):
        raise UserError(
            f"{path} holds {found:,} values{' and stray bytes' if stray_bytes else ''}, and the network needs "
            f"{needed:,}. Use the cfg that these weights were trained with, or download them again."
        )
    return len(layers) if found == needed else covered


@torch.no_grad()
def read_weights(network: Network, path: Path, layer_count: int) -> None:
    """Fill as many layers as `covered_layers` found."""
    with path.open("rb") as file:
        file.seek(_header_bytes(path))
        for tensor in _stored_tensors(network.blocks[:layer_count]):
            tensor.copy_(torch.from_numpy(np.fromfile(file, _VALUE, tensor.numel())).view(tensor.shape))


def write_weights(network: Network, path: Path) -> None:
    with path.open("wb") as file:
        file.write(_VERSION.pack(0, 2, 0) + bytes(8))
        for tensor in _stored_tensors(network.blocks):
            file.write(tensor.detach().numpy().astype(_VALUE).tobytes())


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        start = file.read(_VERSION.size + 8)
    if len(start) < _VERSION.size + 8:
        raise UserError(f"{path} has {len(start)} bytes, too few for Darknet weights. Download it again.")
    major, minor, _ = _VERSION.unpack_from(start)
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise UserError(f"{path} does not begin like Darknet weights. Check that it is the right file.")
    return _VERSION.size + (8 if major * 10 + minor >= 2 else 4)


def _stored_tensors(blocks: nn.Module) -> Iterator[Any]:
    """Each convolution's tensors, in the file's order."""
    for block in blocks.children():
        if isinstance(block, ConvBlock):
            norm = block.norm
            if isinstance(norm, nn.BatchNorm2d):
                yield from (norm.bias, norm.weight, norm.running_mean, norm.running_var)
            else:
                yield block.conv.bias
            yield block.conv.weight
