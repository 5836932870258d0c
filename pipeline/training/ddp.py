"""Wrapping the network for data-parallel training."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.config.schema import TrainConfig
from pipeline.data.batch import blank_batch
from pipeline.errors import UserError
from pipeline.imaging.images import Size
from pipeline.model.network import Network, run_network
from pipeline.runtime.distributed import World

_LEAST_IMAGES_FOR_BATCH_NORM = 8  # Its error climbs fast below this (Wu and He, arXiv 1803.08494).


def wrap_ddp(network: nn.Module, world: World, size: Size) -> nn.Module:
    """Give every rank the weights of rank 0, and return the module whose backward pass averages the gradients."""
    if world.size == 1:
        return network
    for buffer in network.buffers():
        torch.distributed.broadcast(buffer, src=0)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # The option's new name is not in 2.11.
        model = DistributedDataParallel(network, broadcast_buffers=False, gradient_as_bucket_view=True)
    if world.size > 2:
        _settle_buckets(model, world, size)
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def gradient_sync(model: nn.Module, enabled: bool) -> AbstractContextManager:
    """Ranks exchange gradients once a step, in the last micro-batch."""
    return nullcontext() if enabled or not isinstance(model, DistributedDataParallel) else model.no_sync()


def synchronises_batch_norm(train: TrainConfig, world: World) -> bool:
    if train.sync_batch_norm is not None:
        return train.sync_batch_norm
    images = min(train.global_batch // world.size, train.micro_batch_size or train.global_batch)
    return world.device.type == "cuda" and world.size > 1 and images < _LEAST_IMAGES_FOR_BATCH_NORM


def synchronise_batch_norm(network: Network, world: World) -> None:
    from timm.layers import convert_sync_batchnorm  # torch's would drop the activations inside timm's BatchNorm.

    if world.device.type != "cuda":
        raise UserError("train.sync_batch_norm=true works on CUDA only. Set it to false for the CPU.")
    convert_sync_batchnorm(network)


def _settle_buckets(model: DistributedDataParallel, world: World, size: Size) -> None:
    """DDP regroups gradients after its first pass, which reorders sums over three or more ranks.

    A blank pass gets that done, so that the first step after a resume adds up as it did in the unbroken run.
    """
    run_network(model.eval(), blank_batch(1, size, world.device).images, torch.float32).sum().backward()
    model.train().zero_grad()
