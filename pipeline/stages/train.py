"""`yolov3 train`: one rank of a job, with the signals, the watchdog and the exit status that a process needs."""

import logging
import multiprocessing
from contextlib import ExitStack, closing, nullcontext
from datetime import timedelta

from pipeline.config.schema import Config
from pipeline.filesystem.buckets import BucketPath, place
from pipeline.launch.caller import CallerLink
from pipeline.process.allocator import keep_freed_memory
from pipeline.process.logs import logging_to, logging_to_bucket
from pipeline.process.signals import exit_with_parents, stop_requests
from pipeline.process.watchdog import Watchdog
from pipeline.runtime.contract import INTERRUPTED, RankSettings
from pipeline.runtime.distributed import join_world
from pipeline.store.run_folder import RunFolder
from pipeline.training.memory import explaining_short_memory
from pipeline.training.recorder import Recorder
from pipeline.training.saver import Saver
from pipeline.training.setup import create_rank_loader
from pipeline.training.start import announce, claim_run, record_run
from pipeline.training.time_budget import steps_for_budget
from pipeline.training.trainer import Hooks, Trainer

logger = logging.getLogger(__name__)


def train(config: Config, recipe: str) -> int:
    exit_with_parents()
    keep_freed_memory()
    # Under Python 3.14's default, a thread pool starts a process that warns of leaks whenever a rank is killed.
    multiprocessing.set_start_method("fork", force=True)
    timeout = config.run.timeout_seconds
    longest_wait = timedelta(seconds=2 * timeout, minutes=config.data.outage_minutes)
    logs = RunFolder(place(config.run.dir, "run.dir")).logs_dir
    own_log = (
        logging_to_bucket(logs)
        if isinstance(logs, BucketPath) and not RankSettings.current().has_node_log
        else nullcontext()
    )
    with own_log, join_world(config.train.device, longest_wait) as world, ExitStack() as resources:
        on_step = None
        if world.is_main and (address := RankSettings.current().caller_socket):
            resources.enter_context(logging_to(caller := CallerLink(address)))
            on_step = caller.on_step

        plan, checkpoint = resources.enter_context(claim_run(config, recipe, world))
        resources.enter_context(explaining_short_memory(plan.config.train, world))
        if plan.needs_timing:
            with closing(Watchdog(timeout, 0)) as watchdog:
                plan = plan.with_choices({"train.steps": steps_for_budget(plan, world, watchdog.step_done)})
        provenance, first_step = record_run(plan, checkpoint, world)
        if first_step == provenance.total_steps:
            logger.info(f"{plan.run.path} has finished its {first_step} steps already.")
            return 0

        # Dataloader workers are forked, so they start before the model takes memory and before W&B starts its threads.
        batches = resources.enter_context(create_rank_loader(plan, world, first_step))
        trainer, recorder = Trainer(plan, world, checkpoint), None
        if world.is_main:
            announce(trainer)
            recorder = resources.enter_context(closing(Recorder(plan, provenance, first_step)))
        saver = Saver(plan, trainer.state, world, recorder, first_step)
        with stop_requests() as stop_requested:
            with closing(Watchdog(timeout, first_step, before_exit=saver.rescue)) as watchdog:
                try:
                    hooks = Hooks(watchdog.step_done, stop_requested.is_set, on_step)
                    is_done = trainer.train(batches, saver, recorder, hooks)
                except Exception:
                    saver.rescue()
                    raise
            if recorder:
                recorder.outcome = "finished" if is_done else "killed" if stop_requested.cancelled_at else "preempted"
            resources.close()  # W&B may take a while to finish, and a signal must not cut that short.
        if trainer.step < trainer.total_steps:
            logger.info(f"Stopped at step {trainer.step}. The same command resumes.")
            return INTERRUPTED
        logger.info(f"Trained {plan.run.model_file('last')}")
        return 0
