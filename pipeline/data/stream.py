"""The endless stream of augmented batches, from any step on, for any share of the global batch."""

import itertools
import signal
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from pipeline.config.schema import Config
from pipeline.data.augment import Augmenter, LabelledPicture, Labels
from pipeline.data.batch import Batch, pad_targets
from pipeline.data.crops import random_crop
from pipeline.data.order import Draw, SampleOrder, Window, generator, share
from pipeline.data.records import training_boxes
from pipeline.data.shard_reader import Sample, ShardSet
from pipeline.errors import UserError
from pipeline.images import Size, load_picture, load_reduced
from pipeline.tiling import Tiling

# A mosaic takes the images this far ahead in its lane, so each is decoded once and seen four times.
# No two gaps are alike, so no two images meet twice.
_MOSAIC_OFFSETS = (0, 1, 4, 6)
_MIXUP_OFFSET = 3
_READERS = 8
_KEPT_IMAGES, _KEPT_BYTES = 1000, 256 * 2**20  # A dataset this small is decoded once, as far as the bytes allow.

_Part = tuple[torch.Tensor, list[Labels]]


@dataclass(frozen=True)
class Stream:
    """Everything that the global batches depend on."""

    shards: ShardSet
    config: Config
    stride: int  # input sizes are multiples of this

    @property
    def order(self) -> SampleOrder:
        return SampleOrder(
            len(self.shards), self.config.train.global_batch, self.config.run.seed, self.shards.run_length
        )

    @property
    def total_steps(self) -> int:
        train = self.config.train
        assert train.steps or train.epochs, "the length has not been chosen yet"
        return train.steps or (train.epochs or 0) * self.order.steps_per_epoch

    @property
    def tiling(self) -> Tiling | None:
        return Tiling.of(self.config.model.tile_scale, self.config.model.tile_overlap)

    def input_size(self, step: int) -> Size:
        augment = self.config.augment
        if not augment.multi_scale:
            return self.config.model.input_size
        rng = generator(self.config.run.seed, Draw.SIZE, step // augment.multi_scale_every_steps)
        least, most = (side // self.stride for side in augment.multi_scale)
        return self._with_longer_side(int(rng.integers(least, most, endpoint=True)) * self.stride)

    def parts(self, slots: range, first_step: int) -> Iterator[_Part]:
        """The images and labels of some slots, step after step."""
        # Its threads are daemons, so a stalled read cannot keep the process from exiting.
        with closing(ThreadPool(min(_READERS, len(slots)))) as readers:
            decoder = _Decoder(self, room_bytes=_KEPT_BYTES * (len(self.shards) <= _KEPT_IMAGES))
            lanes = [decoder.pictures(self._windows(slot, first_step, readers)) for slot in slots]
            if tiling := self.tiling:
                lanes = [self._crops(lane, tiling, slot, first_step) for slot, lane in zip(slots, lanes, strict=True)]
            yield from self._augmented(lanes, slots, first_step)

    def _crops(
        self, lane: Iterator[LabelledPicture], tiling: Tiling, slot: int, first_step: int
    ) -> Iterator[LabelledPicture]:
        """Cut as soon as an image is decoded, so that what waits for a mosaic is small."""
        seed, tile = self.config.run.seed, self.config.model.input_size
        for step in itertools.count(first_step):
            yield random_crop(next(lane), tiling, tile, generator(seed, Draw.CROP, step, slot))

    def _augmented(self, lanes: list[Iterator[LabelledPicture]], slots: range, first_step: int) -> Iterator[_Part]:
        augment, seed = self.config.augment, self.config.run.seed
        augmenter = Augmenter(augment, self.config.model.resize)
        mosaic_steps = augment.mosaic_until * self.total_steps if augment.mosaic else 0
        mosaic_offsets = (*_MOSAIC_OFFSETS, _MIXUP_OFFSET) if augment.mixup else _MOSAIC_OFFSETS
        ahead: list[deque[LabelledPicture]] = [deque() for _ in slots]
        for step in itertools.count(first_step):
            offsets = mosaic_offsets if step < mosaic_steps else (0,)
            width, height = self.input_size(step)
            images = np.empty((len(slots), height, width, 3), np.uint8)
            labels = []
            for slot, lane, decoded, canvas in zip(slots, lanes, ahead, images, strict=True):
                decoded.extend(itertools.islice(lane, max(0, max(offsets) + 1 - len(decoded))))
                sources = [decoded[offset] for offset in offsets]
                labels.append(augmenter.draw(canvas, sources, generator(seed, Draw.AUGMENT, step, slot)))
                decoded.popleft()
            yield torch.from_numpy(images), labels

    def _windows(self, slot: int, first_step: int, readers: ThreadPool) -> Iterator[AsyncResult]:
        """A lane's windows, each asked for while the one before is in use. The first is asked for at once."""
        requests = (readers.apply_async(self._read, [window]) for window in self.order.windows(slot, first_step))
        return (request for request, _ in itertools.pairwise(itertools.chain([next(requests)], requests)))

    def _read(self, window: Window) -> deque[tuple[int, Sample]]:
        samples = [sample for first, count in window.runs() for sample in self.shards.read(first, count)]
        return deque((window.stored[position], samples[position]) for position in window.served)

    @property
    def largest_input(self) -> Size:
        scales = self.config.augment.multi_scale
        return self._with_longer_side(scales[1]) if scales else self.config.model.input_size

    def _with_longer_side(self, side: int) -> Size:
        size = self.config.model.input_size
        width, height = (max(1, round(length * side / max(size) / self.stride)) * self.stride for length in size)
        return width, height


@dataclass
class _Decoder:
    stream: Stream
    room_bytes: int
    _kept: dict[int, LabelledPicture] = field(default_factory=dict)

    def pictures(self, windows: Iterator[AsyncResult]) -> Iterator[LabelledPicture]:
        class_of_category = self.stream.shards.manifest.class_of_category
        for request in windows:
            samples = request.get()
            while samples:
                number, sample = samples.popleft()  # Its bytes go once it is decoded.
                yield self._kept.get(number) or self._decode(number, sample, class_of_category)

    def _decode(self, number: int, sample: Sample, class_of_category: dict[int, int]) -> LabelledPicture:
        if tiling := self.stream.tiling:
            picture = load_reduced(sample.image, tiling.scaled)
        else:
            picture = load_picture(sample.image, self.stream.largest_input, self.stream.config.model.resize)
        decoded = LabelledPicture(picture, *training_boxes(sample.labels, class_of_category))
        if picture.pixels.nbytes <= self.room_bytes:
            self._kept[number] = decoded
            self.room_bytes -= picture.pixels.nbytes
        return decoded


@contextmanager
def open_batches(
    stream: Stream, slots: range, first_step: int, workers: int, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """Start the loader for a rank's slots. Each worker makes its own slots of every batch."""
    workers = min(workers, len(slots))
    cv2.setNumThreads(0)  # Its threads would compete with torch's and with the other workers.
    loader: DataLoader = DataLoader(
        _WorkerParts(stream, slots, first_step),
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        prefetch_factor=4 if workers else None,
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
    stream: Stream
    slots: range
    first_step: int

    def __iter__(self) -> Iterator[_Part | UserError]:
        worker = get_worker_info()
        slots = share(self.slots, worker.id, worker.num_workers) if worker else self.slots
        try:
            yield from self.stream.parts(slots, self.first_step)
        except UserError as error:
            # Raised in a worker, it would arrive wrapped in a traceback.
            yield from itertools.repeat(error)


def _joined(parts: list[Any], device: torch.device) -> Batch:
    for part in parts:
        if isinstance(part, UserError):
            raise part
    moved = [images.to(device, non_blocking=True) for images, _ in parts]
    images = torch.cat(moved) if len(moved) > 1 else moved[0]
    return Batch(images, pad_targets([labels for _, part_labels in parts for labels in part_labels], device))


def _unchanged(part: Any) -> Any:
    return part


def _ignore_stop_signals(_worker: int) -> None:
    """A stop signal reaches the whole process group, and the trainer needs batches until it has saved."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
