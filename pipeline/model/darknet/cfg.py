"""Darknet's .cfg text to layer specs and back. Defaults follow src/parser.c of AlexeyAB/darknet."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast, get_args

from pipeline.errors import UserError
from pipeline.filesystem.files import read_text
from pipeline.imaging.images import Resize, Size
from pipeline.model import specs
from pipeline.model.shapes import LayerError, check_sides, image_shape, layer_strides, missing_source, output_shapes

# Keys that only steer Darknet's own training, which a recipe does here. They leave a model's outputs alone.
_TRAINING_KEYS = {
    "convolutional": "learning_rate stopbackward onlyforward dont_update burnin_update train_only_bn grad_centr",
    "yolo": (
        "jitter resize random ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer "
        "obj_normalizer cls_normalizer delta_normalizer max max_delta counters_per_class label_smooth_eps "
        "objectness_smooth focal_loss beta_nms show_details"
    ),
}
# Keys that change the result unless they have one of these values.
_SWITCHES = "xnor binary bin_output flipped antialiasing coordconv sway rotate stretch stretch_sway cbn new_coords "
_SWITCHES += "dontload dontloadscales maxpool_depth maxpool_zero_nonmax dropblock assisted_excitation"
_NEUTRAL_VALUES = dict.fromkeys(_SWITCHES.split(), ("0",)) | {
    "scale": ("1", "1.0"),
    "weights_type": ("none",),
    "nms_kind": ("default", "greedynms"),
}
_SHORT_NAMES = {"network": "net", "conv": "convolutional", "max": "maxpool"}


@dataclass(frozen=True)
class Cfg:
    layers: specs.Layers
    size: Size
    resize: Resize


@dataclass
class _Section:
    """A section's keys are taken as they are read, so those left over are the ones that we do not implement."""

    name: str
    origin: str
    line: int
    entries: dict[str, tuple[str, int]] = field(default_factory=dict)  # value and line
    taken: set[str] = field(default_factory=set)

    def where(self, key: str = "") -> str:
        return f"{self.origin}, line {self.entries[key][1] if key in self.entries else self.line}"

    def text(self, key: str, default: str | None = None) -> str:
        self.taken.add(key)
        if key in self.entries:
            return self.entries[key][0]
        if default is None:
            raise UserError(f"{self.where()}: [{self.name}] has no '{key}'. Add it.")
        return default

    def numbers(self, key: str, default: str | None = None) -> list[float]:
        text = self.text(key, default)
        try:
            return [float(item) for item in text.removesuffix(",").split(",")]
        except ValueError:
            raise UserError(f"{self.where(key)}: {key}={text} is not a number. Correct it.") from None

    def integers(self, key: str, default: str | None = None) -> tuple[int, ...]:
        numbers = self.numbers(key, default)
        if not all(number.is_integer() for number in numbers):
            raise UserError(f"{self.where(key)}: {key}={self.text(key)} must be whole. Correct it.")
        return tuple(map(int, numbers))

    def number(self, key: str, default: float) -> float:
        first, *others = self.numbers(key, str(default))
        if others:
            raise UserError(f"{self.where(key)}: {key}={self.text(key)} has a comma. Give one number.")
        return first

    def integer(self, key: str, default: int) -> int:
        self.number(key, default)
        return self.integers(key, str(default))[0]

    def activation(self, default: str) -> specs.Activation:
        name, known = self.text("activation", default), get_args(specs.Activation)
        if name not in known:
            raise UserError(f"{self.where('activation')}: activation={name} is not supported. Use {', '.join(known)}.")
        return cast(specs.Activation, name)

    def stride(self) -> int:
        stride = self.integer("stride", 1)
        across, down = self.integer("stride_x", stride), self.integer("stride_y", stride)
        if across != down:
            raise UserError(f"{self.where()}: stride_x and stride_y differ, which is not supported. Use one stride.")
        return across

    def refuse_leftovers(self) -> None:
        passed_over = self.taken | set(_TRAINING_KEYS.get(self.name, "stopbackward").split())
        for key, (value, _) in self.entries.items():
            if key not in passed_over and value not in _NEUTRAL_VALUES.get(key, ()):
                raise UserError(
                    f"{self.where(key)}: {key}={value} in [{self.name}] is not supported. Weights trained with "
                    "it would give wrong boxes without it, so run those in Darknet. For a new network, leave it out."
                )


