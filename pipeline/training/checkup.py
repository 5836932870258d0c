"""Whether a job's machines are fit for it. All ranks run each check together, and get its finding or its UserError."""

import itertools
import shutil
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from pipeline.config.schema import with_values
from pipeline.data.batch import Batch
from pipeline.errors import UserError
from pipeline.filesystem.locks import is_locked, locked
from pipeline.planning.plan import Plan
from pipeline.runtime.distributed import World
from pipeline.runtime.hardware import describe_device
from pipeline.tracking.wandb_sink import describe_login
from pipeline.training import consistency
from pipeline.training.memory import explaining_short_memory
from pipeline.training.setup import create_rank_loader
from pipeline.training.time_budget import TRIAL_RUN_STEPS, step_seconds, trial_plan
from pipeline.training.trainer import Trainer

_TIMED_SECONDS = 2  # for the loader, and again for the step
_REDUCED_FLOATS, _REDUCTIONS = 2**23, 3
_LARGEST_EXCHANGE_SHARE = 0.8  # of a step. Beyond it, the backward pass hides next to none of the exchange.


@dataclass
class Checkup:
    plan: Plan
    world: World
    _seconds_per_float: float = 0  # of an all-reduce
    _batch: Batch | None = None
    _loading_seconds: float = 0  # for a batch

    def devices(self) -> str:
        consistency.check_code_and_settings(self.plan.config, self.world)
        wants_cpu = self.plan.config.train.device == "cpu"
        found = Counter(self.world.on_each(lambda: describe_device(self.world.device, wants_cpu)))
        return "; ".join(f"{count} x {device}" for device, count in found.items())

    def all_reduce(self) -> str:
        world = self.world
        if world.size == 1:
            return "not needed for one rank"
        values = torch.full((_REDUCED_FLOATS,), world.rank + 1.0, device=world.device)
        try:
            is_wrong = bool((world.sum(values) != world.size * (world.size + 1) // 2).any())
            start = time.monotonic()
            for _ in range(_REDUCTIONS):
                world.sum(values)[0].item()
        except torch.distributed.DistBackendError as error:
            raise UserError(f"{error}\nCheck NCCL_SOCKET_IFNAME, and try again with NCCL_DEBUG=INFO.") from None
        self._seconds_per_float = (time.monotonic() - start) / _REDUCTIONS / _REDUCED_FLOATS
        if world.any(is_wrong)[0]:
            raise UserError("A sum over the ranks is wrong. Try NCCL_P2P_DISABLE=1, and have the GPUs checked.")
        gigabits = 32e-9 * 2 * (world.size - 1) / world.size / self._seconds_per_float  # what a ring sends on a link
        return f"{gigabits:,.1f} Gbit/s between {world.size} ranks"

    def run_folder(self) -> str:
        world, path, remedy = self.world, self.plan.run.trainer_lock, "Mount Lustre with flock, and NFS without nolock."
        consistency.check_run_folder(self.plan, world)
        with ExitStack() as lock:
            try:
                world.on_main(lambda: lock.enter_context(locked(path, wait=False)))
                is_seen = all(world.on_each(lambda: world.is_main or is_locked(path)))
            except OSError as error:
                raise UserError(f"{path} cannot be locked: {error.strerror}. {remedy}") from None
        if not is_seen:
            raise UserError(f"A lock on {path} does not reach the other nodes. {remedy}")
        if self.plan.run.is_remote:
            return "shared, in a bucket"
        free = world.on_main(lambda: shutil.disk_usage(str(path.parent)).free)
        return f"shared, with locks and {free / 1e9:,.0f} GB free"

    def loader(self) -> str:
        consistency.check_data(self.plan, self.world)
        self._loading_seconds = max(self.world.on_each(self._time_loader))
        return f"{self._rate(self._loading_seconds)} from {self.plan.train.folder}"

    def step(self) -> str:
        world = self.world
        if world.any(self._batch is None)[0] or self._batch is None:
            raise UserError("It cannot be timed without the loader.")
        plan = trial_plan(self.plan)
        plan = replace(plan, config=with_values(plan.config, {"train.compile": False}))
        with explaining_short_memory(plan.config.train, world):
            trainer, last_step = Trainer(plan, world), TRIAL_RUN_STEPS - 1
            own = step_seconds(trainer, itertools.repeat(self._batch), last_step, _TIMED_SECONDS, lambda _: None)
        model = trainer.model_at(last_step)
        exchange = self._seconds_per_float * sum(w.numel() for w in model.parameters() if w.requires_grad)
        seconds, exchange = world.on_main(lambda: (own, exchange))
        finding = f"{self._rate(seconds)}, uncompiled"
        if self._loading_seconds > seconds:
            raise UserError(
                f"{finding}, which the loader cannot feed. Give each rank more cores or data.workers. "
                "For remote shards, set data.cache_dir."
            )
        if exchange > _LARGEST_EXCHANGE_SHARE * seconds:
            raise UserError(
                f"{finding}, and exchanging gradients takes most of that time. Raise train.batch_size, or use a faster "
                "network: NCCL_DEBUG=INFO shows whether NCCL has found InfiniBand."
            )
        return finding

    def wandb_login(self) -> str:
        return self.world.on_main(lambda: describe_login(self.plan.config.tracking))

    def _time_loader(self) -> float:
        with create_rank_loader(trial_plan(self.plan), self.world, 0) as batches:
            self._batch, start, count = next(batches), time.monotonic(), 0
            while (elapsed := time.monotonic() - start) < _TIMED_SECONDS:
                next(batches)
                count += 1
        return elapsed / count

    def _rate(self, seconds: float) -> str:
        return f"{self.plan.config.train.global_batch / seconds:,.0f} images/s"
