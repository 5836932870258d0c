"""Each layer's output shape, worked out and checked before anything is allocated."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.schema import MAX_SIDE, MAX_WIDTH
from pipeline.errors import UserError
from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.specs import BOX_FIELDS, Architecture, Layer, Layers

MAX_LAYERS = 2_000
MAX_PARAMETERS = 2_000_000_000
MAX_VALUES_PER_MAP = 2**31
MAX_KERNEL = 255


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


class LayerError(UserError):
    """Carries the layer's index, so that the cfg parser can name its line."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(f"layer {index}: {cause}")
        self.index, self.cause = index, cause


def layer_strides(layers: Layers, inputs: Sequence[int] = (1,)) -> dict[int, int]:
    """Input pixels for each cell, by layer index."""
    strides = dict(enumerate(inputs, -len(inputs)))
    for index, layer in enumerate(layers):
        stride = strides.get(next(iter(specs.sources(layer, index)), -1), 1)
        if isinstance(layer, specs.Conv | specs.MaxPool):
            stride *= max(1, layer.stride)
        elif isinstance(layer, specs.Upsample):
            stride = max(1, stride // max(1, layer.stride))
        strides[index] = stride
    return strides


def largest_stride(architecture: Architecture) -> int:
    """Input sizes must be multiples of this."""
    backbone, neck, head = architecture.backbone, architecture.neck, architecture.head
    every = strides = [1] if isinstance(backbone, specs.Graph) else list(specs.FEATURE_STRIDES)
    for graph in (part for part in (backbone, neck) if isinstance(part, specs.Graph)):
        by_layer = layer_strides(graph.layers, strides)
        every, strides = [*every, *by_layer.values()], [by_layer.get(index, 1) for index in graph.outputs]
    if isinstance(head, specs.AnchorHead):
        every = every + [stride * conv.stride for stride, (conv, _) in zip(strides, head.levels, strict=True)]
    return max(every)


def check_sides(stride: int, size: Size, key: str) -> None:
    """`key` is the setting or line that the size came from."""
    for side in size:
        if side % stride or not 0 < side <= MAX_SIDE:
            working = max(1, min(round(side / stride), MAX_SIDE // stride)) * stride
            raise UserError(
                f"{key}: {side} is not a multiple of the network's stride, {stride}, up to {MAX_SIDE}. Use {working}."
            )


def check_size(architecture: Architecture, size: Size, key: str) -> None:
    check_sides(largest_stride(architecture), size, key)
    backbone = architecture.backbone
    if isinstance(backbone, specs.TimmBackbone) and backbone.fixed_size not in (None, size):
        raise UserError(f"{key}: timm/{backbone.name} takes one input size. Use {list(backbone.fixed_size or ())}.")
    feature_shapes(architecture, size)


def image_shape(size: Size) -> Shape:
    return Shape(3, size[1], size[0])


def feature_shapes(architecture: Architecture, size: Size) -> tuple[list[Shape], list[Shape]]:
    """The maps that the backbone gives, and those that the neck gives."""
    backbone, neck, head = architecture.backbone, architecture.neck, architecture.head
    if not isinstance(backbone, specs.Graph):
        strides = (specs.DETAIL_STRIDE, *specs.FEATURE_STRIDES)[-len(backbone.channels) :]
        pairs = zip(backbone.channels, strides, strict=True)
        features = [Shape(channels, size[1] // stride, size[0] // stride) for channels, stride in pairs]
    else:
        features = _graph_outputs(backbone, [image_shape(size)])
    if isinstance(neck, specs.PathAggregation):
        _require_within(1, MAX_WIDTH, width=neck.width)
        mixed = [shape._replace(channels=neck.width) for shape in features[-len(specs.FEATURE_STRIDES) :]]
    else:
        mixed = _graph_outputs(neck, features)
    if isinstance(head, specs.AnchorHead):
        for level, shape in zip(head.levels, mixed, strict=True):
            output_shapes(level, [shape])
    else:
        _require_within(1, MAX_WIDTH, width=head.width)
    return features, mixed


def _graph_outputs(graph: specs.Graph, inputs: Sequence[Shape]) -> list[Shape]:
    shapes = output_shapes(graph.layers, inputs)
    return [shapes[index] for index in graph.outputs]


def output_shapes(layers: Layers, inputs: Sequence[Shape]) -> dict[int, Shape]:
    """By layer index, with the inputs below 0."""
    if len(layers) > MAX_LAYERS:
        raise LayerError(MAX_LAYERS, f"a network may have {MAX_LAYERS:,} layers at most")
    shapes = dict(enumerate(inputs, -len(inputs)))
    parameters = 0
    for index, layer in enumerate(layers):
        sources = specs.sources(layer, index)
        if not sources or any(source not in shapes for source in sources):
            raise missing_source(index)
        try:
            shapes[index] = _output_shape(layer, [shapes[source] for source in sources])
        except ValueError as error:
            raise LayerError(index, str(error)) from None
        if isinstance(layer, specs.Conv):
            parameters += kernel_weights(layer, shapes[index - 1].channels)
        if parameters > MAX_PARAMETERS:
            raise LayerError(index, f"the network passes the limit of {MAX_PARAMETERS:,} parameters. Use fewer filters")
        if not 0 < min(shapes[index]) <= math.prod(shapes[index]) <= MAX_VALUES_PER_MAP:
            raise LayerError(index, f"its output {tuple(shapes[index])} is empty or absurdly large. Check its sizes")
    return shapes


def missing_source(index: int) -> LayerError:
    return LayerError(index, f"it reads a layer that is not there. Use 0 to {index - 1}, or -1 to -{index}")


def kernel_weights(conv: specs.Conv, in_channels: int) -> int:
    return conv.filters * in_channels // conv.groups * conv.size**2


def _output_shape(layer: Layer, inputs: list[Shape]) -> Shape:
    channels, height, width = inputs[0]
    if any(other[1:] != (height, width) for other in inputs):
        maps = " and ".join(f"{other.width}x{other.height}" for other in inputs)
        raise ValueError(f"it joins maps of different sizes, {maps}. Name layers of one size")
    match layer:
        case specs.Conv():
            _require_within(1, size=layer.size, stride=layer.stride, dilation=layer.dilation)
            _require_within(0, padding=layer.padding)
            if layer.groups < 1 or channels % layer.groups or layer.filters % layer.groups:
                raise ValueError(
                    f"groups={layer.groups} does not divide its {channels} inputs and {layer.filters} filters. "
                    f"Use groups={math.gcd(channels, layer.filters)}"
                )
            growth = layer.dilation * (2 * layer.padding - layer.size + 1) - 1
            return Shape(layer.filters, (height + growth) // layer.stride + 1, (width + growth) // layer.stride + 1)
        case specs.MaxPool():
            _require_within(1, size=layer.size, stride=layer.stride)
            if not 0 <= layer.padding <= 2 * (layer.size - 1):
                raise ValueError(f"padding={layer.padding} does not fit its window. Use padding={layer.size - 1}")
            growth = layer.padding - layer.size
            return Shape(channels, (height + growth) // layer.stride + 1, (width + growth) // layer.stride + 1)
        case specs.Upsample():
            _require_within(1, stride=layer.stride)
            return Shape(channels, height * layer.stride, width * layer.stride)
        case specs.Route():
            if not 0 <= layer.group_id < layer.groups or any(other.channels % layer.groups for other in inputs):
                raise ValueError("groups must divide each source's channels, and group_id must be below it")
            return Shape(sum(other.channels for other in inputs) // layer.groups, height, width)
        case specs.Dropout() if not 0 <= layer.probability < 1:
            raise ValueError(f"probability={layer.probability} is not from 0 to below 1. Use 0.2, say")
        case specs.Yolo():
            _check_head(layer, channels)
    return inputs[0]


def _check_head(head: specs.Yolo, channels: int) -> None:
    if not head.mask or not all(0 <= index < len(head.anchors) for index in head.mask):
        raise ValueError(f"its mask names an anchor that is not there. Use 0 to {len(head.anchors) - 1}")
    if head.classes < 1 or not all(0 < value < math.inf for value in [head.scale_xy, *itertools.chain(*head.anchors)]):
        raise ValueError("classes, anchors and scale_x_y must all be above 0")
    needed = len(head.mask) * (BOX_FIELDS + head.classes)
    if channels != needed:
        raise ValueError(
            f"{len(head.mask)} anchors and {head.classes} classes do not fit the {channels} filters before it. "
            f"Set filters={needed} there"
        )


def _require_within(least: int, most: int = MAX_KERNEL, **values: int) -> None:
    for key, value in values.items():
        if not least <= value <= most:
            raise ValueError(f"{key}={value} is out of range. Use {least} to {most}")
