"""`yolov3 train`: one rank of a job. It builds the objects, resumes if it can, and runs the loop."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial

import torch

from pipeline.config.schema import Config
from pipeline.data.order import share
from pipeline.data.stream import Stream, open_batches
from pipeline.errors import INTERRUPTED, UserError
from pipeline.files import write_json
from pipeline.loss.losses import build_loss
from pipeline.model.graph import Network
from pipeline.model.shapes import largest_stride
from pipeline.model.specs import TimmBackbone
from pipeline.parallel import usable_cores
from pipeline.runtime import environment
from pipeline.runtime.distributed import World, join_world
from pipeline.runtime.hardware import choose_dtype, dtype_name, keep_freed_memory
from pipeline.runtime.preemption import exit_with_parents, stop_requests
from pipeline.runtime.watchdog import Watchdog
from pipeline.stages import roll_call
from pipeline.stages.model_setup import initialise
from pipeline.stages.plan import Plan, plan_run
from pipeline.store.checkpoints import CheckpointWriter, load_checkpoint, newest_checkpoint
from pipeline.store.run_folder import Provenance
from pipeline.tracking.metrics_log import MetricsLog
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.sinks import Sinks
from pipeline.training.loop import train_loop
from pipeline.training.optim import Schedule
from pipeline.training.recorder import Recorder
from pipeline.training.replica import replicate, synchronise_batch_norm
from pipeline.training.state import TrainState
from pipeline.training.step import Stepper, compiled
from pipeline.training.throughput import Meter

_MAX_DEFAULT_WORKERS = 8
_STEPS_WORTH_COMPILING = 5000


def train(config: Config, recipe: str) -> int:
    exit_with_parents()
    keep_freed_memory()
    timeout = timedelta(seconds=2 * config.run.timeout_seconds)
    with join_world(config.train.device, timeout) as world, ExitStack() as resources:
        plan, provenance, first_step = _take_run(config, recipe, world, resources)
        config, run, stream = plan.config, plan.run, _stream(plan)
        if first_step == stream.total_steps:
            print(f"{run.path} has finished its {first_step} steps already.")
            return 0

        slots = share(range(config.train.batch_size), world.rank, world.size)
        workers = _loader_workers(config, world)
        # Loader workers are forked, so they start before the model takes memory and before W&B starts its threads.
        batches = resources.enter_context(open_batches(stream, slots, first_step, workers, world.device))
        stepper = build_stepper(plan, stream, world, first_step)
        _announce(plan, stream, stepper, first_step)
        checkpoints = CheckpointWriter(run.checkpoints_dir, config.checkpoint.keep, plan.card, world)
        recorder = None
        if world.is_main:
            recorder = resources.enter_context(closing(_recorder(plan, stream, provenance, first_step)))
        meter = Meter(world, config.train.batch_size, stream.total_steps)
        with stop_requests() as stop_requested:
            with (
                _explaining_short_memory(world, min(len(slots), config.train.micro_batch_size or len(slots))),
                closing(Watchdog(config.run.timeout_seconds, first_step)) as watchdog,
            ):
                step = train_loop(stepper, batches, first_step, meter, checkpoints, recorder, stop_requested, watchdog)
            resources.close()
        if step < stream.total_steps:
            print(f"Stopped at step {step}. The same command resumes.")
            return INTERRUPTED
        print(f"Trained {run.model_file('last')}")
        return 0


def _take_run(config: Config, recipe: str, world: World, resources: ExitStack) -> tuple[Plan, Provenance, int]:
    """Agree on the run, become its trainer, and find the step to go on from."""
    roll_call.check_code_and_settings(config, world)
    plan = world.on_main(lambda: plan_run(config, recipe, world.size))
    # After a restart, the holder of the run can only be our own earlier worker, on its way out.
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    holding = plan.run.held(plan.config, plan.inputs, _stream(plan).total_steps, wait=is_restart)
    provenance = world.on_main(lambda: resources.enter_context(holding))
    roll_call.check_data_and_run_folder(plan, world)
    if checkpoint := world.on_main(lambda: newest_checkpoint(plan.run.checkpoints_dir)):
        return dataclasses.replace(plan, card=checkpoint.card), provenance, checkpoint.step
    return plan, provenance, 0


def _stream(plan: Plan) -> Stream:
    return Stream(plan.train, plan.config, largest_stride(plan.card.layers))


@contextmanager
def _explaining_short_memory(world: World, images: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UserError(
            f"{world.device} ran out of memory with {images} images at a time. "
            f"Set train.micro_batch_size={max(1, images // 2)}, which keeps the batch, or lower model.size."
        ) from None


def build_stepper(plan: Plan, stream: Stream, world: World, first_step: int) -> Stepper:
    config, card = plan.config, plan.card
    torch.manual_seed(config.run.seed)
    torch.backends.cudnn.benchmark = True
    network = Network(card.layers, card.size)
    if not first_step:
        # Rank 0 alone reads or downloads the weights, and `replicate` hands them round.
        print(world.on_main(lambda: initialise(network, config.model, card.classes)))
    if isinstance(card.layers[0], TimmBackbone):
        network.blocks[0].freeze_unused()  # type: ignore[operator]
    if config.train.sync_batch_norm:
        synchronise_batch_norm(network, world)
    if config.train.freeze_batch_norm:
        network.freeze_batch_norm()
    if config.train.freeze_backbone:
        network.freeze_backbone()
    network.train().to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    replica = replicate(network, world, card.size)

    dtype = choose_dtype(config.train.precision, world.device)
    state = TrainState.build(network, config, dtype, world.device)
    if first_step:
        state.restore(partial(load_checkpoint, plan.run.checkpoints_dir, first_step), dtype)
    schedule = Schedule(config.schedule, stream.total_steps, stream.order.steps_per_epoch)
    stepper = Stepper(state, replica, build_loss(config.loss), schedule, config, world, dtype)
    worth_compiling = world.device.type == "cuda" and stream.total_steps >= _STEPS_WORTH_COMPILING
    return compiled(stepper) if (worth_compiling if config.train.compile is None else config.train.compile) else stepper


def _loader_workers(config: Config, world: World) -> int:
    if config.data.workers is not None:
        return config.data.workers
    if world.device.type == "cpu":
        return 0  # The step wants every core, and loading is a small part of it.
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cores = int(os.environ.get(environment.CORES_PER_RANK, cores))
    return max(1, min(cores - 1, _MAX_DEFAULT_WORKERS))


def _recorder(plan: Plan, stream: Stream, provenance: Provenance, first_step: int) -> Recorder:
    config, run = plan.config, plan.run
    if not config.data.val and not first_step:
        held_out = [{"image_id": sample.labels.image_id, "file_name": sample.labels.file_name} for sample in plan.val]
        write_json(run.path / "holdout.json", held_out)
    return Recorder(
        run,
        plan.card,
        MetricsLog(run.metrics_file, first_step),
        Sinks(config, provenance, run, "train", first_step),
        ProgressDisplay(first_step, stream.total_steps, stream.order.steps_per_epoch),
    )


def _announce(plan: Plan, stream: Stream, stepper: Stepper, first_step: int) -> None:
    world, order, (width, height) = stepper.world, stream.order, plan.card.size
    millions = sum(parameter.numel() for parameter in stepper.state.network.parameters()) / 1e6
    ranks = f"{world.size} ranks" if world.size > 1 else "1 rank"
    print(f"Run {plan.run.path}: {millions:.1f}M parameters at {width}x{height}, ", end="")
    print(f"{ranks} on {world.device.type} in {dtype_name(stepper.dtype)}")
    print(f"{order.images:,} images in batches of {order.batch_size}: {order.steps_per_epoch:,} steps an epoch", end="")
    print(f", and a different {order.remainder} left over each time" if order.remainder else "")
    if not plan.config.data.val:
        print(f"There is no data.val, so {len(plan.val):,} more images are held out; holdout.json lists them.")
    if first_step:
        print(f"Resuming from step {first_step}.")
