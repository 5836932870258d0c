"""The trainer: one rank's share of the training loop."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from pipeline.data.batch import Batch, blank_batch
from pipeline.filesystem.outages import is_riding_out
from pipeline.loss.factory import build_loss
from pipeline.loss.losses import GlobalCounts, Terms
from pipeline.model.network import run_network
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_dtype
from pipeline.store.checkpoints import Checkpoint, load_checkpoint
from pipeline.tracking.metrics_log import Row
from pipeline.training.batch_wait import BatchWait
from pipeline.training.compiling import compile_loss, compile_network, keeping_compiled_code, should_compile
from pipeline.training.ddp import gradient_sync, unwrapped, wrap_ddp
from pipeline.training.divergence import RunningStatistics, clip_gradients, require_few_skips
from pipeline.training.frozen_backbone import OnFrozenBackbone
from pipeline.training.memory import count_passes
from pipeline.training.optim import Schedule
from pipeline.training.recorder import Recorder
from pipeline.training.saver import Saver
from pipeline.training.setup import create_network, own_lanes
from pipeline.training.state import TrainState
from pipeline.training.throughput import Meter

_GPU_STEPS_PER_VOTE = 4  # A vote among many ranks takes a good part of a GPU's step.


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
        self.passes = count_passes(plan, world, network, self.loss, self.dtype)
        if should_compile(plan, world):
            with keeping_compiled_code(plan, world):
                self.compile()
                self._rehearse()

    def train(self, batches: Iterator[Batch], saver: Saver, recorder: Recorder | None, hooks: Hooks) -> bool:
        """Go on until the last step, or until any rank is asked to stop. Gives False if that was by a signal."""
        world = self.world
        meter, has_enough = Meter(world, self.config.train.global_batch, self.total_steps), False
        with closing(BatchWait(batches, world.device)) as next_batches:
            while self.step < self.total_steps:
                with meter.timing("data"):
                    is_ready = next_batches.are_ready(self._steps_to_next_vote())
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
                for batch in [] if waiting else next_batches.take():
                    has_enough = self._advance(batch, meter, saver, recorder, hooks)
        saver.wait()
        return has_enough or self.step == self.total_steps

    def _steps_to_next_vote(self) -> int:
        """A vote follows each row of metrics, since `on_step` may ask for a stop there."""
        most, every = (_GPU_STEPS_PER_VOTE if self.world.device.type == "cuda" else 1), self.config.tracking.every_steps
        return min(most, every - self.step % every, self.total_steps - self.step)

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
        statistics = RunningStatistics(state.running_statistics)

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

    def model_at(self, step: int) -> torch.nn.Module:
        return self.frozen_model if step < self.frozen_steps else self.model

    def accumulate_gradients(self, batch: Batch, step: int) -> Terms:
        model = self.model_at(step)
        decoder = self.state.network.decoder(batch.size, self.world.device)
        labels = self.world.start_sum(self.loss.count(batch.targets, decoder))

        totals: Terms = {}
        for number, (images, targets) in enumerate(batch.split(self.passes), 1):
            with gradient_sync(model, enabled=number == self.passes):
                logits = run_network(model, images, self.dtype)
                terms = self.compute_loss(
                    logits, targets, decoder, GlobalCounts(self.config.train.global_batch, labels())
                )
                # DDP divides by the number of ranks, and the loss is divided by global counts already.
                self.state.scaler.scale(terms["loss"] * self.world.size).backward()
            totals = {
                name: value.detach() + totals[name] if totals else value.detach() for name, value in terms.items()
            }
        return totals

    def compile(self, backend: str | Callable = "inductor") -> None:
        for model in {self.model, self.frozen_model}:
            compile_network(unwrapped(model), backend)
        self.compute_loss = compile_loss(self.loss, backend)

    def _rehearse(self) -> None:
        """Compile now, on blank images. No work is unsaved yet, so a stop need not wait for the compiler."""
        statistics = RunningStatistics(self.state.running_statistics)
        images = len(own_lanes(self.config.train, self.world))
        steps = {step < self.frozen_steps: step for step in (self.step, self.total_steps - 1)}  # one for each model
        for step, size in itertools.product(steps.values(), self.plan.dataset.input_sizes):
            self.accumulate_gradients(blank_batch(images, size, self.world.device), step)
            self.state.optimizer.zero_grad()
        statistics.restore()

    def _is_due(self, every: int) -> bool:
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)
