"""The module for each kind of layer. Each takes the outputs of its sources as arguments."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from pipeline.model import specs

_LEAKY_SLOPE = 0.1
_NORM_EPSILON = 1e-6  # Darknet's files do not store it. This is the value that OpenCV runs them with.
_ACTIVATIONS: dict[specs.Activation, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, _LEAKY_SLOPE, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "logistic": nn.Sigmoid,
    "mish": nn.Mish,
    "swish": nn.SiLU,
}


class ConvBlock(nn.Module):
    def __init__(self, spec: specs.Conv, in_channels: int) -> None:
        super().__init__()
        self.spec = spec
        self.conv = nn.Conv2d(
            in_channels,
            spec.filters,
            spec.size,
            spec.stride,
            padding=spec.padding * spec.dilation,
            dilation=spec.dilation,
            groups=spec.groups,
            bias=not spec.batch_norm,
        )
        self.norm = nn.BatchNorm2d(spec.filters, _NORM_EPSILON) if spec.batch_norm else nn.Identity()
        self.activation = _ACTIVATIONS[spec.activation]()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(features)))

    def fold_batch_norm(self) -> None:
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class ShortcutBlock(nn.Module):
    def __init__(self, spec: specs.Shortcut) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[spec.activation]()

    def forward(self, total: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            missing = total.shape[1] - other.shape[1]  # Padding by a negative number crops.
            total = total + (functional.pad(other, (0, 0, 0, 0, 0, missing)) if missing else other)
        return self.activation(total)


class RouteBlock(nn.Module):
    def __init__(self, spec: specs.Route) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.spec.groups > 1:
            inputs = tuple(features.chunk(self.spec.groups, dim=1)[self.spec.group_id] for features in inputs)
        return torch.cat(inputs, dim=1) if len(inputs) > 1 else inputs[0]


class MaxPoolBlock(nn.Module):
    def __init__(self, spec: specs.MaxPool) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, features: Tensor) -> Tensor:
        size, stride, padding = self.spec.size, self.spec.stride, self.spec.padding
        before, after = padding // 2, padding - padding // 2
        # Padding copies the map, so it is left to the pooling itself wherever that gives the same windows.
        same_windows = all((side + padding - size) % stride >= after - before for side in features.shape[2:])
        if same_windows and before <= size // 2:
            return functional.max_pool2d(features, size, stride, before)
        return functional.max_pool2d(functional.pad(features, (before, after) * 2, value=-torch.inf), size, stride)


def build_block(layer: specs.Layer, in_channels: int) -> nn.Module:
    match layer:
        case specs.Conv():
            return ConvBlock(layer, in_channels)
        case specs.Shortcut():
            return ShortcutBlock(layer)
        case specs.Route():
            return RouteBlock(layer)
        case specs.MaxPool():
            return MaxPoolBlock(layer)
        case specs.Upsample():
            return nn.Upsample(scale_factor=layer.stride)
        case specs.Dropout():
            return nn.Dropout(layer.probability)
    raise ValueError("a [yolo] layer belongs to a head")


def relu_conv(in_channels: int, filters: int, size: int, stride: int = 1) -> ConvBlock:
    return ConvBlock(specs.Conv(filters, size, stride, padding=size // 2, activation="relu"), in_channels)
