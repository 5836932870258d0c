"""timm backbones, which feed the same neck and heads as Darknet-53."""

import warnings
from typing import Any

import timm
import torch
from torch import Tensor, nn

from pipeline.errors import UserError, nearest
from pipeline.images import Size
from pipeline.model.builtins import with_three_heads
from pipeline.model.folding import fold_traced
from pipeline.model.specs import Feature, Layers, TimmBackbone

STRIDES = (8, 16, 32)


def timm_layers(name: str, size: Size) -> Layers:
    """YOLOv3 on the named backbone. Its maps are chosen by stride, since their indices differ between families."""
    _require_known(name)
    published = timm.models.get_pretrained_cfg(name)
    fixed_size = size if published and published.fixed_input_size else None
    model = _create(name, fixed_size)
    strides, channels = model.feature_info.reduction(), model.feature_info.channels()
    position = {stride: index for index, stride in enumerate(strides)}
    if not position.keys() >= set(STRIDES):
        raise UserError(
            f"timm/{name} gives feature maps at strides {strides}, and YOLOv3 needs 8, 16 and 32. "
            "Choose a backbone with stages, such as timm/resnet18."
        )
    indices = tuple(model.feature_info.out_indices[position[stride]] for stride in STRIDES)
    colours = model.pretrained_cfg
    backbone = TimmBackbone(name, indices, tuple(colours["mean"]), tuple(colours["std"]), fixed_size)
    features = [Feature(index, channels[position[stride]], stride) for index, stride in enumerate(STRIDES)]
    return with_three_heads([backbone, *features], stride_8=1, stride_16=2)


class TimmBlock(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: TimmBackbone) -> None:
        super().__init__()
        _require_known(spec.name)
        self.spec = spec
        self.model = _create(spec.name, spec.fixed_size, out_indices=spec.indices)
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model((images - self.mean) / self.std)
        channels_come_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return [features.permute(0, 3, 1, 2) if channels_come_last else features for features in maps]

    def download_weights(self) -> None:
        pretrained = _create(self.spec.name, self.spec.fixed_size, out_indices=self.spec.indices, pretrained=True)
        self.model.load_state_dict(pretrained.state_dict())

    def freeze_unused(self) -> None:
        """Some backbones keep layers that no feature map passes through, and DDP would wait for their gradients."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        total = torch.stack([features.sum() for features in self.eval()(self._blank_image())]).sum()
        for parameter, gradient in zip(
            trainable, torch.autograd.grad(total, trainable, allow_unused=True), strict=True
        ):
            parameter.requires_grad_(gradient is not None)

    def fold_batch_norm(self) -> None:
        fold_traced(self.model.eval(), self._blank_image())

    def _blank_image(self) -> Tensor:
        width, height = self.spec.fixed_size or (64, 64)
        return torch.zeros(1, 3, height, width)


def _require_known(name: str) -> None:
    # Only timm's own names: a hub or folder prefix in a model file would fetch from elsewhere.
    if ":" in name or not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. Did you mean timm/{nearest(name, timm.list_models())}?")
    if "." in name and name not in timm.list_pretrained(f"{name.partition('.')[0]}.*"):
        raise UserError(f"timm has no weights '{name}'. Did you mean timm/{nearest(name, timm.list_pretrained())}?")


def _create(name: str, fixed_size: Size | None, **options: Any) -> Any:
    if fixed_size:
        options["img_size"] = fixed_size[::-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return timm.create_model(name, features_only=True, **options)
    except Exception as error:  # timm and the hub raise many kinds, none of them ours.
        remedy = "Check the network, or set model.pretrained=false" if options.get("pretrained") else "Choose another"
        raise UserError(f"timm/{name} cannot be loaded as a backbone: {error}. {remedy}.") from None
