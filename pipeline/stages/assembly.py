"""From a plan to the objects that take a step: the loader, the network, the optimizer and the loss."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch

from pipeline.config.schema import Config
from pipeline.data.batch import Batch
from pipeline.data.order import share
from pipeline.data.stream import open_batches
from pipeline.loss.factory import build_loss
from pipeline.model.network import Network
from pipeline.model.specs import TimmBackbone
from pipeline.parallel import usable_cores
from pipeline.runtime import environment
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import choose_dtype
from pipeline.stages.first_weights import initialise
from pipeline.stages.plan import Plan
from pipeline.store.checkpoints import Checkpoint, load_checkpoint
from pipeline.training.depthwise import use_fast_depthwise
from pipeline.training.head_start import HeadStart, OnFrozenBackbone
from pipeline.training.optim import Schedule
from pipeline.training.replica import replicate, synchronise_batch_norm
from pipeline.training.state import TrainState
from pipeline.training.step import Stepper, compiled

_MAX_DEFAULT_WORKERS = 8
_STEPS_WORTH_COMPILING, _MINUTES_WORTH_COMPILING = 5000, 30


def own_slots(config: Config, world: World) -> range:
    return share(range(config.train.global_batch), world.rank, world.size)


def open_loader(plan: Plan, world: World, first_step: int) -> AbstractContextManager[Iterator[Batch]]:
    workers = _loader_workers(plan.config, world)
    return open_batches(plan.stream, own_slots(plan.config, world), first_step, workers, world.device)


def build_stepper(plan: Plan, world: World, checkpoint: Checkpoint | None = None) -> Stepper:
    config, card, stream = plan.config, plan.card, plan.stream
    torch.manual_seed(config.run.seed)
    torch.backends.cudnn.benchmark = True
    network, dtype = Network(card.architecture, card.size), choose_dtype(config.train.precision, world.device)
    if checkpoint is None:
        # Rank 0 alone reads or downloads the weights, and `replicate` hands them round.
        print(world.on_main(lambda: initialise(network, config.model, card.classes)))
    if config.train.sync_batch_norm:
        synchronise_batch_norm(network, world)
    _freeze(network, config)
    if world.device.type == "cpu" and dtype == torch.bfloat16:
        use_fast_depthwise(network)
    network.train().to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    replica = replicate(network, world, card.size)

    state = TrainState.build(network, config, dtype, world.device)
    if checkpoint:
        state.restore(partial(load_checkpoint, checkpoint), dtype)
    schedule = Schedule(config.schedule, stream.total_steps, stream.order.steps_per_epoch)
    loss, head_start = build_loss(config.loss, card.architecture.head), _head_start(network, plan, world, checkpoint)
    stepper = Stepper(state, replica, loss, schedule, config, world, dtype, head_start)
    minutes = config.train.minutes
    is_long = minutes >= _MINUTES_WORTH_COMPILING if minutes else stream.total_steps >= _STEPS_WORTH_COMPILING
    worth_compiling = world.device.type == "cuda" and is_long
    return compiled(stepper) if (worth_compiling if config.train.compile is None else config.train.compile) else stepper


def _head_start(network: Network, plan: Plan, world: World, checkpoint: Checkpoint | None) -> HeadStart | None:
    steps = round(plan.config.frozen_share * plan.stream.total_steps)
    if (checkpoint.step if checkpoint else 0) >= steps:
        return None
    return HeadStart(steps, replicate(OnFrozenBackbone(network), world, plan.card.size))


def _freeze(network: Network, config: Config) -> None:
    if isinstance(network.architecture.backbone, TimmBackbone):
        network.backbone.freeze_unused()
    if config.train.freeze_batch_norm:
        network.freeze_batch_norm()
    if config.train.freeze_backbone:
        network.freeze([network.backbone])
    elif config.train.freeze_stride and config.model.starts_trained:
        network.freeze(network.backbone.modules_up_to(config.train.freeze_stride))


def _loader_workers(config: Config, world: World) -> int:
    if config.data.workers is not None:
        return config.data.workers
    if world.device.type == "cpu":
        return 0  # The step wants every core, and loading is a small part of it.
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cores = int(os.environ.get(environment.CORES_PER_RANK, cores))
    return max(1, min(cores - 1, _MAX_DEFAULT_WORKERS))
