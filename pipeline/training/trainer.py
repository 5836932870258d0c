"""The trainer: one rank's share of the training loop."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from pipeline.data.batch import Batch, Targets
from pipeline.filesystem.outages import is_riding_out
from pipeline.loss.factory import build_loss
from pipeline.loss.losses import GlobalCounts, Terms
from pipeline.model.network import network_input
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_dtype
from pipeline.store.checkpoints import Checkpoint, load_checkpoint
from pipeline.tracking.metrics_log import Row
from pipeline.training.batch_wait import BatchWait
from pipeline.training.compiling import compile_loss, should_compile
from pipeline.training.ddp import gradient_sync, wrap_ddp
from pipeline.training.divergence import RunningStatistics, clip_gradients, require_few_skips
from pipeline.training.frozen_backbone import OnFrozenBackbone
from pipeline.training.optim import Schedule
from pipeline.training.recorder import Recorder
from pipeline.training.saver import Saver
from pipeline.training.setup import create_network
from pipeline.training.state import TrainState
from pipeline.training.throughput import Meter


class Hooks(NamedTuple):
    heartbeat: Callable[[int], None]  # after each step, and while storage is away
    should_stop: Callable[[], bool]
    on_step: Callable[[Row], bool] | None = None  # on rank 0, with each row of metrics; True asks for a stop


class Trainer:
    def __init__(self, plan: Plan, world: World, checkpoint: Checkpoint | None = None) -> None:
        self.plan, self.config, self.world = plan, plan.config, world
        config, dataset = plan.config, plan.dataset
        self.step, self.total_steps = checkpoint.step if checkpoint else 0, dataset.total_steps
        self.dtype = choose_dtype(config.train.precision, world.device)

        network, self.weights_origin = create_network(plan, world, self.dtype, is_new=checkpoint is None)
        self.model = wrap_ddp(network, world, plan.card.size)
        self.state = TrainState.build(network, config.optimizer, config.train.average_decay, self.dtype, world.device)
        if checkpoint:
            self.state.restore(partial(load_checkpoint, checkpoint), self.dtype)
        self.frozen_steps, self.frozen_model = round(config.frozen_share * self.total_steps), self.model
        if self.step < self.frozen_steps:
            self.frozen_model = wrap_ddp(OnFrozenBackbone(network), world, plan.card.size)

        self.schedule = Schedule(config.schedule, self.total_steps, dataset.order.steps_per_epoch)
        self.loss = build_loss(config.loss, plan.card.architecture.head)
        self.compute_loss: Callable[..., Terms] = self.loss
        if should_compile(config.train, self.total_steps, world.device):
            self.compile()

    def train(self, batches: Iterator[Batch], saver: Saver, recorder: Recorder | None, hooks: Hooks) -> bool:
        """Go on until the last step, or until any rank is asked to stop. Gives False if that was by a signal."""
        world = self.world
        meter, has_enough = Meter(world, self.config.train.global_batch, self.total_steps), False
        with closing(BatchWait(batches, world.device)) as next_batch:
            while self.step < self.total_steps:
                with meter.timing("data"):
                    is_ready = next_batch.is_ready()
                # Signals, clocks and storage differ by rank, so the ranks vote.
                has_enough, signalled, overdue, waiting, outage = world.any(
                    has_enough, hooks.should_stop(), saver.is_overdue, not is_ready, not is_ready and is_riding_out()
                )
                with meter.timing("checkpoint"):
                    saver.save(self.step, model=has_enough, checkpoint=has_enough or signalled or overdue or outage)
                if has_enough or signalled:
                    break
                if outage:
                    hooks.heartbeat(self.step)
                if not waiting:
                    has_enough = self._advance(next_batch.take(), meter, saver, recorder, hooks)
        saver.wait()
        return has_enough or self.step == self.total_steps

    def _advance(self, batch: Batch, meter: Meter, saver: Saver, recorder: Recorder | None, hooks: Hooks) -> bool:
        """Take a step, and record and save what is due. Gives whether `on_step` has seen enough."""
        config, row = self.config, None
        meter.add(self.train_step(batch, self.step, saver.before_update))
        self.step += 1
        hooks.heartbeat(self.step)

        if self._is_due(config.tracking.every_steps):
            row = meter.take_row(self.step) | self.state.rates() | {"epoch": self.step / self.schedule.steps_per_epoch}
        if recorder:
            recorder.record(self.step, batch, row)
        if row:
            require_few_skips(self.state, self.step, is_last=self.step == self.total_steps)
        with meter.timing("checkpoint"):
            model_interval = config.eval.model_interval(self.total_steps)
            saver.save(self.step, self._is_due(model_interval), self._is_due(config.checkpoint.every_steps))
        saver.mark_whole(self.step)
        return bool(row and hooks.on_step and hooks.on_step(row))

    def train_step(self, batch: Batch, step: int, before_update: Callable[[], None] = lambda: None) -> Terms:
        """One optimizer step, with no wait for the GPU. Summed over the ranks, the results are the global batch's."""
        state = self.state
        for group in state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule.factor(step)
        # Dropout must not depend on how many steps this process has taken.
        torch.manual_seed(hash((self.config.run.seed, step, self.world.rank)))
        statistics = RunningStatistics(state.network)

        terms = self.accumulate_gradients(batch, step)
        before_update()
        norm = clip_gradients(state, self.config.optimizer.clip_norm)
        # The gradients are already averaged, so all ranks skip a non-finite step together.
        state.scaler.step(state.optimizer)
        state.scaler.update(None if self.dtype == torch.float16 else 1.0)
        state.optimizer.zero_grad()

        statistics.restore_unless(norm.isfinite())
        state.skipped_in_a_row.add_(1).mul_(~norm.isfinite())
        state.ema.update(step)
        return terms | {"gradient_norm": norm / self.world.size}

    def accumulate_gradients(self, batch: Batch, step: int) -> Terms:
        model = self.frozen_model if step < self.frozen_steps else self.model
        count, height, width, _ = batch.images.shape
        decoders = self.state.network.decoders((width, height), self.world.device)
        counts = GlobalCounts(self.config.train.global_batch, self.world.sum(self.loss.count(batch.targets, decoders)))

        totals: Terms = {}
        size = self.config.train.micro_batch_size or count
        for start in range(0, count, size):
            part = slice(start, start + size)
            with gradient_sync(model, enabled=part.stop >= count):
                with torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    logits = model(network_input(batch.images[part], self.dtype))
                targets = Targets(*(tensor[part] for tensor in batch.targets))
                terms = self.compute_loss(logits, targets, decoders, counts)
                # DDP divides by the number of ranks, and the loss is divided by global counts already.
                self.state.scaler.scale(terms["loss"] * self.world.size).backward()
            totals = {name: value.detach() + totals.get(name, 0) for name, value in terms.items()}
        return totals

    def compile(self, backend: str | Callable = "inductor") -> None:
        for model in {self.model, self.frozen_model}:
            model.compile(backend=backend, dynamic=False)
        self.compute_loss = compile_loss(self.loss, backend)

    def _is_due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)
