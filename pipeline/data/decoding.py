"""The images of a lane, read ahead in threads and decoded as they are needed."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool

from pipeline.data.augment import LabelledPicture
from pipeline.data.order import Window
from pipeline.data.records import training_boxes
from pipeline.data.shard_reader import Sample, ShardSet
from pipeline.imaging.images import Picture

_READERS = 8
_CACHED_IMAGES, _CACHE_BYTES = 1000, 256 * 2**20  # A dataset this small is decoded once, as far as the bytes allow.


class LaneDecoder:
    """One serves all the lanes of a process, which share its threads and its cache."""

    def __init__(self, shards: ShardSet, decode: Callable[[bytes], Picture], lanes: int) -> None:
        self._shards, self._decode = shards, decode
        self._class_of_category = shards.manifest.class_of_category
        # Its threads are daemons, so a stalled read cannot keep the process from exiting.
        self._readers = ThreadPool(min(_READERS, lanes))
        self._cache: dict[int, LabelledPicture] = {}
        self._free_bytes = _CACHE_BYTES if len(shards) <= _CACHED_IMAGES else 0

    def pictures(self, windows: Iterator[Window]) -> Iterator[LabelledPicture]:
        """Each window is read while the one before is in use. The first is asked for at once."""
        requests = (self._readers.apply_async(self._read, [window]) for window in windows)
        return self._decoded(request for request, _ in itertools.pairwise(itertools.chain([next(requests)], requests)))

    def close(self) -> None:
        self._readers.close()

    def _read(self, window: Window) -> deque[tuple[int, Sample]]:
        samples = [sample for first, count in window.runs() for sample in self._shards.read(first, count)]
        return deque((window.stored[position], samples[position]) for position in window.served)

    def _decoded(self, requests: Iterator[AsyncResult]) -> Iterator[LabelledPicture]:
        for request in requests:
            samples = request.get()
            while samples:
                number, sample = samples.popleft()  # Its bytes go once it is decoded.
                yield self._cache.get(number) or self._decode_and_cache(number, sample)

    def _decode_and_cache(self, number: int, sample: Sample) -> LabelledPicture:
        picture = self._decode(sample.image)
        decoded = LabelledPicture(picture, *training_boxes(sample.labels, self._class_of_category))
        if picture.pixels.nbytes <= self._free_bytes:
            self._cache[number] = decoded
            self._free_bytes -= picture.pixels.nbytes
        return decoded
