"""The augmented training images of every step, from any step on, for any lanes of the global batch."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pipeline.config.schema import AugmentConfig, ModelConfig
from pipeline.data.augment import Augmenter, LabelledPicture, Labels
from pipeline.data.crops import random_crop
from pipeline.data.custom_augment import CustomAugmentation
from pipeline.data.decoding import LaneDecoder
from pipeline.data.order import Draw, SampleOrder, generator
from pipeline.data.shard_reader import ShardSet
from pipeline.imaging.images import Picture, Size, load_picture, load_reduced
from pipeline.imaging.tiling import Tiling
from pipeline.imaging.tones import Tones

# A mosaic takes the images this far ahead in its lane, so each is decoded once and seen four times.
# No two gaps are alike, so no two images meet twice.
_MOSAIC_OFFSETS = (0, 1, 4, 6)
_MIXUP_OFFSET = 3

Part = tuple[torch.Tensor, list[Labels]]  # of a batch: the images and the labels of some lanes


@dataclass(frozen=True)
class TrainDataset:
    """Everything that the global batches depend on."""

    shards: ShardSet
    order: SampleOrder
    total_steps: int
    augment: AugmentConfig
    model: ModelConfig
    stride: int  # input sizes are multiples of this

    @cached_property
    def input_sizes(self) -> list[Size]:
        """Smallest first."""
        if not self.augment.multi_scale:
            return [self.model.input_size]
        least, most = self.augment.multi_scale
        return [self._with_longer_side(side) for side in range(least, most + 1, self.stride)]

    def input_size(self, step: int) -> Size:
        if len(sizes := self.input_sizes) == 1:
            return sizes[0]
        return sizes[
            generator(self.order.seed, Draw.SIZE, step // self.augment.multi_scale_every_steps).integers(len(sizes))
        ]

    def parts(self, lanes: range, first_step: int) -> Generator[Part, None, None]:
        """The images and labels of some lanes, step after step."""
        with closing(LaneDecoder(self.shards, self._decode, len(lanes))) as decoder:
            pictures = {lane: decoder.pictures(self.order.windows(lane, first_step)) for lane in lanes}
            if tiling := self._tiling:
                pictures = {lane: self._crops(whole, tiling, lane, first_step) for lane, whole in pictures.items()}
            yield from self._augmented(pictures, first_step)

    @property
    def _tiling(self) -> Tiling | None:
        return Tiling.of(self.model.tile_scale, self.model.tile_overlap)

    def _decode(self, image: bytes) -> Picture:
        tones = Tones.of(self.model.pixel_range, self.model.background)
        if tiling := self._tiling:
            return load_reduced(image, tiling.scaled, tones)
        return load_picture(image, self.input_sizes[-1], self.model.resize, tones)

    def _crops(
        self, pictures: Iterator[LabelledPicture], tiling: Tiling, lane: int, first_step: int
    ) -> Iterator[LabelledPicture]:
        """Cut as soon as an image is decoded, so that what waits for a mosaic is small."""
        for step in itertools.count(first_step):
            rng = generator(self.order.seed, Draw.CROP, step, lane)
            yield random_crop(next(pictures), tiling, self.model.input_size, rng)

    def _augmented(self, pictures: dict[int, Iterator[LabelledPicture]], first_step: int) -> Iterator[Part]:
        augment, seed = self.augment, self.order.seed
        augmenter = Augmenter(augment, self.model.resize)
        custom = CustomAugmentation(augment.custom, len(self.shards.manifest.classes)) if augment.custom else None
        mosaic_steps = augment.mosaic_until * self.total_steps if augment.mosaic else 0
        mosaic_offsets = (*_MOSAIC_OFFSETS, _MIXUP_OFFSET) if augment.mixup else _MOSAIC_OFFSETS
        waiting: dict[int, deque[LabelledPicture]] = {lane: deque() for lane in pictures}
        for step in itertools.count(first_step):
            offsets = mosaic_offsets if step < mosaic_steps else (0,)
            width, height = self.input_size(step)
            images = np.empty((len(pictures), height, width, 3), np.uint8)
            labels = []
            for (lane, decoded), canvas in zip(waiting.items(), images, strict=True):
                decoded.extend(itertools.islice(pictures[lane], max(0, max(offsets) + 1 - len(decoded))))
                sources = [decoded[offset] for offset in offsets]
                drawn = augmenter.draw(canvas, sources, generator(seed, Draw.AUGMENT, step, lane))
                if custom:
                    drawn = custom.apply(canvas, drawn, generator(seed, Draw.CUSTOM_AUGMENT, step, lane))
                labels.append(drawn)
                decoded.popleft()
            yield torch.from_numpy(images), labels

    def _with_longer_side(self, side: int) -> Size:
        size = self.model.input_size
        width, height = (max(1, round(length * side / max(size) / self.stride)) * self.stride for length in size)
        return width, height
