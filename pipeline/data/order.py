"""Which image is where, as a pure function of the seed and the position.

An epoch is a shuffled list of blocks of consecutive samples. That list is cut into one lane for each position in
the global batch, and each lane is shuffled again within windows of two blocks. Step N takes the Nth image of every
lane. Ranks and loader workers only divide the lanes among themselves, so their number changes nothing.
"""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


class Draw(enum.IntEnum):
    """Keeps the random streams apart."""

    BLOCKS = 1
    WINDOW = 2
    AUGMENT = 3
    SIZE = 4
    CROP = 5
    CUSTOM_AUGMENT = 6


def generator(seed: int, draw: Draw, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, draw, *position])


def share(items: range, index: int, parts: int) -> range:
    """The part of `items` that one of several ranks or workers owns. Sizes differ by one at most."""
    return items[index * len(items) // parts : (index + 1) * len(items) // parts]


@dataclass(frozen=True)
class Window:
    stored: list[int]  # samples in the order in which they are read
    served: list[int]  # positions in `stored`, in the order in which they are trained on

    def runs(self) -> Iterator[tuple[int, int]]:
        """`stored` as (first, count) stretches of consecutive samples."""
        for _, stretch in itertools.groupby(enumerate(self.stored), lambda pair: pair[1] - pair[0]):
            samples = [sample for _, sample in stretch]
            yield samples[0], len(samples)


@dataclass(frozen=True)
class SampleOrder:
    images: int
    batch_size: int
    seed: int
    run_length: int = 16

    @property
    def steps_per_epoch(self) -> int:
        return max(1, self.images // self.batch_size)

    @property
    def remainder(self) -> int:
        """Images that sit out an epoch because they do not fill a batch."""
        return max(0, self.images - self.steps_per_epoch * self.batch_size)

    @property
    def block(self) -> int:
        # A small dataset needs short blocks to mix well.
        return max(1, min(self.run_length, self.images // 64))

    def windows(self, lane: int, first_step: int) -> Iterator[Window]:
        """One lane from `first_step` on, through every later epoch. Steps count from 0."""
        length = 2 * self.block
        first_epoch, position = divmod(first_step, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            for start in range(position - position % length, self.steps_per_epoch, length):
                in_lane = np.arange(start, min(start + length, self.steps_per_epoch))
                stored = self._samples(epoch, lane * self.steps_per_epoch + in_lane)
                served = generator(self.seed, Draw.WINDOW, epoch, lane, start).permutation(len(stored))
                yield Window(stored.tolist(), served[max(0, position - start) :].tolist())
            position = 0

    def _samples(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        used = self.images - self.remainder
        blocks, within = np.divmod(positions % used, self.block)  # A dataset smaller than a batch wraps round.
        # The rotation gives each epoch the next remainder in turn, and new block boundaries.
        rotation = epoch * max(1, self.remainder)
        return (
            rotation + _block_order(self.seed, epoch, used // self.block)[blocks] * self.block + within
        ) % self.images


@lru_cache(maxsize=4)
def _block_order(seed: int, epoch: int, whole_blocks: int) -> np.ndarray:
    """A short block at the end stays there."""
    return np.append(generator(seed, Draw.BLOCKS, epoch).permutation(whole_blocks), whole_blocks)