def read_cfg(path: Path) -> Cfg:
    return parse_cfg(read_text(path), str(path))


def parse_cfg(text: str, origin: str) -> Cfg:
    net, *sections = _sections(text, origin)
    if net.integer("channels", 3) != 3:
        raise UserError(f"{net.where('channels')}: only colour input is supported. Use channels=3.")
    layers = tuple(_layer(section, index) for index, section in enumerate(sections))
    heads = specs.yolo_layers(layers)
    if not heads:
        raise UserError(f"{origin} has no [yolo] section, so it is not a detector. Use a YOLOv3-family cfg.")
    for index, head in heads.items():
        if head.classes != heads[min(heads)].classes:
            where = sections[index].where("classes")
            raise UserError(f"{where}: the heads differ in their classes. Use classes={heads[min(heads)].classes}.")
        if not index or not isinstance(layers[index - 1], specs.Conv):
            raise UserError(f"{sections[index].where()}: [yolo] must follow a [convolutional] section. Add one.")
    for index, layer in enumerate(layers):
        if heads.keys() & specs.sources(layer, index):
            raise UserError(f"{sections[index].where()}: reading a [yolo] output is not supported. Add a [route].")
    size = net.integer("width", 0), net.integer("height", 0)
    for key, side in zip(("width", "height"), size, strict=True):
        check_sides(max(layer_strides(layers).values()), (side, side), f"{net.where(key)}: {key}")
    try:
        for index, layer in enumerate(layers):
            if isinstance(layer, specs.Route | specs.Shortcut) and -1 in specs.sources(layer, index):
                raise missing_source(index)  # Darknet has no index for the image.
        output_shapes(layers, [image_shape(size)])
    except LayerError as error:
        section = sections[error.index]
        key = "from" if section.name == "shortcut" else "layers"
        raise UserError(f"{section.where(key)}: [{section.name}]: {error.cause}.") from None
    return Cfg(layers, size, "letterbox" if net.integer("letter_box", 0) else "stretch")


def _sections(text: str, origin: str) -> list[_Section]:
    sections: list[_Section] = []
    for number, raw in enumerate(text.splitlines(), 1):
        line = "".join(re.split("[#;]", raw)[0].split()).lower()  # Darknet drops all white space too.
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(_Section(_SHORT_NAMES.get(line[1:-1], line[1:-1]), origin, number))
        elif equals and sections:
            # Of two equal keys Darknet takes the first and OpenCV the last.
            first_value, first_line = sections[-1].entries.setdefault(key, (value, number))
            if first_value != value and (len(sections) > 1 or key in ("width", "height", "channels", "letter_box")):
                raise UserError(f"{origin}, line {number}: {key} is set on line {first_line} too. Remove one.")
        elif line:
            raise UserError(f"{origin}, line {number}: '{raw.strip()[:60]}' is not a [section] or its key=value.")
    if not sections or sections[0].name != "net":
        raise UserError(f"{origin} does not begin with a [net] section. Is it a Darknet cfg?")
    return sections


