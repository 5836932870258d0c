"""The user's own backbone, which `model.name` gives as an import path."""

import torch
from torch import Tensor, nn

from pipeline.config.plugins import blaming, import_object
from pipeline.errors import UserError
from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.external_backbone import ExternalBackbone
from pipeline.model.specs import FEATURE_STRIDES

_KEY = "model.name"
_CONTRACT = "It must take no arguments and give a module that turns images into maps at strides 8, 16 and 32."


class CustomBackbone(ExternalBackbone):
    def __init__(self, path: str, size: Size) -> None:
        super().__init__()
        self._size, build = size, import_object(path, _KEY)
        with blaming(f"{_KEY}: {path} cannot be built", _CONTRACT):
            self.model = build()
        if not isinstance(self.model, nn.Module):
            raise UserError(f"{_KEY}: {path} gave a {type(self.model).__name__}. {_CONTRACT}")

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return list(self.model(inputs[0]))

    def _blank_image(self) -> Tensor:
        return torch.zeros(1, 3, self._size[1], self._size[0])


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def describe_custom(path: str, size: Size) -> tuple[specs.CustomBackbone, int]:
    """The backbone and its count of parameters."""
    backbone = CustomBackbone(path, size).eval()
    with blaming(f"{_KEY}: {path} failed on an image of {size[0]}x{size[1]}", _CONTRACT):
        shapes = [tuple(features.shape) for features in backbone([backbone._blank_image()])]
    if [shape[2:] for shape in shapes] != [(size[1] // stride, size[0] // stride) for stride in FEATURE_STRIDES]:
        raise UserError(f"{_KEY}: {path} gave maps of shapes {shapes} for an image of {size[0]}x{size[1]}. {_CONTRACT}")
    parameters = sum(parameter.numel() for parameter in backbone.parameters())
    return specs.CustomBackbone(path, tuple(shape[1] for shape in shapes)), parameters
