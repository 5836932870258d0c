"""torch.compile for the step: one graph for the network and one for the loss at each input size."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.config.schema import TrainConfig
from pipeline.data.batch import Targets
from pipeline.loss.losses import Loss, Terms

_STEPS_WORTH_COMPILING, _MINUTES_WORTH_COMPILING = 5000, 30


def should_compile(train: TrainConfig, total_steps: int, device: torch.device) -> bool:
    if train.compile is not None:
        return train.compile
    is_long = train.minutes >= _MINUTES_WORTH_COMPILING if train.minutes else total_steps >= _STEPS_WORTH_COMPILING
    return device.type == "cuda" and is_long


def compile_loss(loss: Loss, backend: str | Callable) -> Callable[..., Terms]:
    """The graph takes any number of boxes."""
    torch._dynamo.config.recompile_limit = 64  # for multi-scale training
    compiled = torch.compile(loss.__call__, backend=backend, dynamic=False)

    def call(logits: list[Tensor], targets: Targets, *others: object) -> Terms:
        for tensor in targets:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return compiled(logits, targets, *others)  # type: ignore[arg-type]

    return call
