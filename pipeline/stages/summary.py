"""`yolov3 summary`: a network's layers, with their shapes and costs."""

from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.images import Size
from pipeline.model import specs
from pipeline.model.darknet.cfg import read_cfg
from pipeline.model.graph import Network
from pipeline.model.shapes import check_size, kernel_weights, output_shapes
from pipeline.stages.model_setup import is_cfg, is_model_file, named_layers
from pipeline.store.model_card import read_header
from pipeline.terminal import table_text

_DEFAULT_SIZE = (416, 416)


def summary(name: str, size: Size | None) -> None:
    if is_cfg(name) or is_model_file(name):
        described = read_cfg(Path(name)) if is_cfg(name) else read_header(Path(name)).card
        layers, size = described.layers, size or described.size
    else:
        size = size or _DEFAULT_SIZE
        layers = named_layers(name, size)
    check_size(layers, size, "--size")
    shapes = output_shapes(layers, size)
    # Only a timm backbone has to run to be counted.
    with torch.device("cpu" if isinstance(layers[0], specs.TimmBackbone) else "meta"):
        network = Network(layers, size).eval()

    rows, total_parameters, total_flops = [], 0, 0
    for index, (layer, block) in enumerate(zip(layers, network.blocks, strict=True)):
        channels, height, width = shapes[index]
        output, flops = f"{width} x {height} x {channels}", 0
        if isinstance(layer, specs.Conv):
            flops = 2 * kernel_weights(layer, shapes[index - 1].channels) * height * width
        elif isinstance(layer, specs.TimmBackbone):
            with FlopCounterMode(display=False) as counter:
                block(torch.zeros(1, 3, size[1], size[0]))
            output, flops = f"{len(layer.indices)} maps", counter.get_total_flops()
        parameters = sum(parameter.numel() for parameter in block.parameters())
        sources = ", ".join("image" if source < 0 else str(source) for source in specs.sources(layer, index))
        rows.append((index, _describe(layer), sources, output, f"{parameters:,}", f"{flops:,}"))
        total_parameters, total_flops = total_parameters + parameters, total_flops + flops
    print(table_text(["Layer", "Type", "Sources", "Output", "Parameters", "FLOPs"], rows, text_columns=3))
    print(
        f"{len(layers)} layers, {total_parameters:,} parameters, {total_flops / 1e9:.2f} GFLOPs at {size[0]}x{size[1]}"
    )


def _describe(layer: specs.Layer) -> str:
    kind = type(layer).__name__.lower()
    match layer:
        case specs.Conv():
            return f"{kind} {layer.size}x{layer.size}/{layer.stride} {layer.activation}"
        case specs.MaxPool():
            return f"{kind} {layer.size}x{layer.size}/{layer.stride}"
        case specs.TimmBackbone():
            return f"timm/{layer.name}"
    return kind
