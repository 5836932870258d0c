"""`train.minutes`: time some trial steps, and choose how many fit. A fixed count lets the run resume exactly."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator

from pipeline.config.schema import with_values
from pipeline.data.batch import Batch
from pipeline.model.shapes import largest_stride
from pipeline.planning.choices import Choice
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.training.setup import create_rank_loader
from pipeline.training.trainer import Trainer

_UNTIMED_STEPS = 3  # These also compile, allocate and fill the loader.
_TRIAL_SHARE, _LONGEST_TRIAL_SECONDS = 0.03, 60
_LEAST_TIMED_STEPS = 4
TRIAL_RUN_STEPS = 10**9


def steps_for_budget(plan: Plan, world: World, heartbeat: Callable[[int], None]) -> Choice:
    """All ranks call this together. The trial counts toward the budget, and what it learned is thrown away."""
    start, budget = time.monotonic(), 60 * (plan.config.train.minutes or 0)
    trial = trial_plan(plan)
    frozen = trial.config.frozen_share
    shares = {step: share for step, share in ((0, frozen), (TRIAL_RUN_STEPS - 1, 1 - frozen)) if share}
    trial_seconds, seconds = min(_TRIAL_SHARE * budget, _LONGEST_TRIAL_SECONDS) / len(shares), 0.0
    with create_rank_loader(trial, world, 0) as batches:
        trainer = Trainer(trial, world)
        set_up = time.monotonic() - start
        for step, share in shares.items():  # A step on a frozen backbone is cheaper.
            seconds += share * step_seconds(trainer, batches, step, trial_seconds, heartbeat)
    steps = max(1, round((budget - (time.monotonic() - start) - set_up) / seconds))
    return world.on_main(lambda: Choice(steps, f"a step takes {seconds:.2f} s, and train.minutes is {budget / 60:g}"))


def step_seconds(
    trainer: Trainer, batches: Iterator[Batch], step: int, limit: float, heartbeat: Callable[[int], None]
) -> float:
    durations: list[float] = []
    while True:
        before = time.monotonic()
        trainer.train_step(next(batches), step)["loss"].item()
        heartbeat(0)
        durations.append(time.monotonic() - before)
        timed = sorted(durations[_UNTIMED_STEPS:])
        if len(timed) >= _LEAST_TIMED_STEPS and trainer.world.any(sum(timed) >= limit)[0]:
            return statistics.fmean(timed[: len(timed) - len(timed) // 10])  # A rare stall says little of the rest.


def trial_plan(plan: Plan) -> Plan:
    """The same steps of a very long run, and at the one size that costs what the range does on average."""
    values: dict[str, object] = {"train.steps": TRIAL_RUN_STEPS}
    if scales := plan.config.augment.multi_scale:
        stride = largest_stride(plan.card.architecture)
        mean_area = statistics.fmean(side**2 for side in range(scales[0], scales[1] + 1, stride))
        values["augment.multi_scale"] = [round(mean_area**0.5 / stride) * stride] * 2
    return dataclasses.replace(plan, config=with_values(plan.config, values))
