"""A rank's dataloader: worker processes make parts of each batch, which are joined on the rank's device."""

import itertools
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pipeline.data.batch import Batch, pad_targets
from pipeline.data.dataset import Part, TrainDataset
from pipeline.data.order import share
from pipeline.errors import UserError
from pipeline.runtime.contract import STOP_SIGNALS


@contextmanager
def create_loader(
    dataset: TrainDataset, lanes: range, first_step: int, workers: int, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """Start the dataloader for a rank's lanes. Each worker makes the images of its own lanes in every batch."""
    workers = min(workers, len(lanes))
    cv2.setNumThreads(0)  # Its threads would compete with torch's and with the other workers.
    loader: DataLoader = DataLoader(
        _WorkerParts(dataset, lanes, first_step),
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        prefetch_factor=8 if workers else None,
        multiprocessing_context="fork" if workers else None,  # so that a rank knows of its workers' outages
        worker_init_fn=_ignore_stop_signals,
    )
    parts = iter(loader)
    try:
        yield (_joined([next(parts) for _ in range(max(1, workers))], device) for _ in itertools.count())
    finally:
        if workers:
            parts._shutdown_workers()  # type: ignore[attr-defined]  # They ignore the signal that exit would send.


@dataclass
class _WorkerParts(IterableDataset):
    dataset: TrainDataset
    lanes: range
    first_step: int

    def __iter__(self) -> Iterator[Part | Exception]:
        worker = get_worker_info()
        lanes = share(self.lanes, worker.id, worker.num_workers) if worker else self.lanes
        try:
            yield from self.dataset.parts(lanes, self.first_step)
        except (UserError, OSError) as error:
            # Raised in a worker, it would arrive wrapped in a traceback.
            yield from itertools.repeat(error)


def _joined(parts: list[Any], device: torch.device) -> Batch:
    for part in parts:
        if isinstance(part, Exception):
            raise part
    moved = [images.to(device, non_blocking=True) for images, _ in parts]
    images = torch.cat(moved) if len(moved) > 1 else moved[0]
    return Batch(images, pad_targets([labels for _, part_labels in parts for labels in part_labels], device))


def _unchanged(part: Any) -> Any:
    return part


def _ignore_stop_signals(_worker: int) -> None:
    """A stop signal reaches the whole process group, and the trainer needs batches until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
