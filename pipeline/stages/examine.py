"""One rank of `yolov3 doctor`."""

import logging
from contextlib import suppress

from pipeline.config.schema import Config
from pipeline.errors import UserError
from pipeline.planning.choices import Machine
from pipeline.planning.plan import plan_run
from pipeline.process.allocator import keep_freed_memory
from pipeline.process.exits import as_message
from pipeline.process.signals import exit_with_parents
from pipeline.runtime.contract import CONNECTED_FILE
from pipeline.runtime.distributed import join_world
from pipeline.training.checkup import Checkup

logger = logging.getLogger(__name__)


def examine(config: Config, recipe: str) -> None:
    exit_with_parents()
    keep_freed_memory()
    with join_world(config.train.device) as world:
        plan = world.on_main(lambda: plan_run(config, recipe, Machine(world.size, world.device.type == "cuda")))
        checkup, failed = Checkup(plan, world), []
        checks = {
            "devices": checkup.devices,
            "all-reduce": checkup.all_reduce,
            "run folder": checkup.run_folder,
            "loader": checkup.loader,
            "step": checkup.step,
            "W&B": checkup.wandb_login,
        }
        for name, check in checks.items():
            try:
                logger.info(f"ok      {name:12}{check()}")
            except (UserError, OSError) as error:
                logger.info(f"FAILED  {name:12}{as_message(error)}")
                failed.append(name)
            if check == checkup.all_reduce:
                with suppress(OSError):  # The next check is of the folder.
                    (plan.run.path / CONNECTED_FILE).touch()
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}. The remedies are above.")
