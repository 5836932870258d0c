"""Plain data that describes a network: Darknet's layers, and the backbone, neck and head that a network consists of.

A layer reads the layer before it unless it says otherwise. Sources are absolute indices.
"""

from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec.structs import replace

Activation = Literal["linear", "leaky", "relu", "logistic", "mish", "swish"]
Anchor = tuple[float, float]  # width and height in input pixels
BOX_FIELDS = 5  # x, y, width, height and objectness come before the classes
FEATURE_STRIDES = (8, 16, 32)
DETAIL_STRIDE = 4  # of one more map, which a path aggregation neck may take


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


Layer = Conv | Shortcut | Route | Upsample | MaxPool | Dropout | Yolo
Layers = tuple[Layer, ...]


class Graph(_Spec, frozen=True):
    """Darknet layers as a backbone or a neck. Its n input maps have the indices -n to -1."""

    layers: Layers
    outputs: tuple[int, ...]


class TimmBackbone(_Spec, frozen=True):
    name: str
    indices: tuple[int, ...]  # timm's numbers for the maps at strides 8, 16 and 32, after any at stride 4
    channels: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fixed_size: tuple[int, int] | None = None  # for attention that is built for one input size


class CustomBackbone(_Spec, frozen=True):
    path: str  # of the user's class or function that builds it
    channels: tuple[int, ...]  # at strides 8, 16 and 32


class PathAggregation(_Spec, frozen=True):
    """A neck that passes features from coarse maps to fine ones, and then back."""

    width: int


class AnchorHead(_Spec, frozen=True):
    """YOLOv3's head: for each map, an output convolution and the anchors that it predicts."""

    levels: tuple[tuple[Conv, Yolo], ...]

    @property
    def classes(self) -> int:
        return self.levels[0][1].classes

    @property
    def anchor_count(self) -> int:
        return max(len(yolo.anchors) for _, yolo in self.levels)

    def refitted(
        self, classes: int, anchors: tuple[Anchor, ...] | None = None, scale_xy: float | None = None
    ) -> "AnchorHead":
        """The same head for other classes. Anchors and `scale_xy` stay where None is given."""
        return AnchorHead(
            tuple(
                (
                    replace(conv, filters=len(yolo.mask) * (BOX_FIELDS + classes)),
                    Yolo(anchors or yolo.anchors, yolo.mask, classes, scale_xy or yolo.scale_xy),
                )
                for conv, yolo in self.levels
            )
        )


class AnchorFreeHead(_Spec, frozen=True):
    """Separate branches for boxes and for classes, with one prediction in each cell."""

    classes: int
    width: int


class Architecture(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    backbone: Graph | TimmBackbone | CustomBackbone
    neck: Graph | PathAggregation
    head: AnchorHead | AnchorFreeHead


def sources(layer: Layer, index: int) -> tuple[int, ...]:
    """The layers that one reads. The image is -1."""
    match layer:
        case Route():
            return layer.sources
        case Shortcut():
            return index - 1, *layer.sources
    return (index - 1,)


def renumbered(layer: Layer, new_index: Callable[[int], int]) -> Layer:
    """The same layer in a list whose indices have changed."""
    if isinstance(layer, Route | Shortcut):
        return replace(layer, sources=tuple(map(new_index, layer.sources)))
    return layer


def yolo_layers(layers: Layers) -> dict[int, Yolo]:
    return {index: layer for index, layer in enumerate(layers) if isinstance(layer, Yolo)}
