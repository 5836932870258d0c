"""Means of the loss, the speed and the costs, over the ranks and over the steps since the last logged row."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import psutil
import torch

from pipeline.loss.losses import Terms
from pipeline.runtime.distributed import World
from pipeline.tracking.metrics_log import Row


class Meter:
    _sums: torch.Tensor
    _steps: int

    def __init__(self, world: World, batch_size: int, total_steps: int) -> None:
        self._world, self._batch_size, self._total_steps = world, batch_size, total_steps
        self._process = psutil.Process()
        self._reset()

    @contextmanager
    def timing(self, pause: Literal["data", "checkpoint"]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._pauses[pause] += time.perf_counter() - start

    def add(self, terms: Terms) -> None:
        self._names = list(terms)
        self._sums = self._sums + torch.stack(list(terms.values()))
        self._steps += 1

    def take_row(self, step: int) -> Row:
        """All ranks call this together. It is where the host waits for the GPU."""
        on_gpu = self._world.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated() if on_gpu else self._process.memory_info().rss
        costs = self._sums.new_tensor([*self._pauses.values(), memory / 1e9]) / self._world.size
        *sums, data_seconds, checkpoint_seconds, memory_gb = self._world.sum(torch.cat([self._sums, costs])).tolist()
        seconds = time.perf_counter() - self._start
        row = {
            "step": step,
            **{name: total / self._steps for name, total in zip(self._names, sums, strict=True)},
            "images_per_second": self._steps * self._batch_size / seconds,
            "data_wait_share": data_seconds / seconds,
            "memory_gb": memory_gb,
            "checkpoint_seconds": checkpoint_seconds,
            "seconds_left": (self._total_steps - step) * seconds / self._steps,
        }
        self._reset()
        return row

    def _reset(self) -> None:
        self._sums = torch.zeros((), device=self._world.device)
        self._steps, self._start = 0, time.perf_counter()
        self._pauses = {"data": 0.0, "checkpoint": 0.0}
