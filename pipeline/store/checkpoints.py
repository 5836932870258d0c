"""Sharded checkpoints. Each rank copies its share, then writes it in the background as safetensors files.

torch's `dcp.async_save` pauses training 1.8 times as long (benchmarks/bench_pauses.py), and its format is a pickle.
"""

import dataclasses
import hashlib
import logging
import time
import uuid
from collections.abc import Collection, Iterator
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import file_sha256, flush_to_disk, read_json, require_version, write_json
from pipeline.filesystem.folders import draft_of, move_folder, remove_folder
from pipeline.filesystem.outages import OUTAGE_MINUTES, is_passing, riding_out
from pipeline.model.darknet.parts import Origins, by_part
from pipeline.runtime.distributed import World
from pipeline.store.dcp_reader import read_dcp
from pipeline.store.model_card import SUFFIX, ModelCard, parse_card
from pipeline.store.run_folder import CHECKPOINT_RECORD, NO_CHECKPOINT_YET, steps_in

logger = logging.getLogger(__name__)

VERSION = 2
_FILE_BYTES = 32 * 2**20  # A file is put together in memory, and holds the training thread up meanwhile.


class _Record(msgspec.Struct):
    version: int
    step: int
    card: dict[str, Any]
    sha256: dict[str, str]  # by file name


class Checkpoint(NamedTuple):
    path: Place
    step: int
    card: ModelCard  # A resumed run takes its network from here and does not design it again.
    origins: Origins | None  # of version 1, whose tensors have other names and another format
    files: list[str]


def newest_checkpoint(folder: Place) -> Checkpoint | None:
    """The newest one that is whole."""
    steps = steps_in(folder)
    for step in reversed(steps):
        path = folder / f"step-{step}"
        try:
            record = _read_record(path)
            whole = all(file_sha256(path / name) == digest for name, digest in record.sha256.items())
        except (UserError, FileNotFoundError):
            whole = False
        if whole and record.step == step:
            require_version(record.version, VERSION, path)
            with suppress(msgspec.ValidationError, LookupError):
                return Checkpoint(path, step, *parse_card(record.card, record.version), list(record.sha256))
        logger.warning(f"{path} is damaged, and is passed over.")
    if steps:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or choose another run.dir.")
    return None


