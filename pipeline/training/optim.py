"""The optimizer, and the learning rate as a function of the step."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from pipeline.config.schema import OptimizerConfig, ScheduleConfig
from pipeline.model.network import Network
from pipeline.training.muon import Muon

_LONGEST_DEFAULT_WARMUP = 2000
_BIAS_RATE_FACTOR = 5  # Biases and BatchNorm have far to go, and must keep up with the kernels under Muon.


@dataclass(frozen=True)
class Schedule:
    config: ScheduleConfig
    total_steps: int
    steps_per_epoch: int

    def factor(self, step: int) -> float:
        """The share of the optimizer's rates at a step, counted from 0."""
        return self.config.peak * self._shape(step)

    def _shape(self, step: int) -> float:
        config, warmup = self.config, self.config.warmup_steps
        if warmup is None:
            warmup = min(self.total_steps // 10, _LONGEST_DEFAULT_WARMUP)
        if step < warmup:
            return ((step + 1) / warmup) ** config.warmup_power
        progress = (step - warmup) / max(1, self.total_steps - 1 - warmup)
        match config.name:
            case "linear":
                return config.final + (1 - config.final) * (1 - progress)
            case "cosine":
                return config.final + (1 - config.final) * (1 + math.cos(math.pi * progress)) / 2
            case "step":
                return config.factor ** (step // (config.every_epochs * self.steps_per_epoch))
            case "multistep":
                return config.factor ** sum(step >= round(share * self.total_steps) for share in config.milestones)


def build_optimizer(network: Network, config: OptimizerConfig) -> Optimizer:
    """Each group carries its `peak_lr`, and the `name` under which its rate is logged."""
    in_backbone = set(network.backbone.parameters())
    in_heads = {parameter for layer in network.head.output_layers() for parameter in layer.parameters()}
    backbone_lr = config.lr if config.backbone_lr is None else config.backbone_lr
    groups: dict[tuple, dict[str, Any]] = {}
    for parameter in filter(lambda parameter: parameter.requires_grad, network.parameters()):
        name, peak = ("backbone_lr", backbone_lr) if parameter in in_backbone else ("lr", config.lr)
        if config.name == "muon" and parameter.ndim == 1:
            name, peak = name.replace("lr", "bias_lr"), peak * _BIAS_RATE_FACTOR
        # The filters of a head, or of a depthwise convolution, have nothing to gain from being orthogonal.
        mixes_channels = parameter.ndim == 4 and parameter.shape[1] > 1 and parameter not in in_heads
        group = {
            "name": name,
            "peak_lr": peak,
            "weight_decay": config.weight_decay * (config.decay_all or parameter.ndim > 1),
            "orthogonal": config.name == "muon" and mixes_channels,
        }
        groups.setdefault(tuple(group.values()), group | {"params": []})["params"].append(parameter)
    optimizer = _optimizer(list(groups.values()), config)
    _create_state(optimizer)
    return optimizer


def _optimizer(groups: list[dict[str, Any]], config: OptimizerConfig) -> Optimizer:
    momentum, betas = config.momentum, (config.momentum, 0.999)
    match config.name:
        case "sgd" | "nesterov":
            return torch.optim.SGD(groups, lr=0, momentum=momentum, nesterov=config.name == "nesterov", fused=True)
        case "adam" | "amsgrad":
            return torch.optim.Adam(groups, lr=0, betas=betas, amsgrad=config.name == "amsgrad", fused=True)
        case "adamw":
            return torch.optim.AdamW(groups, lr=0, betas=betas, fused=True)
        case "muon":
            return Muon(groups, (momentum, 0.99))
        case "rmsprop":
            return torch.optim.RMSprop(groups, lr=0, momentum=momentum, foreach=True)  # It has no fused form.


def _create_state(optimizer: Optimizer) -> None:
    """torch makes the state in the first step. Take one at rate 0, so that a checkpoint always has the same keys."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
