"""timm's networks as backbones."""

import functools
import logging
import warnings
from typing import Any

import timm
import torch
from torch import Tensor

from pipeline.errors import UserError, did_you_mean
from pipeline.imaging.images import Size
from pipeline.model import specs
from pipeline.model.external_backbone import ExternalBackbone
from pipeline.model.folding import fold_traced
from pipeline.model.specs import DETAIL_STRIDE, FEATURE_STRIDES

_PROBE_SIZE = (128, 128)


@functools.cache
@torch.random.fork_rng(devices=[])
def describe_timm(name: str, size: Size, with_detail: bool = False) -> tuple[specs.TimmBackbone, int]:
    """The backbone and its count of parameters. Maps are chosen by stride, since indices differ between families."""
    _require_known(name)
    published = timm.models.get_pretrained_cfg(name)
    fixed_size = size if published and published.fixed_input_size else None
    model = _create(name, fixed_size)
    channels, strides = model.feature_info.channels(), _measured_strides(model, fixed_size or _PROBE_SIZE)
    position = {stride: index for index, stride in enumerate(strides)}
    if not position.keys() >= set(FEATURE_STRIDES):
        raise UserError(
            f"timm/{name} gives feature maps at strides {', '.join(f'{stride:.3g}' for stride in strides)}, and YOLOv3 "
            "needs 8, 16 and 32. Choose a backbone with stages and padded convolutions, such as timm/resnet18."
        )
    taken = [DETAIL_STRIDE] * (with_detail and DETAIL_STRIDE in position) + [*FEATURE_STRIDES]
    spec = specs.TimmBackbone(
        name,
        indices=tuple(model.feature_info.out_indices[position[stride]] for stride in taken),
        channels=tuple(channels[position[stride]] for stride in taken),
        mean=tuple(model.pretrained_cfg["mean"]),
        std=tuple(model.pretrained_cfg["std"]),
        fixed_size=fixed_size,
    )
    return spec, sum(parameter.numel() for parameter in model.parameters())


@functools.lru_cache(maxsize=1)
@torch.random.fork_rng(devices=[])
def pretrained_weights(spec: specs.TimmBackbone) -> dict[str, Tensor]:
    """From the Hugging Face cache, or else downloaded into it."""
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # It lists the classifier's unused tensors.
    return _create(spec.name, spec.fixed_size, out_indices=spec.indices, pretrained=True).state_dict()


class TimmBackbone(ExternalBackbone):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: specs.TimmBackbone) -> None:
        super().__init__()
        _require_known(spec.name)
        self.spec = spec
        self.model = _create(spec.name, spec.fixed_size, out_indices=spec.indices)
        self.register_buffer("mean", torch.tensor(spec.mean), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std), persistent=False)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        # As whole rows of pixels: a CPU is slow when it repeats three numbers along the last axis.
        mean, std = (row.expand(inputs[0].shape[3], 3).contiguous().T[:, None] for row in (self.mean, self.std))
        return _channels_first(self.model, self.model((inputs[0] - mean) / std))

    def load_pretrained(self) -> None:
        self.model.load_state_dict(pretrained_weights(self.spec))

    def fold_batch_norm(self) -> None:
        fold_traced(self.model.eval(), self._blank_image())

    def _blank_image(self) -> Tensor:
        width, height = self.spec.fixed_size or (64, 64)
        return self.mean.new_zeros(1, 3, height, width)


@torch.no_grad()
def _measured_strides(model: Any, size: Size) -> list[float]:
    """Those that timm declares are nominal where convolutions have no padding, as in Inception."""
    maps = _channels_first(model, model.eval()(torch.zeros(1, 3, size[1], size[0])))
    return [size[0] / features.shape[3] for features in maps]


def _channels_first(model: Any, maps: list[Tensor]) -> list[Tensor]:
    channels_come_last = getattr(model, "output_fmt", None) == "NHWC"
    return [features.permute(0, 3, 1, 2) if channels_come_last else features for features in maps]


def _require_known(name: str) -> None:
    # Only timm's own names: a hub or folder prefix in a model file would fetch from elsewhere.
    if ":" in name or not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'.{did_you_mean(name, timm.list_models(), 'timm/')}")
    if "." in name and name not in timm.list_pretrained(f"{name.partition('.')[0]}.*"):
        raise UserError(f"timm has no weights '{name}'.{did_you_mean(name, timm.list_pretrained(), 'timm/')}")


def _create(name: str, fixed_size: Size | None, **options: Any) -> Any:
    if fixed_size:
        options["img_size"] = fixed_size[::-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return timm.create_model(name, features_only=True, **options)
    except Exception as error:  # timm and the hub raise many kinds, none of them ours.
        if not options.get("pretrained"):
            raise UserError(f"timm/{name} cannot be used as a backbone: {error}. Choose another.") from None
        raise UserError(
            f"The weights of timm/{name} are not in the Hugging Face cache, and could not be downloaded "
            f"({str(error).partition('. ')[0]}). Check the network, or copy the cache from another machine. "
            "RECIPE=quick trains from scratch, with no download."
        ) from None
