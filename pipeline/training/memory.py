"""Fitting a rank's share of the batch into memory."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.config.schema import TrainConfig
from pipeline.data.batch import Batch, blank_batch
from pipeline.errors import UserError
from pipeline.loss.losses import GlobalCounts, Loss
from pipeline.model.network import Network, run_network
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.training.ddp import synchronises_batch_norm
from pipeline.training.setup import own_lanes

logger = logging.getLogger(__name__)

_SPARE_SHARE = 0.1  # of the free memory, for batches that wait, crowded images and fragmentation


def count_passes(plan: Plan, world: World, network: Network, loss: Loss, dtype: torch.dtype) -> int:
    """Into how many micro-batches this rank splits a step. All ranks call this together."""
    train = plan.config.train
    largest_share = math.ceil(train.global_batch / world.size)
    images = train.micro_batch_size or largest_share

    def fitting() -> int:
        fit, size = images, plan.dataset.input_sizes[-1]
        while fit > 1 and not _fits(network, loss, blank_batch(fit, size, world.device), dtype):
            fit = math.ceil(fit / 2)
        torch.cuda.empty_cache()
        return fit

    # Tried ahead, since a rank that ran out within a step would leave the others waiting for its gradients.
    if world.device.type == "cuda" and not train.micro_batch_size:
        images = min(world.on_each(fitting))
        if images < largest_share and world.is_main:
            logger.info(f"{largest_share} images do not fit on a GPU, so each step takes them {images} at a time.")
    if synchronises_batch_norm(train, world):  # The ranks meet in every pass, so they need equally many.
        return min(math.ceil(largest_share / images), train.global_batch // world.size)
    return math.ceil(len(own_lanes(train, world)) / images)


def _fits(network: Network, loss: Loss, batch: Batch, dtype: torch.dtype) -> bool:
    """In eval mode, where BatchNorm neither changes its statistics nor talks to other ranks."""
    device, parameters = batch.images.device, [weight for weight in network.parameters() if weight.requires_grad]
    try:
        torch.cuda.empty_cache()
        _spare = torch.empty(int(_SPARE_SHARE * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device=device)
        decoder = network.decoder(batch.size, device)
        counts = GlobalCounts(len(batch.images), loss.count(batch.targets, decoder))
        terms = loss(run_network(network.eval(), batch.images, dtype), batch.targets, decoder, counts)
        torch.autograd.grad(terms["loss"], parameters, allow_unused=True)
        return True
    except torch.OutOfMemoryError:
        return False
    finally:
        network.train()


@contextmanager
def explaining_short_memory(train: TrainConfig, world: World) -> Iterator[None]:
    """For when it runs out all the same."""
    images = len(own_lanes(train, world)[: train.micro_batch_size])
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UserError(
            f"{world.device} ran out of memory with up to {images} images at a time. "
            f"Set train.micro_batch_size={max(1, images // 2)}, which keeps the batch, or lower model.size."
        ) from None
