"""Between Darknet's one list of layers and a backbone, a neck and a head."""

import itertools
import re

from pipeline.errors import UserError
from pipeline.model import specs
from pipeline.model.specs import AnchorHead, Architecture, Conv, Graph, Layer, Layers, MaxPool, Route, Shortcut, Yolo

Origins = dict[str, int]  # for each module of a `Network`, the index of its layer in the list


def backbone_length(layers: Layers) -> int:
    """A cfg does not say where its backbone ends. This gives 75 layers for YOLOv3 and 13 for YOLOv3-tiny.

    It runs through the last stage's last shortcut. Without shortcuts, it ends where that stage first narrows.
    """
    trunk = list(enumerate(layers[: min(specs.yolo_layers(layers)) - 1]))
    stage = max((i for i, layer in trunk if isinstance(layer, Conv | MaxPool) and layer.stride > 1), default=0)
    convs = [(i, layer.filters) for i, layer in trunk[stage:] if isinstance(layer, Conv)]
    narrows = [i for (_, before), (i, after) in itertools.pairwise(convs) if after < before]
    shortcuts = [i for i, layer in trunk[stage:] if isinstance(layer, Shortcut)]
    return shortcuts[-1] + 1 if shortcuts else min(narrows, default=len(trunk))


def split_layers(layers: Layers) -> tuple[Architecture, Origins]:
    start = backbone_length(layers)
    features, neck, head, origins = split_after_backbone(layers[start:], start)
    origins |= {f"backbone.blocks.{index}": index for index in range(start)}
    return Architecture(Graph(layers[:start], features), neck, head), origins


def split_after_backbone(layers: Layers, start: int) -> tuple[tuple[int, ...], Graph, AnchorHead, Origins]:
    """For layers numbered from `start`: the backbone's layers that they read, the neck and the head."""
    numbered = dict(enumerate(layers, start))
    read = {
        source
        for index, layer in numbered.items()
        for source in specs.sources(layer, index)
        if not isinstance(layer, Yolo)
    }
    features = tuple(sorted({source for source in read if source < start} | {start - 1}))
    in_neck = {source: index for index, source in enumerate(features, -len(features))}
    neck: list[Layer] = []
    levels: list[tuple[Conv, Yolo]] = []
    outputs, origins = [], {}
    for index, layer in numbered.items():
        if isinstance(layer, Yolo):
            continue
        following = numbered.get(index + 1)
        is_output = isinstance(layer, Conv) and isinstance(following, Yolo)
        if not is_output or index in read:  # The neck keeps its own copy of an output convolution that it reads.
            in_neck[index], origins[f"neck.blocks.{len(neck)}"] = len(neck), index
            neck.append(specs.renumbered(layer, in_neck.__getitem__))
        if isinstance(layer, Conv) and isinstance(following, Yolo):
            if index in read:  # so that the head still follows its input when the parts are joined
                neck.append(Route((in_neck[index - 1],)))
            origins[f"head.outputs.{len(levels)}"] = index
            outputs.append(len(neck) - 1)
            levels.append((layer, following))
    return features, Graph(tuple(neck), tuple(outputs)), AnchorHead(tuple(levels)), origins


def has_darknet_form(architecture: Architecture) -> bool:
    parts = architecture.backbone, architecture.neck, architecture.head
    return all(isinstance(part, Graph | AnchorHead) for part in parts)


def join_layers(architecture: Architecture) -> Layers:
    """The list that `split_layers` took apart."""
    return join_with_origins(architecture)[0]


def join_with_origins(architecture: Architecture) -> tuple[Layers, Origins]:
    backbone, neck, head = architecture.backbone, architecture.neck, architecture.head
    if not (isinstance(backbone, Graph) and isinstance(neck, Graph) and isinstance(head, AnchorHead)):
        raise UserError(
            "A timm or custom backbone, or an anchor-free head, has no Darknet form. Export this model with "
            "--format onnx, or train with RECIPE=quick."
        )
    layers, origins = (
        list(backbone.layers),
        {f"backbone.blocks.{index}": index for index in range(len(backbone.layers))},
    )
    in_list = dict(enumerate(backbone.outputs, -len(backbone.outputs)))
    for index in range(-1, len(neck.layers)):  # A head may read the backbone's last layer directly.
        if index >= 0:
            in_list[index] = origins[f"neck.blocks.{index}"] = len(layers)
            layers.append(specs.renumbered(neck.layers[index], in_list.__getitem__))
        if index in neck.outputs:
            level = neck.outputs.index(index)
            origins[f"head.outputs.{level}"] = len(layers)
            layers += head.levels[level]
    return tuple(layers), origins


def by_part[Value](tensors: dict[str, Value], origins: Origins) -> dict[str, Value]:
    """Rename what is named by its place in the list, as `blocks.15.conv.bias`. Any prefix stays."""
    modules: dict[int, list[str]] = {}
    for module, index in origins.items():
        modules.setdefault(index, []).append(module)
    renamed: dict[str, Value] = {}
    for name, value in tensors.items():
        if found := re.fullmatch(r"(\w+\.)?blocks\.(\d+)(\..+)", name):
            renamed |= {f"{found[1] or ''}{module}{found[3]}": value for module in modules.get(int(found[2]), ())}
        else:
            renamed[name] = value
    return renamed
