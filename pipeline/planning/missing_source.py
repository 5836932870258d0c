"""Resuming a run whose first weights or cfg have been deleted. Its checkpoint has all that they gave it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.config.schema import Config, settings, with_values
from pipeline.errors import UserError
from pipeline.filesystem.buckets import place
from pipeline.model.names import is_cfg
from pipeline.planning.choices import open_keys
from pipeline.store.checkpoints import newest_checkpoint
from pipeline.store.model_card import ModelCard, read_header
from pipeline.store.published import is_published
from pipeline.store.run_folder import RunFolder


class Resumed(NamedTuple):
    config: Config
    card: ModelCard
    inputs: dict[str, str]


def runs_with_missing_source(config: Config, stem: str) -> list[RunFolder]:
    """Newest first. A default folder's name has a hash of those files, so all that start with `stem` are looked at."""
    model = config.model
    paths = {"weights": model.weights, "name": model.name if is_cfg(model.name) else ""}
    missing = {
        key: path
        for key, path in paths.items()
        if path and not (is_published(path) or place(path, f"model.{key}").exists())
    }
    if not missing:
        return []
    defaults = (folder for folder in Path(stem).parent.glob("*") if str(folder).startswith(f"{stem}-"))
    runs = []
    for run in map(RunFolder, [place(config.run.dir, "run.dir")] if config.run.dir else defaults):
        with suppress(UserError):
            if run.has_results() and missing.items() <= vars(run.read_config()[0].model).items():
                runs.append(run)
    return sorted(runs, key=lambda run: -run.config_file.stat().st_mtime)


def resume_without_source(config: Config, data_inputs: dict[str, str], runs: list[RunFolder]) -> Resumed | None:
    """From the first of the runs that has these settings and data."""
    for run in runs:
        recorded_config, provenance = run.read_config()
        recorded = {key: value for key, value, _ in settings(recorded_config)}
        chosen = {*open_keys(config), *provenance.chosen.keys() - config.given}
        resumed = with_values(config, {key: recorded[key] for key in chosen} | {"run.dir": str(run.path)})
        try:
            run.check_resumable(resumed, inputs := provenance.inputs | data_inputs)
        except UserError:
            if config.run.dir:
                raise
            continue
        if checkpoint := newest_checkpoint(run.checkpoints_dir):
            return Resumed(resumed, checkpoint.card, inputs)
        if run.has_lost_checkpoints():
            return Resumed(resumed, read_header(run.model_file(provenance.total_steps)).card, inputs)
    return None
