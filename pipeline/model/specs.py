"""One list of these specs describes a network. They follow Darknet's layers, and sources are absolute indices.

A layer reads the layer before it unless it says otherwise. Each `Yolo` layer marks a head's output.
"""

import itertools
from typing import Literal

import msgspec

Activation = Literal["linear", "leaky", "relu", "logistic", "mish", "swish"]
Anchor = tuple[float, float]  # width and height in input pixels
BOX_FIELDS = 5  # x, y, width, height and objectness come before the classes


class _Spec(msgspec.Struct, frozen=True, tag=str.lower, forbid_unknown_fields=True):
    pass


class Conv(_Spec, frozen=True):
    filters: int
    size: int = 1
    stride: int = 1
    padding: int = 0  # in taps of the kernel, so it grows with the dilation
    groups: int = 1
    dilation: int = 1
    batch_norm: bool = True
    activation: Activation = "leaky"


class Shortcut(_Spec, frozen=True):
    """Adds earlier layers to the previous one. Where widths differ, the leading channels are added."""

    sources: tuple[int, ...]
    activation: Activation = "linear"


class Route(_Spec, frozen=True):
    """Concatenates one of `groups` equal slices of each source's channels."""

    sources: tuple[int, ...]
    groups: int = 1
    group_id: int = 0


class Upsample(_Spec, frozen=True):
    stride: int = 2


class MaxPool(_Spec, frozen=True):
    size: int
    stride: int
    padding: int  # both sides together; an odd one goes right and below


class Dropout(_Spec, frozen=True):
    probability: float


class Yolo(_Spec, frozen=True):
    anchors: tuple[Anchor, ...]  # of the whole network
    mask: tuple[int, ...]  # those that this head predicts
    classes: int
    scale_xy: float = 1.0  # a centre may lie (scale_xy - 1) / 2 cells outside its own


class TimmBackbone(_Spec, frozen=True):
    """Always the first layer. `Feature` layers pick its maps."""

    name: str
    indices: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fixed_size: tuple[int, int] | None = None  # for attention that is built for one input size


class Feature(_Spec, frozen=True):
    index: int
    channels: int
    stride: int


Layer = Conv | Shortcut | Route | Upsample | MaxPool | Dropout | Yolo | TimmBackbone | Feature
Layers = tuple[Layer, ...]


def sources(layer: Layer, index: int) -> tuple[int, ...]:
    """The layers that one reads. The image is -1."""
    match layer:
        case Route():
            return layer.sources
        case Shortcut():
            return index - 1, *layer.sources
        case Feature():
            return (0,)
    return (index - 1,)


def heads(layers: Layers) -> dict[int, Yolo]:
    return {index: layer for index, layer in enumerate(layers) if isinstance(layer, Yolo)}


def with_heads(layers: Layers, classes: int, anchors: tuple[Anchor, ...] | None, scale_xy: float | None) -> Layers:
    """The same network with outputs for other classes. Anchors and `scale_xy` stay where None is given."""
    changed = list(layers)
    for index, head in heads(layers).items():
        changed[index] = Yolo(anchors or head.anchors, head.mask, classes, scale_xy or head.scale_xy)
        changed[index - 1] = msgspec.structs.replace(layers[index - 1], filters=len(head.mask) * (BOX_FIELDS + classes))
    return tuple(changed)


def backbone_length(layers: Layers) -> int:
    """How many leading layers form the backbone: 75 in YOLOv3 and 13 in YOLOv3-tiny.

    It runs through the last stage's last shortcut. Without shortcuts, it ends where that stage first narrows.
    """
    if isinstance(layers[0], TimmBackbone):
        return 1 + len(layers[0].indices)
    trunk = list(enumerate(layers[: min(heads(layers)) - 1]))
    stage = max((i for i, layer in trunk if isinstance(layer, Conv | MaxPool) and layer.stride > 1), default=0)
    convs = [(i, layer.filters) for i, layer in trunk[stage:] if isinstance(layer, Conv)]
    narrows = [i for (_, before), (i, after) in itertools.pairwise(convs) if after < before]
    shortcuts = [i for i, layer in trunk[stage:] if isinstance(layer, Shortcut)]
    return shortcuts[-1] + 1 if shortcuts else min(narrows, default=len(trunk))
