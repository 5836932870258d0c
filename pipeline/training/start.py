"""Before the first step: the ranks agree on a run, take it, record it and say what they will do."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pipeline.config.schema import Config
from pipeline.model.names import describe
from pipeline.planning.choices import Machine
from pipeline.planning.plan import Plan, plan_run
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import dtype_name
from pipeline.store.checkpoints import Checkpoint, newest_checkpoint
from pipeline.store.run_folder import Provenance
from pipeline.training import consistency
from pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)


@contextmanager
def claim_run(config: Config, recipe: str, world: World) -> Iterator[tuple[Plan, Checkpoint | None]]:
    """Be the run's one trainer within the block. Gives its plan, and the checkpoint to go on from."""
    consistency.check_code_and_settings(config, world)
    plan = world.on_main(lambda: plan_run(config, recipe, Machine(world.size, world.device.type == "cuda")))
    # After a restart, the holder of the run can only be our own earlier worker, on its way out.
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    with ExitStack() as lock:
        world.on_main(lambda: lock.enter_context(plan.run.held(wait=is_restart)))
        consistency.check_data_and_run_folder(plan, world)
        checkpoint = world.on_main(lambda: newest_checkpoint(plan.run.checkpoints_dir))
        yield dataclasses.replace(plan, card=checkpoint.card) if checkpoint else plan, checkpoint


def record_run(plan: Plan, world: World) -> Provenance:
    reasons = {key: choice.reason for key, choice in plan.choices.items()}
    record = plan.config, plan.inputs, plan.dataset.total_steps, describe(plan.card.architecture), reasons
    return world.on_main(lambda: plan.run.record(*record))


def announce(trainer: Trainer) -> None:
    plan, world = trainer.plan, trainer.world
    order, (width, height) = plan.dataset.order, plan.card.size
    millions = sum(parameter.numel() for parameter in trainer.state.network.parameters()) / 1e6
    ranks = f"{world.size} ranks" if world.size > 1 else "1 rank"
    if not trainer.step:
        logger.info(trainer.weights_origin)
        for key, choice in plan.choices.items():
            logger.info(f"Chose {key}={choice.value}: {choice.reason}.")
    logger.info(
        f"Run {plan.run.path}: {describe(plan.card.architecture)}, {millions:.1f}M parameters at {width}x{height}, "
        f"{ranks} on {world.device.type} in {dtype_name(trainer.dtype)}"
    )
    logger.info(
        f"{order.images:,} images in batches of {order.batch_size}: {order.steps_per_epoch:,} steps an epoch"
        + (f", and a different {order.remainder} left over each time" if order.remainder else "")
    )
    if not plan.config.data.val:
        logger.info(f"There is no data.val, so {len(plan.val):,} more images are held out; holdout.json lists them.")
    if trainer.step:
        logger.info(f"Resuming from step {trainer.step}.")
