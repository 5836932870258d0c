"""Waiting for the next batches a little at a time, so that the ranks can stop or save while storage is away."""

import itertools
from collections.abc import Iterator
from multiprocessing.pool import AsyncResult, ThreadPool

import torch

from pipeline.data.batch import Batch

_WAIT_SECONDS = 2


class BatchWait:
    """Nothing is loaded during a step: a custom augmentation seeds the generators that dropout draws from."""

    def __init__(self, batches: Iterator[Batch], device: torch.device) -> None:
        self._batches = batches
        # Its thread is a daemon, so a stalled read cannot keep the process from exiting.
        self._thread = ThreadPool(1, torch.cuda.set_device if device.type == "cuda" else None, [device])
        self._request: AsyncResult[list[Batch]] | None = None

    def are_ready(self, count: int) -> bool:
        """Raises the dataloader's error, if it has one."""
        self._request = self._request or self._thread.apply_async(list, [itertools.islice(self._batches, count)])
        self._request.wait(_WAIT_SECONDS)
        return self._request.ready() and self._request.get() is not None

    def take(self) -> list[Batch]:
        assert self._request
        request, self._request = self._request, None
        return request.get()

    def close(self) -> None:
        self._thread.close()
