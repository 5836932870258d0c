"""One optimizer step on one global batch. Nothing here waits for the GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.config.schema import Config
from pipeline.data.batch import Batch, Targets
from pipeline.loss.losses import GlobalCounts, Loss, Terms
from pipeline.model.network import network_input
from pipeline.runtime.distributed import World
from pipeline.training.head_start import HeadStart
from pipeline.training.optim import Schedule
from pipeline.training.state import TrainState


@dataclass(frozen=True)
class Stepper:
    state: TrainState
    replica: nn.Module  # the network, wrapped by DDP when there are several ranks
    loss: Loss
    schedule: Schedule
    config: Config
    world: World
    dtype: torch.dtype
    head_start: HeadStart | None = None
    compiled_loss: Callable[..., Terms] | None = None

    def __call__(self, batch: Batch, step: int) -> Terms:
        """Train on this rank's share of a step. Summed over the ranks, the results are the global batch's."""
        state = self.state
        for group in state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule.factor(step)
        # Dropout must not depend on how many steps this process has taken.
        torch.manual_seed(hash((self.config.run.seed, step, self.world.rank)))
        statistics = _RunningStatistics(state.network)

        terms = self.accumulate_gradients(batch, step)
        norm = self._clip_gradients()
        # The gradients are already averaged, so all ranks skip a non-finite step together.
        state.scaler.step(state.optimizer)
        state.scaler.update(None if self.dtype == torch.float16 else 1.0)
        state.optimizer.zero_grad()

        statistics.restore_unless(norm.isfinite())
        state.skipped_in_a_row.add_(1).mul_(~norm.isfinite())
        state.average.update(step)
        return terms | {"gradient_norm": norm / self.world.size}

    def accumulate_gradients(self, batch: Batch, step: int = 0) -> Terms:
        replica = self.head_start.replica if self.head_start and step < self.head_start.steps else self.replica
        count, height, width, _ = batch.images.shape
        decoders = self.state.network.decoders((width, height), self.world.device)
        counts = GlobalCounts(self.config.train.global_batch, self.world.sum(self.loss.count(batch.targets, decoders)))

        totals: Terms = {}
        size = self.config.train.micro_batch_size or count
        for start in range(0, count, size):
            part = slice(start, start + size)
            with _averaging(replica, enabled=part.stop >= count):
                with torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    logits = replica(network_input(batch.images[part], self.dtype))
                targets = Targets(*(tensor[part] for tensor in batch.targets))
                terms = (self.compiled_loss or self.loss)(logits, targets, decoders, counts)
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


def _averaging(replica: nn.Module, enabled: bool) -> AbstractContextManager:
    """Ranks exchange gradients once a step, in the last micro-batch."""
    return nullcontext() if enabled or not isinstance(replica, DistributedDataParallel) else replica.no_sync()


def compiled(stepper: Stepper, backend: str | Callable = "inductor") -> Stepper:
    """One graph for the network and one for the loss at each input size, whatever the number of boxes."""
    torch._dynamo.config.recompile_limit = 64  # for multi-scale training
    stepper.replica.compile(backend=backend, dynamic=False)
    if stepper.head_start:
        stepper.head_start.replica.compile(backend=backend, dynamic=False)
    loss = torch.compile(stepper.loss.__call__, backend=backend, dynamic=False)

    def compiled_loss(logits: list[Tensor], targets: Targets, *others: object) -> Terms:
        for tensor in targets:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return loss(logits, targets, *others)  # type: ignore[arg-type]

    return replace(stepper, compiled_loss=compiled_loss)


class _RunningStatistics:
    """BatchNorm updates its statistics in the forward pass, so skipping a step means putting them back."""

    def __init__(self, network: nn.Module) -> None:
        self._buffers = [buffer for name, buffer in network.named_buffers() if name.endswith(("_mean", "_var"))]
        self._before = torch.cat(self._buffers) if self._buffers else None

    def restore_unless(self, step_was_taken: Tensor) -> None:
        if self._before is not None:
            chosen = torch.where(step_was_taken, torch.cat(self._buffers), self._before)
            torch._foreach_copy_(self._buffers, chosen.split([len(buffer) for buffer in self._buffers]))
