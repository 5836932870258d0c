"""A run's own config.yaml as a recipe. It may be from an earlier release, another place or another person."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipeline.config.plugins import module_of
from pipeline.config.schema import Config
from pipeline.errors import UserError
from pipeline.filesystem.buckets import BucketPath, Place, place
from pipeline.filesystem.urls import is_url

# Version 1 recorded these as if they were given.
_OLD_DEFAULTS = {"eval.max_detections": 100, "checkpoint.keep": 2, "train.sync_batch_norm": False}
_OLD_BEHAVIOUR = {"model.tile_scale": 0, "model.pixel_range": [0, 65535], "model.background": -1}


def upgraded(settings: dict[str, Any], provenance: object) -> dict[str, Any]:
    if not (isinstance(provenance, dict) and provenance.get("version") == 1):
        return settings
    given = {key: value for key, value in settings.items() if (key, value) not in list(_OLD_DEFAULTS.items())}
    return _OLD_BEHAVIOUR | given


def follow_move(config: Config, folder: Place, overridden: Collection[str]) -> None:
    """The run is where its config is, and its shards may have moved with it. Their content is checked later."""
    has_moved = place(config.run.dir, "run.dir").resolve() != folder.resolve()
    if has_moved and "run.dir" not in overridden and (folder / "metrics.jsonl").exists():
        config.run.dir = str(folder)
    if "data.train" not in overridden:
        config.data.train = _moved(config.data.train, folder)
    if "data.val" not in overridden:
        config.data.val = _moved(config.data.val, folder)


def _moved(shards: str, run_dir: Place) -> str:
    """The longest end of a path that is gone, below any folder that holds the run."""
    if not shards or is_url(shards) or isinstance(run_dir, BucketPath) or Path(shards).exists():
        return shards
    parts, homes = Path(shards).parts, (run_dir.resolve(), *run_dir.resolve().parents)
    places = (home.joinpath(*parts[start:]) for start in range(1, len(parts) - 1) for home in homes)
    return next((str(found) for found in places if (found / "manifest.json").is_file()), shards)


def lies_in(folder: Place, module: str) -> bool:
    """Whether importing this, from the current folder, could run a file in `folder`."""
    parts = module.split(".")
    is_here = Path(parts[0]).exists() or any(Path().glob(f"{parts[0]}.*"))
    return is_here and isinstance(folder, Path) and Path(*parts).resolve().is_relative_to(folder.resolve())


def refuse_code_in(folder: Place, config: Config, allowed: Collection[str]) -> None:
    for module in {*map(module_of, config.import_paths), *config.model.plugins}.difference(allowed):
        if lies_in(folder, module):
            raise UserError(
                f"{folder} names the module {module}, which is in that folder itself, and a run folder alone never "
                f"causes its own code to run. If you trust that code, pass --plugin {module}."
            )
