"""The built-in networks, as published for COCO's 80 classes. Each is a list of Darknet layers."""

from collections.abc import Callable, Sequence
from functools import partial

from pipeline.model.specs import BOX_FIELDS, Anchor, Conv, Layer, Layers, MaxPool, Route, Shortcut, Upsample, Yolo

_CLASSES = 80
_ANCHORS = ((10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326))
_TINY_ANCHORS = ((10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319))


def _conv(filters: int, size: int, stride: int = 1) -> Conv:
    return Conv(filters, size, stride, padding=size // 2)


def _pool(size: int, stride: int) -> MaxPool:
    return MaxPool(size, stride, padding=size - 1)


def _head(width: int, anchors: tuple[Anchor, ...], mask: tuple[int, ...]) -> list[Layer]:
    output = Conv(len(mask) * (BOX_FIELDS + _CLASSES), batch_norm=False, activation="linear")
    return [_conv(width, 3), output, Yolo(anchors, mask, _CLASSES)]


def _top_down(end: int, width: int, lateral: int) -> list[Layer]:
    """After a head that ends at `end`: go back to before it, upsample, and join a finer map of the backbone."""
    return [Route((end - 4,)), _conv(width, 1), Upsample(2), Route((end + 2, lateral))]


def _darknet(blocks: Sequence[int]) -> tuple[list[Layer], list[int]]:
    """Five residual stages, and the index at which each ends."""
    layers: list[Layer] = [_conv(32, 3)]
    stage_ends = []
    for width, count in zip((64, 128, 256, 512, 1024), blocks, strict=True):
        layers.append(_conv(width, 3, stride=2))
        for _ in range(count):
            layers += [_conv(width // 2, 1), _conv(width, 3), Shortcut((len(layers) - 1,))]
        stage_ends.append(len(layers) - 1)
    return layers, stage_ends


def _pyramid_pooling(source: int) -> list[Layer]:
    pools: list[Layer] = [_pool(5, 1), Route((source,)), _pool(9, 1), Route((source,)), _pool(13, 1)]
    return [*pools, Route((source + 5, source + 3, source + 1, source)), _conv(512, 1)]


def neck_and_head(start: int, stride_8: int, stride_16: int, width: int = 128, spp: bool = False) -> Layers:
    """YOLOv3's layers from index `start`, after a map of stride 32. `width` is that of the finest level."""
    layers: list[Layer] = []
    for filters, lateral, mask in (
        (4 * width, None, (6, 7, 8)),
        (2 * width, stride_16, (3, 4, 5)),
        (width, stride_8, (0, 1, 2)),
    ):
        if lateral is not None:
            layers += _top_down(start + len(layers), filters, lateral)
        layers += [_conv(filters, 1), _conv(2 * filters, 3), _conv(filters, 1)]
        if spp and lateral is None:
            layers += _pyramid_pooling(start + len(layers) - 1)
        layers += [_conv(2 * filters, 3), _conv(filters, 1), *_head(2 * filters, _ANCHORS, mask)]
    return tuple(layers)


def yolov3(blocks: Sequence[int] = (1, 2, 8, 8, 4), spp: bool = False) -> Layers:
    backbone, stage_ends = _darknet(blocks)
    return *backbone, *neck_and_head(len(backbone), stride_8=stage_ends[2], stride_16=stage_ends[3], spp=spp)


def yolov3_tiny() -> Layers:
    layers: list[Layer] = []
    for width in (16, 32, 64, 128, 256):
        layers += [_conv(width, 3), _pool(2, 2)]
    stride_16 = len(layers) - 2
    layers += [_conv(512, 3), _pool(2, 1), _conv(1024, 3), _conv(256, 1), *_head(512, _TINY_ANCHORS, (3, 4, 5))]
    layers += [*_top_down(len(layers), 128, stride_16), *_head(256, _TINY_ANCHORS, (0, 1, 2))]
    return tuple(layers)


BUILT_INS: dict[str, Callable[[], Layers]] = {
    "yolov3": yolov3,
    "yolov3-tiny": yolov3_tiny,
    "yolov3-spp": partial(yolov3, spp=True),
    "yolov3-darknet21": partial(yolov3, blocks=(1, 1, 2, 2, 1)),
}
