"""What the user sees of training: a bar in a terminal or a notebook, and plain lines in a log."""

import logging
import time
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pipeline.runtime.terminal import console, shows_bars
from pipeline.store.results import as_text
from pipeline.tracking.metrics_log import Row

logger = logging.getLogger(__name__)

_UNTIMED_STEPS, _TIMED_SECONDS = 2, 3  # The first steps also compile and allocate.


class ProgressDisplay:
    def __init__(self, first_step: int, total_steps: int, steps_per_epoch: int) -> None:
        self._total_steps, self._steps_per_epoch = total_steps, steps_per_epoch
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[row]}")
        self._bar = Progress(*columns, console=console(), refresh_per_second=2, disable=not shows_bars())
        self._task = self._bar.add_task(self._epoch(first_step + 1), total=total_steps, completed=first_step, row="")
        self._ap = ""
        self._timed_from = first_step + _UNTIMED_STEPS
        self._timed_since: float | None = None
        self._bar.start()

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step, description=self._epoch(step))
        if step == self._timed_from:
            self._timed_since = time.monotonic()
        elif self._timed_since and (seconds := time.monotonic() - self._timed_since) >= _TIMED_SECONDS:
            left = (self._total_steps - step) * seconds / (step - self._timed_from)
            logger.info(f"At this speed, training ends in about {timedelta(seconds=round(left))}.")
            self._timed_since = None

    def show(self, row: Row) -> None:
        left = timedelta(seconds=round(row["seconds_left"]))
        figures = f"loss {row['loss']:.3f}  lr {row['lr']:.1e}  {row['images_per_second']:.1f} images/s  {left} left"
        figures += self._ap
        if self._bar.disable:
            logger.info(f"step {row['step']}/{self._total_steps}  {self._epoch(int(row['step']))}  {figures}")
        self._bar.update(self._task, row=figures)

    def show_ap(self, step: int, ap: float | None) -> None:
        self._ap = f"  AP {as_text(ap)} at step {step}"

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _epoch(self, step: int) -> str:
        current, last = (-(-count // self._steps_per_epoch) for count in (step, self._total_steps))
        return f"epoch {current}/{last}"
