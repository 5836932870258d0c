"""The trainer: one rank's share of the training loop."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from pipeline.data.batch import Batch, Targets
from pipeline.loss.factory import build_loss
from pipeline.loss.losses import GlobalCounts, Terms
from pipeline.model.network import network_input
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_dtype
from pipeline.store.checkpoints import Checkpoint, CheckpointWriter, load_checkpoint
from pipeline.tracking.metrics_log import Row
from pipeline.training.compiling import compile_loss, should_compile
from pipeline.training.ddp import gradient_sync, wrap_ddp
from pipeline.training.divergence import RunningStatistics, clip_gradients, is_sound
from pipeline.training.frozen_backbone import OnFrozenBackbone
from pipeline.training.optim import Schedule
from pipeline.training.recorder import Recorder
from pipeline.training.setup import create_network
from pipeline.training.state import TrainState
from pipeline.training.throughput import Meter


class Hooks(NamedTuple):
    heartbeat: Callable[[int], None]  # after each step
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

    def train(self, batches: Iterator[Batch], recorder: Recorder | None, hooks: Hooks) -> None:
        """Go on until the last step, or until any rank is asked to stop. Only rank 0 has a recorder."""
        config, state, world = self.config, self.state, self.world
        checkpoints = CheckpointWriter(self.plan.run.checkpoints_dir, config.checkpoint.keep, self.plan.card, world)
        meter = Meter(world, config.train.global_batch, self.total_steps)
        stopping = False
        while self.step < self.total_steps and not stopping:
            with meter.timing("data"):
                batch = next(batches)
            meter.add(self.train_step(batch, self.step))
            self.step += 1
            hooks.heartbeat(self.step)

            row = None
            if self._is_due(config.tracking.every_steps):
                row = meter.take_row(self.step) | state.rates() | {"epoch": self.step / self.schedule.steps_per_epoch}
            if recorder:
                recorder.record(self.step, batch, row)
            checkpoints.raise_if_failed()

            # Signals and clocks differ by rank, so the ranks vote.
            stopped_early, signalled, overdue = world.any(
                bool(row and hooks.on_step and hooks.on_step(row)),
                hooks.should_stop(),
                checkpoints.minutes_since_save >= config.checkpoint.every_minutes,
            )
            stopping = stopped_early or signalled
            saves_model = stopped_early or self._is_due(config.eval.model_interval(self.total_steps))
            saves_checkpoint = stopping or overdue or self._is_due(config.checkpoint.every_steps)
            saves = saves_model or saves_checkpoint
            if not (row or saves) or not is_sound(state, world, self.step, self.step == self.total_steps, saves):
                continue
            with meter.timing("checkpoint"):
                # The model and the rows go first: a checkpoint tells a resumed run that all before it is done.
                if recorder and saves_model:
                    recorder.save_model(self.step, state.ema.weights)
                if recorder and saves_checkpoint:
                    recorder.flush_to_disk()
                if saves_checkpoint:
                    checkpoints.save(self.step, state.tensors(), from_main=state.statistics_names())
        checkpoints.wait()

    def train_step(self, batch: Batch, step: int) -> Terms:
        """One optimizer step, with no wait for the GPU. Summed over the ranks, the results are the global batch's."""
        state = self.state
        for group in state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule.factor(step)
        # Dropout must not depend on how many steps this process has taken.
        torch.manual_seed(hash((self.config.run.seed, step, self.world.rank)))
        statistics = RunningStatistics(state.network)

        terms = self.accumulate_gradients(batch, step)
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
