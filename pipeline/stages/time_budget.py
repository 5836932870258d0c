"""`train.minutes`: time some trial steps, and choose how many fit. A fixed count lets the run resume exactly."""

import dataclasses
import io
import itertools
import statistics
import time
from contextlib import closing, redirect_stdout

from pipeline.config.schema import with_values
from pipeline.model.shapes import largest_stride
from pipeline.runtime.distributed import World
from pipeline.runtime.watchdog import Watchdog
from pipeline.stages.assembly import build_stepper, open_loader
from pipeline.stages.choices import Choice
from pipeline.stages.plan import Plan

_UNTIMED_STEPS = 3  # These also compile, allocate and fill the loader.
_TRIAL_SHARE, _LONGEST_TRIAL_SECONDS = 0.03, 60
_LEAST_TIMED_STEPS = 4


def steps_for_budget(plan: Plan, world: World) -> Choice:
    """All ranks call this together. The trial counts toward the budget, and what it learned is thrown away."""
    start, budget = time.monotonic(), 60 * (plan.config.train.minutes or 0)
    trial = _trial_plan(plan)
    durations: list[float] = []
    with open_loader(trial, world, 0) as batches, redirect_stdout(io.StringIO()):
        stepper = build_stepper(trial, world)
        set_up = time.monotonic() - start
        with closing(Watchdog(plan.config.run.timeout_seconds, 0)) as watchdog:
            for step in itertools.count():
                before = time.monotonic()
                stepper(next(batches), step)["loss"].item()
                watchdog.step_done(0)
                durations.append(time.monotonic() - before)
                timed = durations[_UNTIMED_STEPS:]
                enough = sum(timed) >= min(_TRIAL_SHARE * budget, _LONGEST_TRIAL_SECONDS)
                if len(timed) >= _LEAST_TIMED_STEPS and world.any(enough)[0]:
                    break
    seconds = statistics.fmean(sorted(timed)[: len(timed) - len(timed) // 10])  # A rare stall says little of the rest.
    steps = max(1, round((budget - (time.monotonic() - start) - set_up) / seconds))
    return world.on_main(lambda: Choice(steps, f"a step takes {seconds:.2f} s, and train.minutes is {budget / 60:g}"))


def _trial_plan(plan: Plan) -> Plan:
    """The same steps at the start of a very long run, and at the one size that costs what the range does on average."""
    values: dict[str, object] = {"train.steps": 10**9}
    if scales := plan.config.augment.multi_scale:
        stride = largest_stride(plan.card.architecture)
        mean_area = statistics.fmean(side**2 for side in range(scales[0], scales[1] + 1, stride))
        values["augment.multi_scale"] = [round(mean_area**0.5 / stride) * stride] * 2
    return dataclasses.replace(plan, config=with_values(plan.config, values))
