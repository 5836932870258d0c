"""`yolov3 train`: one rank of a job. It builds the objects, resumes if it can, and runs the loop."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta

import torch

from pipeline.config.schema import Config
from pipeline.errors import INTERRUPTED, UserError
from pipeline.files import write_json
from pipeline.model.names import describe
from pipeline.runtime.distributed import World, join_world
from pipeline.runtime.hardware import dtype_name, keep_freed_memory
from pipeline.runtime.preemption import exit_with_parents, stop_requests
from pipeline.runtime.watchdog import Watchdog
from pipeline.stages import roll_call
from pipeline.stages.assembly import build_stepper, open_loader, own_slots
from pipeline.stages.choices import Machine, open_keys
from pipeline.stages.plan import Plan, plan_run
from pipeline.stages.time_budget import steps_for_budget
from pipeline.store.checkpoints import Checkpoint, CheckpointWriter, newest_checkpoint
from pipeline.store.run_folder import Provenance
from pipeline.tracking.metrics_log import MetricsLog
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.sinks import Sinks
from pipeline.training.loop import train_loop
from pipeline.training.recorder import Recorder
from pipeline.training.step import Stepper
from pipeline.training.throughput import Meter


def train(config: Config, recipe: str) -> int:
    exit_with_parents()
    keep_freed_memory()
    timeout = timedelta(seconds=2 * config.run.timeout_seconds)
    with join_world(config.train.device, timeout) as world, ExitStack() as resources:
        plan, provenance, checkpoint = _take_run(config, recipe, world, resources)
        config, run, stream, first_step = plan.config, plan.run, plan.stream, checkpoint.step if checkpoint else 0
        if first_step == stream.total_steps:
            print(f"{run.path} has finished its {first_step} steps already.")
            return 0

        # Loader workers are forked, so they start before the model takes memory and before W&B starts its threads.
        batches = resources.enter_context(open_loader(plan, world, first_step))
        stepper = build_stepper(plan, world, checkpoint)
        _announce(plan, stepper, first_step)
        checkpoints = CheckpointWriter(run.checkpoints_dir, config.checkpoint.keep, plan.card, world)
        recorder = None
        if world.is_main:
            recorder = resources.enter_context(closing(_recorder(plan, provenance, first_step)))
        meter = Meter(world, config.train.global_batch, stream.total_steps)
        with stop_requests() as stop_requested:
            with (
                _explaining_short_memory(config, world),
                closing(Watchdog(config.run.timeout_seconds, first_step)) as watchdog,
            ):
                step = train_loop(stepper, batches, first_step, meter, checkpoints, recorder, stop_requested, watchdog)
            resources.close()
        if step < stream.total_steps:
            print(f"Stopped at step {step}. The same command resumes.")
            return INTERRUPTED
        print(f"Trained {run.model_file('last')}")
        return 0


def _take_run(
    config: Config, recipe: str, world: World, resources: ExitStack
) -> tuple[Plan, Provenance, Checkpoint | None]:
    """Agree on the run, become its trainer, record it, and find the checkpoint to go on from."""
    roll_call.check_code_and_settings(config, world)
    plan = world.on_main(lambda: plan_run(config, recipe, Machine(world.size, world.device.type == "cuda")))
    # After a restart, the holder of the run can only be our own earlier worker, on its way out.
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    world.on_main(lambda: resources.enter_context(plan.run.held(wait=is_restart)))
    roll_call.check_data_and_run_folder(plan, world)
    if checkpoint := world.on_main(lambda: newest_checkpoint(plan.run.checkpoints_dir)):
        plan = dataclasses.replace(plan, card=checkpoint.card)
    if "train.steps" in open_keys(plan.config):
        with _explaining_short_memory(plan.config, world):
            plan = plan.with_choices({"train.steps": steps_for_budget(plan, world)})
    reasons = {key: choice.reason for key, choice in plan.choices.items()}
    record = plan.config, plan.inputs, plan.stream.total_steps, describe(plan.card.architecture), reasons
    return plan, world.on_main(lambda: plan.run.record(*record)), checkpoint


@contextmanager
def _explaining_short_memory(config: Config, world: World) -> Iterator[None]:
    images = len(own_slots(config, world)[: config.train.micro_batch_size])
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UserError(
            f"{world.device} ran out of memory with {images} images at a time. "
            f"Set train.micro_batch_size={max(1, images // 2)}, which keeps the batch, or lower model.size."
        ) from None


def _recorder(plan: Plan, provenance: Provenance, first_step: int) -> Recorder:
    config, run, stream = plan.config, plan.run, plan.stream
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


def _announce(plan: Plan, stepper: Stepper, first_step: int) -> None:
    world, order, (width, height) = stepper.world, plan.stream.order, plan.card.size
    millions = sum(parameter.numel() for parameter in stepper.state.network.parameters()) / 1e6
    ranks = f"{world.size} ranks" if world.size > 1 else "1 rank"
    for key, choice in () if first_step else plan.choices.items():
        print(f"Chose {key}={choice.value}: {choice.reason}.")
    print(
        f"Run {plan.run.path}: {describe(plan.card.architecture)}, {millions:.1f}M parameters at {width}x{height}, ",
        end="",
    )
    print(f"{ranks} on {world.device.type} in {dtype_name(stepper.dtype)}")
    print(f"{order.images:,} images in batches of {order.batch_size}: {order.steps_per_epoch:,} steps an epoch", end="")
    print(f", and a different {order.remainder} left over each time" if order.remainder else "")
    if not plan.config.data.val:
        print(f"There is no data.val, so {len(plan.val):,} more images are held out; holdout.json lists them.")
    if first_step:
        print(f"Resuming from step {first_step}.")
