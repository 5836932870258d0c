"""One optimizer step on one global batch. Nothing here waits for the GPU."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.config.schema import Config
from pipeline.data.batch import Batch, Targets
from pipeline.loss.assign import Assignment
from pipeline.loss.losses import GlobalCounts, Loss, Terms
from pipeline.model.graph import network_input
from pipeline.runtime.distributed import World
from pipeline.training.optim import Schedule
from pipeline.training.state import TrainState

PerImage = TypeVar("PerImage", Targets, Assignment)


@dataclass(frozen=True)
class Stepper:
    state: TrainState
    replica: nn.Module  # the network, wrapped by DDP when there are several ranks
    loss: Loss
    schedule: Schedule
    config: Config
    world: World
    dtype: torch.dtype

    def __call__(self, batch: Batch, step: int) -> Terms:
        """Train on this rank's share of a step. Summed over the ranks, the results are the global batch's."""
        state = self.state
        for group in state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule.factor(step)
        # Dropout must not depend on how many steps this process has taken.
        torch.manual_seed(hash((self.config.run.seed, step, self.world.rank)))
        statistics = _RunningStatistics(state.network)

        terms = self.accumulate_gradients(batch)
        norm = self._clip_gradients()
        # The gradients are already averaged, so all ranks skip a non-finite step together.
        state.scaler.step(state.optimizer)
        state.scaler.update(None if self.dtype == torch.float16 else 1.0)
        state.optimizer.zero_grad()

        statistics.restore_unless(norm.isfinite())
        state.skipped_in_a_row.add_(1).mul_(~norm.isfinite())
        state.average.update(step)
        return terms | {"gradient_norm": norm / self.world.size}

    def accumulate_gradients(self, batch: Batch) -> Terms:
        count, height, width, _ = batch.images.shape
        grids = self.state.network.grids((width, height), self.world.device)
        wanted = [self.loss.assign(batch.targets, grid) for grid in grids]
        positives = self.world.sum(torch.stack([head.positive.sum() for head in wanted]))
        counts = GlobalCounts(self.config.train.batch_size, positives)

        totals: Terms = {}
        size = self.config.train.micro_batch_size or count
        for start in range(0, count, size):
            part = slice(start, start + size)
            with self._averaging(enabled=part.stop >= count):
                with torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    logits = self.replica(network_input(batch.images[part], self.dtype))
                terms = self.loss(
                    logits, [_take(head, part) for head in wanted], _take(batch.targets, part), grids, counts
                )
                # DDP divides by the number of ranks, and the loss is divided by global counts already.
                self.state.scaler.scale(terms["loss"] * self.world.size).backward()
            totals = {name: value.detach() + totals.get(name, 0) for name, value in terms.items()}
        return totals

    def _clip_gradients(self) -> Tensor:
        """Gives their norm. If that is not finite, they all become NaN, which makes the scaler skip the step."""
        parameters = [parameter for group in self.state.optimizer.param_groups for parameter in group["params"]]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        norm = torch.where(norm.isfinite(), norm / self.state.scaler.scale(torch.ones_like(norm)), torch.nan)
        nn.utils.clip_grads_with_norm_(parameters, self.config.optimizer.clip_norm or torch.inf, norm)
        return norm

    def _averaging(self, enabled: bool) -> AbstractContextManager:
        """Ranks exchange gradients once a step, in the last micro-batch."""
        return (
            nullcontext()
            if enabled or not isinstance(self.replica, DistributedDataParallel)
            else self.replica.no_sync()
        )


def _take(tensors: PerImage, part: slice) -> PerImage:
    return type(tensors)(*(tensor[part] for tensor in tensors))


class _RunningStatistics:
    """BatchNorm updates its statistics in the forward pass, so skipping a step means putting them back."""

    def __init__(self, network: nn.Module) -> None:
        self._buffers = [buffer for name, buffer in network.named_buffers() if name.endswith(("_mean", "_var"))]
        self._before = torch.cat(self._buffers) if self._buffers else None

    def restore_unless(self, step_was_taken: Tensor) -> None:
        if self._before is not None:
            chosen = torch.where(step_was_taken, torch.cat(self._buffers), self._before)
            torch._foreach_copy_(self._buffers, chosen.split([len(buffer) for buffer in self._buffers]))
