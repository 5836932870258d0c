"""Darknet's .weights: a header, then each convolution's float32 values in layer order, with no names or shapes."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.imaging.images import Size
from pipeline.model.darknet.parts import by_part, join_with_origins, split_layers
from pipeline.model.network import Network
from pipeline.model.shapes import image_shape, kernel_weights, output_shapes
from pipeline.model.specs import Conv, Layers, yolo_layers

_VERSION = struct.Struct("<3i")  # major, minor, revision; the count of images seen follows
_NORM_TENSORS = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var")
_VALUE = np.dtype("<f4")


def covered_layers(layers: Layers, size: Size, path: Path, backbone_suffices: bool = False) -> int:
    """How many leading layers a file holds. A backbone file, such as darknet53.conv.74, ends before the first head."""
    found, stray_bytes = divmod(path.stat().st_size - _header_bytes(path), _VALUE.itemsize)
    shapes = output_shapes(layers, [image_shape(size)])
    needed, covered = 0, len(layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, Conv):
            needed += kernel_weights(layer, shapes[index - 1].channels) + layer.filters * (4 if layer.batch_norm else 1)
            covered = index + 1 if needed == found else covered
    if stray_bytes or not (found == needed or (backbone_suffices and covered < min(yolo_layers(layers)))):
        raise UserError(
            f"{path} holds {found:,} values{' and stray bytes' if stray_bytes else ''}, and the network needs "
            f"{needed:,}. Use the cfg that these weights were trained with, or download them again."
        )
    return len(layers) if found == needed else covered


def read_weights(layers: Layers, size: Size, path: Path, layer_count: int) -> dict[str, Tensor]:
    """The tensors of as many layers as `covered_layers` found, under the names that a `Network` has for them."""
    shapes, tensors = output_shapes(layers, [image_shape(size)]), {}
    with path.open("rb") as file:
        file.seek(_header_bytes(path))
        for index, conv, name in _stored(layers[:layer_count]):
            kernel = conv.filters, shapes[index - 1].channels // conv.groups, conv.size, conv.size
            shape = kernel if name == "conv.weight" else (conv.filters,)
            tensors[f"blocks.{index}.{name}"] = torch.from_numpy(np.fromfile(file, _VALUE, math.prod(shape))).view(
                shape
            )
    return by_part(tensors, split_layers(layers)[1])


def write_weights(network: Network, path: Path) -> None:
    layers, origins = join_with_origins(network.architecture)
    modules = {index: module for module, index in origins.items()}
    with path.open("wb") as file:
        file.write(_VERSION.pack(0, 2, 0) + bytes(8))
        tensors = network.state_dict()
        for index, _, name in _stored(layers):
            file.write(tensors[f"{modules[index]}.{name}"].numpy().astype(_VALUE).tobytes())


def _header_bytes(path: Path) -> int:
    with path.open("rb") as file:
        start = file.read(_VERSION.size + 8)
    if len(start) < _VERSION.size + 8:
        raise UserError(f"{path} has {len(start)} bytes, too few for Darknet weights. Download it again.")
    major, minor, _ = _VERSION.unpack_from(start)
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise UserError(f"{path} does not begin like Darknet weights. Check that it is the right file.")
    return _VERSION.size + (8 if major * 10 + minor >= 2 else 4)


def _stored(layers: Layers) -> Iterator[tuple[int, Conv, str]]:
    """The name of each convolution's tensors, in the file's order."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Conv):
            first = _NORM_TENSORS if layer.batch_norm else ("conv.bias",)
            yield from ((index, layer, name) for name in (*first, "conv.weight"))