def _layer(section: _Section, index: int) -> specs.Layer:
    def sources(key: str) -> tuple[int, ...]:
        return tuple(source if source >= 0 else index + source for source in section.integers(key))

    layer: specs.Layer
    match section.name:
        case "convolutional":
            layer = _conv(section)
        case "shortcut":
            layer = specs.Shortcut(sources("from"), section.activation("linear"))
        case "route":
            layer = specs.Route(sources("layers"), section.integer("groups", 1), section.integer("group_id", 0))
        case "upsample":
            layer = specs.Upsample(section.integer("stride", 2))
        case "maxpool":
            size = section.integer("size", section.integer("stride", 1))
            layer = specs.MaxPool(size, section.stride(), section.integer("padding", size - 1))
        case "dropout":
            layer = specs.Dropout(section.number("probability", 0.2))
        case "yolo":
            layer = _yolo(section)
        case _:
            raise UserError(
                f"{section.where()}: [{section.name}] is not supported. "
                "Use convolutional, shortcut, route, upsample, maxpool, dropout and yolo."
            )
    section.refuse_leftovers()
    return layer


def _conv(section: _Section) -> specs.Conv:
    size, padding, dilation = section.integer("size", 1), section.integer("padding", 0), section.integer("dilation", 1)
    return specs.Conv(
        filters=section.integer("filters", 1),
        size=size,
        stride=section.stride(),
        padding=size // 2 if section.integer("pad", 0) else padding,
        groups=section.integer("groups", 1),
        dilation=dilation if size > 1 else 1,
        batch_norm=bool(section.integer("batch_normalize", 0)),
        activation=section.activation("logistic"),
    )


def _yolo(section: _Section) -> specs.Yolo:
    count, sides = section.integer("num", 1), section.numbers("anchors")
    if not 0 < 2 * count <= len(sides):
        raise UserError(f"{section.where('num')}: num={count} does not fit its anchors. Use num={len(sides) // 2}.")
    anchors = tuple(zip(sides[: 2 * count : 2], sides[1 : 2 * count : 2], strict=True))
    mask = section.integers("mask", _listed(range(count)))
    return specs.Yolo(anchors, mask, section.integer("classes", 20), section.number("scale_x_y", 1))


def format_cfg(cfg: Cfg) -> str:
    net = {"batch": 1, "subdivisions": 1, "width": cfg.size[0], "height": cfg.size[1], "channels": 3}
    sections: list[tuple[str, dict]] = [("net", net | {"letter_box": int(cfg.resize == "letterbox")})]
    sections += [_section_of(layer, index) for index, layer in enumerate(cfg.layers)]
    return "\n".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items() if value is not None)
        for name, keys in sections
    )


def _section_of(layer: specs.Layer, index: int) -> tuple[str, dict]:
    """Keys that only later Darknets know are None, and so left out, at their defaults."""
    match layer:
        case specs.Conv():
            same_size = layer.padding == layer.size // 2
            return "convolutional", {
                "batch_normalize": 1 if layer.batch_norm else None,
                "filters": layer.filters,
                "size": layer.size,
                "stride": layer.stride,
                "pad": int(same_size),
                "padding": None if same_size else layer.padding,
                "groups": layer.groups if layer.groups > 1 else None,
                "dilation": layer.dilation if layer.dilation > 1 else None,
                "activation": layer.activation,
            }
        case specs.Shortcut():
            return "shortcut", {"from": _listed(s - index for s in layer.sources), "activation": layer.activation}
        case specs.Route():
            groups = {"groups": layer.groups, "group_id": layer.group_id} if layer.groups > 1 else {}
            return "route", {"layers": _listed(source - index for source in layer.sources), **groups}
        case specs.Upsample():
            return "upsample", {"stride": layer.stride}
        case specs.MaxPool():
            padding = None if layer.padding == layer.size - 1 else layer.padding
            return "maxpool", {"size": layer.size, "stride": layer.stride, "padding": padding}
        case specs.Dropout():
            return "dropout", {"probability": layer.probability}
        case specs.Yolo():
            return "yolo", {
                "mask": _listed(layer.mask),
                "anchors": _listed(side for anchor in layer.anchors for side in anchor),
                "classes": layer.classes,
                "num": len(layer.anchors),
                "scale_x_y": layer.scale_xy if layer.scale_xy != 1 else None,
            }


def _listed(numbers: Iterable[float]) -> str:
    return ",".join(str(number).removesuffix(".0") for number in numbers)
