"""`yolov3 summary`: a network's layers or parts, with their shapes and costs."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.config.schema import ModelConfig
from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.darknet.cfg import read_cfg
from pipeline.model.darknet.parts import has_darknet_form, join_layers
from pipeline.model.names import describe, is_cfg
from pipeline.model.network import Network
from pipeline.model.shapes import check_size, image_shape, kernel_weights, output_shapes
from pipeline.planning.model_design import named_architecture
from pipeline.runtime.terminal import table_text
from pipeline.store.model_card import is_model_file, model_path, read_header, require_plugin

_DEFAULT_SIZE = (416, 416)


class _Row(NamedTuple):
    name: int | str
    kind: str
    sources: str
    output: str
    parameters: int
    flops: int


def summary(name: str, size: Size | None, plugins: list[str]) -> None:
    if is_model_file(name):
        card = read_header(model_path(name)).card
        require_plugin(card, plugins, name)
        architecture, size = card.architecture, size or card.size
    else:
        size = size or (read_cfg(Path(name)).size if is_cfg(name) else _DEFAULT_SIZE)
        architecture = named_architecture(ModelConfig(name=name, size=list(size)))
    check_size(architecture, size, "--size")
    by_layer = has_darknet_form(architecture)
    rows = list(_layer_rows(join_layers(architecture), size) if by_layer else _part_rows(architecture, size))
    cells = [(*row[:4], f"{row.parameters:,}", f"{row.flops:,}") for row in rows]
    print(table_text(["Layer" if by_layer else "Part", "Type", "Sources", "Output", "Parameters", "FLOPs"], cells, 3))
    parameters, flops = sum(row.parameters for row in rows), sum(row.flops for row in rows)
    whole = f"{len(rows)} layers" if by_layer else describe(architecture)
    print(f"{whole}, {parameters:,} parameters, {flops / 1e9:.2f} GFLOPs at {size[0]}x{size[1]}")


def _layer_rows(layers: specs.Layers, size: Size) -> Iterator[_Row]:
    shapes = output_shapes(layers, [image_shape(size)])
    for index, layer in enumerate(layers):
        (channels, height, width), kind, parameters, flops = shapes[index], type(layer).__name__.lower(), 0, 0
        if isinstance(layer, specs.Conv | specs.MaxPool):
            kind += f" {layer.size}x{layer.size}/{layer.stride}"
        if isinstance(layer, specs.Conv):
            weights = kernel_weights(layer, shapes[index - 1].channels)
            kind += f" {layer.activation}"
            parameters, flops = weights + layer.filters * (2 if layer.batch_norm else 1), 2 * weights * height * width
        sources = ", ".join("image" if source < 0 else str(source) for source in specs.sources(layer, index))
        yield _Row(index, kind, sources, f"{width} x {height} x {channels}", parameters, flops)


@torch.no_grad()
def _part_rows(architecture: specs.Architecture, size: Size) -> Iterator[_Row]:
    maps, source = [torch.zeros(1, 3, size[1], size[0])], "image"
    for name, part in Network(architecture, size).eval().named_children():
        with FlopCounterMode(display=False) as counter:
            maps = part(maps)
        output = ", ".join(" x ".join(map(str, tensor.shape[:0:-1])) for tensor in maps)
        parameters = sum(parameter.numel() for parameter in part.parameters())
        yield _Row(name, type(part).__name__, source, output, parameters, counter.get_total_flops())
        source = name
