"""A rank's network and dataloader, made from the plan."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from pipeline.config.schema import DataConfig, TrainConfig
from pipeline.data.batch import Batch
from pipeline.data.loader import create_loader
from pipeline.data.order import share
from pipeline.model.external_backbone import ExternalBackbone
from pipeline.model.network import Network
from pipeline.planning.initial_weights import initialise
from pipeline.planning.plan import Plan
from pipeline.runtime.contract import RankSettings
from pipeline.runtime.distributed import World
from pipeline.runtime.parallel import usable_cores
from pipeline.training.ddp import synchronise_batch_norm, synchronises_batch_norm
from pipeline.training.depthwise import use_fast_depthwise

_MAX_DEFAULT_WORKERS = 8


def create_network(plan: Plan, world: World, dtype: torch.dtype, is_new: bool) -> tuple[Network, str]:
    """The network, and where its weights came from. A resumed run's are left to its checkpoint."""
    config, card = plan.config, plan.card
    torch.manual_seed(config.run.seed)
    torch.backends.cudnn.deterministic = True
    network = Network(card.architecture, card.size)
    # Rank 0 alone reads or downloads the weights, and DDP hands them round.
    origin = world.on_main(lambda: initialise(network, config.model, card.classes)) if is_new else ""
    if synchronises_batch_norm(config.train, world):
        synchronise_batch_norm(network, world)
    _freeze(network, config.train, config.model.starts_trained)
    if world.device.type == "cpu" and dtype == torch.bfloat16:
        use_fast_depthwise(network)
    network.train().to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network, origin


def _freeze(network: Network, train: TrainConfig, starts_trained: bool) -> None:
    if isinstance(network.backbone, ExternalBackbone):
        network.backbone.freeze_unused()
    if train.freeze_batch_norm:
        network.freeze_batch_norm()
    if train.freeze_backbone:
        network.freeze([network.backbone])
    elif train.freeze_stride and starts_trained:
        network.freeze(network.backbone.modules_up_to(train.freeze_stride))


def own_lanes(train: TrainConfig, world: World) -> range:
    """The positions in the global batch that this rank trains on."""
    return share(range(train.global_batch), world.rank, world.size)


def create_rank_loader(plan: Plan, world: World, first_step: int) -> AbstractContextManager[Iterator[Batch]]:
    lanes, workers = own_lanes(plan.config.train, world), _loader_workers(plan.config.data, world)
    return create_loader(plan.dataset, lanes, first_step, workers, world.device)


def _loader_workers(data: DataConfig, world: World) -> int:
    if data.workers is not None:
        return data.workers
    if world.device.type == "cpu":
        return 0  # The step wants every core, and loading is a small part of it.
    cores = RankSettings.current().cores or usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(cores - 1, _MAX_DEFAULT_WORKERS))
