"""Before the first step: the ranks agree on a run, take it, record it and say what they will do."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pipeline.config.schema import Config
from pipeline.filesystem.outages import riding_out
from pipeline.model.names import describe
from pipeline.planning.choices import Machine
from pipeline.planning.hold_out import with_hold_out
from pipeline.planning.plan import Plan, plan_run
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import dtype_name
from pipeline.store.checkpoints import Checkpoint, newest_checkpoint
from pipeline.store.model_card import require_plugin
from pipeline.store.provenance import Provenance, new_provenance
from pipeline.tracking.wandb_sink import sweep_trial
from pipeline.training import consistency
from pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)


@contextmanager
def claim_run(config: Config, recipe: str, world: World) -> Iterator[tuple[Plan, Checkpoint | None]]:
    """Be the run's one trainer within the block. Gives its plan, and the checkpoint to go on from."""
    consistency.check_code_and_settings(config, world)
    machine = Machine(world.size, world.device.type == "cuda")
    plan = _on_main(lambda: plan_run(config, recipe, machine), config, world)
    # After a restart, the holder of the run can only be our own earlier worker, on its way out.
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    with ExitStack() as lock:
        _on_main(lambda: lock.enter_context(plan.run.held(wait=is_restart)), plan.config, world)
        consistency.check_data(plan, world)
        consistency.check_run_folder(plan, world)
        checkpoint = _on_main(lambda: newest_checkpoint(plan.run.checkpoints_dir), plan.config, world)
        if checkpoint:
            require_plugin(checkpoint.card, plan.config.model.allowed_plugins, checkpoint.path)
            plan = dataclasses.replace(plan, card=checkpoint.card)
        if not plan.config.data.val:
            plan = _on_main(lambda: with_hold_out(plan), plan.config, world)
        yield plan, checkpoint


def record_run(plan: Plan, checkpoint: Checkpoint | None, world: World) -> tuple[Provenance, int]:
    """Gives the run's record, and how many of its steps are done."""

    def record() -> tuple[Provenance, int]:
        total_steps = plan.dataset.total_steps
        # The plan has refused an unfinished run whose checkpoints are gone.
        done = checkpoint.step if checkpoint else total_steps if plan.run.has_lost_checkpoints() else 0
        reasons = {key: choice.reason for key, choice in plan.choices.items() if choice.reason}
        network = describe(plan.card.architecture)
        new = new_provenance(plan.config, plan.inputs, total_steps, network, reasons, sweep_trial())
        return plan.run.record(plan.config, new, done), done

    return _on_main(record, plan.config, world)


def _on_main[Result](work: Callable[[], Result], config: Config, world: World) -> Result:
    return world.on_main(lambda: riding_out(work, config.run.dir or "The run folder", config.data.outage_minutes))


def announce(trainer: Trainer) -> None:
    plan, world = trainer.plan, trainer.world
    order, (width, height) = plan.dataset.order, plan.card.size
    millions = sum(parameter.numel() for parameter in trainer.state.network.parameters()) / 1e6
    ranks = f"{world.size} ranks" if world.size > 1 else "1 rank"
    if not trainer.step:
        logger.info(trainer.weights_origin)
        for key, choice in plan.choices.items():
            if choice.reason:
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
