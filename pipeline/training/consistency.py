"""Start-up checks: every rank must have the code, the settings, the data and the run folder that rank 0 has."""

import socket
import time
import uuid
from collections.abc import Callable
from typing import Any

from pipeline.config.schema import Config
from pipeline.data.splits import open_splits
from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.planning.plan import Plan
from pipeline.runtime.contract import RankSettings
from pipeline.runtime.distributed import World
from pipeline.store.provenance import code_version
from pipeline.store.run_folder import content_name, identity

_VISIBLE_WITHIN_SECONDS = 10  # A network file system may take a moment to show a new file.


def check_code_and_settings(config: Config, world: World) -> None:
    _require_same(world, lambda: {"code version": code_version()}, "Install the same code on every node")
    _require_same(world, lambda: identity(config, {}), "Give every node the same recipe and overrides")


def check_data(plan: Plan, world: World) -> None:
    def datasets() -> dict[str, str]:
        try:
            train, val = open_splits(plan.config.data)
        except UserError as error:
            raise UserError(f"{_own_name(world)} cannot read the data: {error}") from None
        return {"data.train": content_name(train.fingerprint), "data.val": content_name(val.fingerprint)}

    _require_same(world, datasets, "Copy the same shards to every node, or share them")


def check_run_folder(plan: Plan, world: World) -> None:
    def leave_token() -> Place:
        (token := plan.run.path / f".shared-{uuid.uuid4().hex}").touch()
        return token

    def run_folder() -> dict[str, str]:
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while not token.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        return {f"the run folder {plan.run.path}": "shared" if token.exists() else "not shared"}

    if world.size > 1:
        token = world.on_main(leave_token)
        try:
            _require_same(world, run_folder, "Put run.dir on a file system that all nodes mount, or in s3:// or gs://")
        finally:
            for left in plan.run.path.glob(".shared-*") if world.is_main else ():
                left.unlink()


def _require_same(world: World, describe: Callable[[], dict[str, Any]], remedy: str) -> None:
    if world.size == 1:
        return
    (first, expected), *others = world.on_each(lambda: (_own_name(world), describe()))
    for name, found in others:
        if differences := [
            f"\n  {key}: {found[key]}, not {expected[key]}" for key in found if found[key] != expected[key]
        ]:
            raise UserError(f"{name} differs from {first}:{''.join(differences)}\n{remedy}.")


def _own_name(world: World) -> str:
    return f"{RankSettings.current().node_name or socket.gethostname()} (rank {world.rank})"
