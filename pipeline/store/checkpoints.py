"""torch.distributed.checkpoint folders. Each rank copies its share, then writes it in the background.

`dcp.async_save` pauses training 1.8 times as long (benchmarks/bench_pauses.py).
"""

import logging
import shutil
import time
import warnings
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from pipeline.errors import UserError
from pipeline.filesystem.files import STAGING_PREFIX, file_sha256, flush_to_disk, read_json, require_version, write_json
from pipeline.model.darknet.parts import Origins, by_part
from pipeline.runtime.distributed import World, means_lost_peer
from pipeline.store.model_card import ModelCard, parse_card
from pipeline.store.run_folder import steps_in

logger = logging.getLogger(__name__)

VERSION = 2
_RECORD = "checkpoint.json"

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class _Record(msgspec.Struct):
    version: int
    step: int
    card: dict[str, Any]
    sha256: dict[str, str]  # by file name


class Checkpoint(NamedTuple):
    path: Path
    step: int
    card: ModelCard  # A resumed run takes its network from here and does not design it again.
    origins: Origins | None  # of version 1, whose tensors have other names


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest one that is whole. Hashes are checked before anything in it is unpickled."""
    steps = steps_in(folder)
    for step in reversed(steps):
        path = folder / f"step-{step}"
        try:
            record = read_json(path / _RECORD, _Record, "a checkpoint record")
            whole = all(file_sha256(path / name) == digest for name, digest in record.sha256.items())
        except (UserError, FileNotFoundError):
            whole = False
        if whole and record.step == step:
            require_version(record.version, VERSION, path)
            with suppress(msgspec.ValidationError, LookupError):
                return Checkpoint(path, step, *parse_card(record.card, record.version))
        logger.warning(f"{path} is damaged, and is passed over.")
    if steps:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or delete that folder to start again.")
    return None


def load_checkpoint(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place. Each rank reads everything, so the world may have another size than the writer's."""
    reader = dcp.FileSystemReader(checkpoint.path)
    stored_as = {name: name for name in reader.read_metadata().state_dict_metadata}
    if checkpoint.origins:
        stored_as = by_part(stored_as, checkpoint.origins)
    # The library would pass over a stored key that we do not ask for.
    if unmatched := sorted(tensors.keys() ^ stored_as.keys()):
        raise UserError(
            f"{reader.path} does not fit this model and optimizer: {len(unmatched)} tensors, such as {unmatched[0]}, "
            "are on one side only. Resume with the library versions in the run's config.yaml."
        )
    loaded = {stored_as[name]: tensor for name, tensor in tensors.items()}
    dcp.load(loaded, storage_reader=reader, no_dist=True)
    for name, tensor in tensors.items():  # Two may share a stored one.
        tensor.copy_(loaded[stored_as[name]])


class CheckpointWriter:
    def __init__(self, folder: Path, keep: int, card: ModelCard, world: World) -> None:
        self._folder, self._keep, self._card, self._world = folder, keep, card, world
        self._group = world.new_cpu_group()
        self._copies: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    @property
    def minutes_since_save(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def save(self, step: int, tensors: dict[str, Tensor], from_main: Collection[str] = ()) -> None:
        """Return once the tensors may change again. They are equal on all ranks, but for those named in `from_main`."""
        self.wait()
        on_gpu = self._world.device.type == "cuda"
        for name in self._own_share(tensors, from_main):
            if name not in self._copies:
                self._copies[name] = torch.empty_like(tensors[name], device="cpu", pin_memory=on_gpu)
            self._copies[name].copy_(tensors[name].detach(), non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.synchronize()
        self._writing, self._saved_at = self._thread.submit(self._write, step), time.monotonic()

    def wait(self) -> None:
        """Return once the last checkpoint is on disk, or raise why it is not."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def _own_share(self, tensors: dict[str, Tensor], from_main: Collection[str]) -> list[str]:
        """Largest first, each to the rank that has least so far."""
        loads, own = [0] * self._world.size, []
        for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
            rank = 0 if name in from_main else loads.index(min(loads))
            loads[rank] += tensors[name].nbytes
            own += [name] if rank == self._world.rank else []
        return own

    def _write(self, step: int) -> None:
        draft = self._folder / f"{STAGING_PREFIX}step-{step}"
        try:
            # Copying ahead is for tensors on a GPU, and would wait for the training kernels.
            writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            dcp.save(self._copies, storage_writer=writer, process_group=self._group, no_dist=self._group is None)
            if self._world.is_main:
                self._commit(draft, step)
        except (dcp.CheckpointException, OSError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            if means_lost_peer(cause):
                raise cause from None
            raise UserError(
                f"The checkpoint of step {step} could not be written to {self._folder}: {cause}. Earlier ones are "
                "intact. Check the free space and permissions there, then run the same command to resume."
            ) from None

    def _commit(self, draft: Path, step: int) -> None:
        hashes = {path.name: file_sha256(path) for path in sorted(draft.iterdir())}
        write_json(draft / _RECORD, _Record(VERSION, step, msgspec.to_builtins(self._card), hashes))
        # One at this step or later can only be a damaged one that the resume passed over.
        self._remove([found for found in steps_in(self._folder) if found >= step])
        draft.rename(self._folder / f"step-{step}")
        flush_to_disk(self._folder)
        self._remove(steps_in(self._folder)[: -self._keep])

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            # Renamed first, so that being killed here leaves no half of a checkpoint under its own name.
            shutil.rmtree((self._folder / f"step-{step}").rename(self._folder / f"{STAGING_PREFIX}old-{step}"))
