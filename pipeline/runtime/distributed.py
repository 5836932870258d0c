"""This process among the ranks of a job. A lone process is a world of one, with no process group."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from pipeline.errors import LostPeer, UserError
from pipeline.runtime.contract import RankSettings, own_rank, world_size
from pipeline.runtime.hardware import choose_device

logger = logging.getLogger(__name__)


_LEAST_TIMEOUT = timedelta(minutes=30)  # Rank 0 may be sharding. The watchdog is what times the steps.
_PEER_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited", re.IGNORECASE)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: dist.ProcessGroup | None = None  # gloo, so that agreeing on something never waits for a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.start_sum(tensor)()

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """The sum goes on beside other work, until the function that this gives is called."""
        work = dist.all_reduce(tensor, async_op=True) if self.size > 1 else None

        def finished() -> torch.Tensor:
            if work:
                work.wait()
            return tensor

        return finished

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has it set."""
        votes = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(votes, group=self.control)
        return votes.bool().tolist()

    def on_main[Result](self, work: Callable[[], Result]) -> Result:
        """Do something once, on rank 0. Every rank gets its result, or its refusal."""
        outcome = [_outcome(work) if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(outcome, group=self.control)
        return _results(outcome)[0]

    def on_each[Result](self, work: Callable[[], Result]) -> list[Result]:
        """Do something on every rank. Every rank gets all the results, or the first refusal."""
        outcomes = [_outcome(work)] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, outcomes[0], group=self.control)
        return _results(outcomes)

    def new_cpu_group(self) -> dist.ProcessGroup | None:
        """For a background thread, whose collectives must not interleave with the main thread's."""
        return _gloo_group(_LEAST_TIMEOUT) if self.size > 1 else None


def _outcome(work: Callable[[], object]) -> Any:
    try:
        return work()
    except (UserError, OSError) as error:
        return error


def _results(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def _gloo_group(timeout: timedelta) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


def means_lost_peer(error: BaseException) -> bool:
    """torch has no class of exception for it."""
    return isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)) is not None


@contextmanager
def join_world(device_name: str, timeout: timedelta = _LEAST_TIMEOUT) -> Iterator[World]:
    """Join the job that torchrun describes in the environment."""
    rank, size = own_rank(), world_size()
    if device_name == "auto" and RankSettings.current().has_gpu:
        device_name = "cuda"
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", "0")))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    init_method, timeout = "env://", max(timeout, _LEAST_TIMEOUT)
    if folder := RankSettings.current().store_dir:
        # The agents agree on a new port for each attempt. So a restart never reads the addresses of dead workers.
        init_method = f"file://{folder}/workers-{os.environ['MASTER_PORT']}"
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", init_method, timeout, size, rank)
        world = World(device, rank, size, _gloo_group(timeout))
        logger.debug(f"Joined a job of {size} ranks, on {device}.")
        yield world
        dist.barrier(world.control)
    except RuntimeError as error:
        if means_lost_peer(error):
            raise LostPeer(str(error).splitlines()[0]) from None
        raise
    dist.destroy_process_group()
