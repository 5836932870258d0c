"""The training loop. It receives its objects and builds none."""

import threading
from collections.abc import Iterator

from pipeline.data.batch import Batch
from pipeline.errors import UserError
from pipeline.runtime.watchdog import Watchdog
from pipeline.store.checkpoints import CheckpointWriter
from pipeline.training.recorder import Recorder
from pipeline.training.step import Stepper
from pipeline.training.throughput import Meter

MAX_SKIPPED_STEPS = 8
_DEFAULT_MODELS, _LEAST_DEFAULT_STEPS = 5, 100  # how many a run publishes, and how close together


def train_loop(
    stepper: Stepper,
    batches: Iterator[Batch],
    first_step: int,
    meter: Meter,
    checkpoints: CheckpointWriter,
    recorder: Recorder | None,
    stop_requested: threading.Event,
    watchdog: Watchdog,
) -> int:
    """Train until the last step or a stop request, and return the number of steps done. Only rank 0 has a recorder."""
    config, state, schedule = stepper.config, stepper.state, stepper.schedule
    publish_every = config.eval.every_steps
    if publish_every is None:
        publish_every = max(_LEAST_DEFAULT_STEPS, -(-schedule.total_steps // _DEFAULT_MODELS))
    step, stopping = first_step, False
    while step < schedule.total_steps and not stopping:
        with meter.timing("data"):
            batch = next(batches)
        meter.add(stepper(batch, step))
        step += 1
        watchdog.step_done(step)

        # Signals and clocks differ by rank, so the ranks vote.
        stopping, overdue = stepper.world.any(
            stop_requested.is_set(), checkpoints.minutes_since_save >= config.checkpoint.every_minutes
        )
        logs, publishes, saves = (
            step == schedule.total_steps or (every > 0 and step % every == 0)
            for every in (config.tracking.every_steps, publish_every, config.checkpoint.every_steps)
        )
        saves = saves or overdue or stopping
        row = meter.take_row(step) | state.rates() | {"epoch": step / schedule.steps_per_epoch} if logs else None
        if recorder:
            recorder.record(step, batch, row)
        checkpoints.raise_if_failed()
        if not (logs or publishes or saves) or not _is_sound(stepper, step, check_weights=publishes or saves):
            continue

        with meter.timing("checkpoint"):
            # The model and the rows go first: a checkpoint tells a resumed run that all before it is done.
            if recorder and publishes:
                recorder.publish(step, state.average.weights)
            if recorder and saves:
                recorder.metrics.flush_to_disk()
            if saves:
                checkpoints.save(step, state.tensors(), from_main=state.statistics_names())
    checkpoints.wait()
    return step


def _is_sound(stepper: Stepper, step: int, check_weights: bool) -> bool:
    """Whether the state may be saved. One skipped step is a bad batch, or fp16 finding its scale. More is the end."""
    skipped, is_last = int(stepper.state.skipped_in_a_row), step == stepper.schedule.total_steps
    if skipped >= (2 if is_last else MAX_SKIPPED_STEPS):
        cause = f"the {skipped} steps up to step {step} had non-finite gradients"
    elif check_weights and stepper.world.any(not stepper.state.has_finite_weights())[0]:
        cause = f"the weights are not finite at step {step}"
    else:
        return is_last or not skipped
    raise UserError(
        f"Training diverged: {cause}. Start a new run with a lower optimizer.lr or a longer schedule.warmup_steps."
    )
