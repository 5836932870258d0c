"""Means of the loss and the speed over the steps since the last logged row."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.loss.losses import Terms
from pipeline.runtime.distributed import World
from pipeline.tracking.metrics_log import Row


class Meter:
    _sums: torch.Tensor
    _steps: int

    def __init__(self, world: World, batch_size: int, total_steps: int) -> None:
        self._world, self._batch_size, self._total_steps = world, batch_size, total_steps
        self._reset()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - start

    def add(self, terms: Terms) -> None:
        self._names = list(terms)
        self._sums = self._sums + torch.stack(list(terms.values()))
        self._steps += 1

    def take_row(self, step: int) -> Row:
        """All ranks call this together. It is where the host waits for the GPU."""
        waited = self._sums.new_tensor([self._data_seconds / self._world.size])
        *sums, data_seconds = self._world.sum(torch.cat([self._sums, waited])).tolist()
        seconds = time.perf_counter() - self._start
        row = {
            "step": step,
            **{name: total / self._steps for name, total in zip(self._names, sums, strict=True)},
            "images_per_second": self._steps * self._batch_size / seconds,
            "data_wait_share": data_seconds / seconds,
            "seconds_left": (self._total_steps - step) * seconds / self._steps,
        }
        self._reset()
        return row

    def _reset(self) -> None:
        self._sums = torch.zeros((), device=self._world.device)
        self._steps, self._data_seconds, self._start = 0, 0.0, time.perf_counter()
