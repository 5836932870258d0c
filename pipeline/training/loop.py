"""The training loop. It receives its objects and builds none."""

import threading
from collections.abc import Iterator

from pipeline.data.batch import Batch
from pipeline.errors import UserError
from pipeline.store.checkpoints import CheckpointWriter
from pipeline.training.recorder import Recorder
from pipeline.training.step import Stepper
from pipeline.training.throughput import Meter

MAX_SKIPPED_STEPS = 8


def train_loop(
    stepper: Stepper,
    batches: Iterator[Batch],
    first_step: int,
    meter: Meter,
    checkpoints: CheckpointWriter,
    recorder: Recorder | None,
    stop_requested: threading.Event,
) -> int:
    """Train until the last step or a stop request, and return the number of steps done. Only rank 0 has a recorder."""
    config, state, schedule = stepper.config, stepper.state, stepper.schedule
    step, stopping = first_step, False
    while step < schedule.total_steps and not stopping:
        with meter.waiting_for_data():
            batch = next(batches)
        meter.add(stepper(batch, step))
        step += 1

        stopping = stepper.world.any(stop_requested.is_set())
        logs, publishes, saves = (
            step == schedule.total_steps or (every > 0 and step % every == 0)
            for every in (config.tracking.every_steps, config.eval.every_steps, config.checkpoint.every_steps)
        )
        if recorder:
            recorder.progress.advance(step)
        if logs:
            rates = {group["name"]: group["lr"] for group in state.optimizer.param_groups}
            row = meter.take_row(step) | rates | {"epoch": step / schedule.steps_per_epoch}
            if recorder:
                recorder.log(row)
        if not (logs or publishes or saves or stopping):
            continue

        checkpoints.raise_if_failed()
        # Weights that give non-finite steps must not push a good checkpoint out.
        if _is_diverging(int(state.skipped_in_a_row), step, schedule.total_steps):
            continue
        # The model and the rows go first: a checkpoint tells a resumed run that all before it is done.
        if recorder and publishes:
            recorder.publish(step, state.average.weights)
        if saves or stopping:
            if recorder:
                recorder.metrics.flush_to_disk()
            checkpoints.save(step, state.tensors(), from_main=state.statistics_names())
    checkpoints.wait()
    return step


def _is_diverging(skipped_in_a_row: int, step: int, total_steps: int) -> bool:
    """One skipped step is a bad batch, or fp16 finding its scale. More may be the end."""
    if skipped_in_a_row >= (2 if step == total_steps else MAX_SKIPPED_STEPS):
        raise UserError(
            f"Training diverged: the {skipped_in_a_row} steps up to step {step} had non-finite gradients. "
            "Start a new run with a lower optimizer.lr or a longer schedule.warmup_steps."
        )
    return skipped_in_a_row > 0 and step < total_steps
