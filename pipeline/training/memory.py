"""Running out of memory, as a message that names the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.config.schema import TrainConfig
from pipeline.errors import UserError
from pipeline.runtime.distributed import World
from pipeline.training.setup import own_lanes


@contextmanager
def explaining_short_memory(train: TrainConfig, world: World) -> Iterator[None]:
    images = len(own_lanes(train, world)[: train.micro_batch_size])
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UserError(
            f"{world.device} ran out of memory with {images} images at a time. "
            f"Set train.micro_batch_size={max(1, images // 2)}, which keeps the batch, or lower model.size."
        ) from None
