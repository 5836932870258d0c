"""This process among the ranks of a job. A lone process is a world of one, with no process group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from pipeline.errors import UserError
from pipeline.runtime.hardware import choose_device

Result = TypeVar("Result")

# A launcher of local nodes names a folder here, so that ranks meet through a file and no port is opened to others.
STORE_VARIABLE = "YOLOV3_STORE_DIR"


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
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        votes = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(votes, group=self.control)
        return bool(votes)

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Do something once, on rank 0. Every rank gets its result, or its refusal."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except (UserError, OSError) as error:
                outcome = [error]
        if self.size > 1:
            dist.broadcast_object_list(outcome, group=self.control)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def new_cpu_group(self) -> dist.ProcessGroup | None:
        """For a background thread, whose collectives must not interleave with the main thread's."""
        return _gloo_group() if self.size > 1 else None


def _gloo_group() -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo"))


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    """Join the job that torchrun describes in the environment. Only rank 0 keeps its standard output."""
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", "0")))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    init_method = "env://"
    if folder := os.environ.get(STORE_VARIABLE):
        # A file for each attempt, so that a restart never reads the addresses of dead workers.
        init_method = f"file://{folder}/workers-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", init_method, rank=rank, world_size=size)
    world = World(device, rank, size, _gloo_group())
    if world.is_main:
        yield world
    else:
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            yield world
    dist.barrier(world.control)
    dist.destroy_process_group()