def load_checkpoint(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place. Each rank reads everything, so the world may have another size than the writer's."""
    if checkpoint.origins:
        stored = by_part(read_dcp(checkpoint.path), checkpoint.origins)
    else:
        files = (safetensors.torch.load((checkpoint.path / name).read_bytes()) for name in checkpoint.files)
        stored = {name: tensor for file in files for name, tensor in file.items()}
    wanted, found = ({(name, tensor.shape) for name, tensor in side.items()} for side in (tensors, stored))
    if unmatched := sorted(wanted ^ found):
        raise UserError(
            f"{checkpoint.path} does not fit this model and optimizer: {len(unmatched)} tensors, such as "
            f"{unmatched[0][0]}, are on one side only. Resume with the library versions in the run's config.yaml."
        )
    for name, tensor in tensors.items():
        tensor.detach().copy_(stored[name])


class CheckpointWriter:
    def __init__(self, folder: Place, card: ModelCard, world: World, outage_minutes: float = OUTAGE_MINUTES) -> None:
        self._folder, self._card, self._outage_minutes = folder, card, outage_minutes
        self._world = dataclasses.replace(world, control=world.new_cpu_group())
        self._writer = uuid.uuid4().hex[:8]  # in its files' names, so that no two writers share one
        self._copies: dict[str, Tensor] = {}
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing: futures.Future[None] | None = None
        self._saved_at = time.monotonic()

    @property
    def minutes_since_save(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def save(self, step: int, tensors: dict[str, Tensor], keep: int, from_main: Collection[str] = ()) -> None:
        """Return once the tensors may change again. They are equal on all ranks, but for those named in `from_main`."""
        self.wait()
        on_gpu = self._world.device.type == "cuda"
        for name in self._own_share(tensors, from_main):
            if name not in self._copies:
                self._copies[name] = torch.empty_like(tensors[name], device="cpu", pin_memory=on_gpu)
            self._copies[name].copy_(tensors[name].detach(), non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.synchronize(self._world.device)
        self._writing, self._saved_at = self._thread.submit(self._write, step, keep), time.monotonic()

    def wait(self) -> None:
        """Return once the last checkpoint is on disk, or raise why it is not."""
        if self._writing is not None:
            self._writing.result()

    def is_idle(self, within_seconds: float = 0) -> bool:
        return self._writing is None or bool(futures.wait([self._writing], within_seconds).done)

    def _own_share(self, tensors: dict[str, Tensor], from_main: Collection[str]) -> list[str]:
        """Largest first, each to the rank that has least so far."""
        loads, own = [0] * self._world.size, []
        for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
            rank = 0 if name in from_main else loads.index(min(loads))
            loads[rank] += tensors[name].nbytes
            own += [name] if rank == self._world.rank else []
        return own

    def _write(self, step: int, keep: int) -> None:
        """Every rank learns of any rank's error, so they all try again together."""
        world, draft = self._world, draft_of(self._folder / f"step-{step}", f"by-{self._world.size}")

        def one_try() -> None:
            hashes = dict(entry for share in world.on_each(lambda: list(self._write_share(draft))) for entry in share)
            world.on_main(lambda: self._commit(draft, _Record(VERSION, step, msgspec.to_builtins(self._card), hashes)))

        try:
            riding_out(one_try, self._folder, self._outage_minutes)
        except OSError as error:
            if world.is_main:
                with suppress(OSError):
                    remove_folder(draft, CHECKPOINT_RECORD)
            if is_passing(error):
                raise
            raise UserError(
                f"The checkpoint of step {step} could not be written to {self._folder}: {error}. Earlier ones are "
                "intact. Check the free space and permissions there, then run the same command to resume."
            ) from None
        if world.is_main:
            riding_out(lambda: self._keep_newest(step, keep), self._folder, self._outage_minutes)

    def _write_share(self, draft: Place) -> Iterator[tuple[str, str]]:
        """Gives each file's name and hash."""
        files: dict[int, list[str]] = {}
        start = 0
        for name, tensor in self._copies.items():
            files.setdefault(start // _FILE_BYTES, []).append(name)
            start += tensor.nbytes
        draft.mkdir(parents=True, exist_ok=True)
        for number, names in enumerate(files.values()):
            content = safetensors.torch.save({name: self._copies[name].contiguous() for name in names})
            (path := draft / f"rank-{self._world.rank}-{number}-{self._writer}{SUFFIX}").write_bytes(content)
            flush_to_disk(path)
            yield path.name, hashlib.sha256(content).hexdigest()

    def _commit(self, draft: Place, record: _Record) -> None:
        write_json(draft / CHECKPOINT_RECORD, record)
        # One at this step or later can only be a damaged one that the resume passed over.
        later = (self._folder / f"step-{step}" for step in steps_in(self._folder) if step >= record.step)
        for damaged in (folder for folder in later if folder != draft):
            remove_folder(damaged, CHECKPOINT_RECORD)
        move_folder(draft, self._folder / f"step-{record.step}", CHECKPOINT_RECORD)

    def _keep_newest(self, newest: int, count: int) -> None:
        (self._folder / NO_CHECKPOINT_YET).unlink(missing_ok=True)
        older = [self._folder / f"step-{step}" for step in steps_in(self._folder) if step < newest]
        if len(older) < count:
            return
        kept = 1
        while older and kept < count:
            # The last write of a trainer that lost the run may have made a folder. It must not push out a real one.
            kept += _has_its_files(older.pop())
        for folder in older:
            remove_folder(folder, CHECKPOINT_RECORD)


def _has_its_files(folder: Place) -> bool:
    with suppress(UserError, FileNotFoundError):
        return {path.name for path in folder.glob("*")}.issuperset(_read_record(folder).sha256)
    return False


def _read_record(folder: Place) -> _Record:
    return read_json(folder / CHECKPOINT_RECORD, _Record, "a checkpoint record")
