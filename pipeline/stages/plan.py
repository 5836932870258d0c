"""Everything about a run that is settled, and checked, before its first step."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.checks import check_ranks
from pipeline.config.schema import GENERATED_SCENES, Config
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError
from pipeline.files import file_sha256, fingerprint
from pipeline.model import specs
from pipeline.stages.datasets import dataset_name, open_splits, with_shard_folders
from pipeline.stages.model_setup import checked_layers, design_model, is_cfg
from pipeline.store.model_card import ModelCard
from pipeline.store.run_folder import RunFolder, content_name, identity
from pipeline.tracking.sinks import check_sinks
from pipeline.tracking.wandb_sink import sweep_trial
from pipeline.urls import is_url


@dataclass(frozen=True)
class Plan:
    config: Config  # with the shard folders and the run folder filled in
    train: ShardSet
    val: ShardSet
    card: ModelCard
    inputs: dict[str, str]

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.config.run.dir))


def check_without_work(config: Config) -> specs.Layers:
    """The checks that write nothing and take no time. Gives the network as its source describes it."""
    data = config.data
    source = "" if data.train or data.source == GENERATED_SCENES else data.source
    for key, path in (("data.source", source), ("data.train", data.train), ("data.val", data.val)):
        if path and not is_url(path) and not Path(path).exists():
            raise UserError(f"{key}: there is no file or folder {path}. Check the path.")
    check_sinks(config.tracking)
    return checked_layers(config)


def plan_run(config: Config, recipe: str, ranks: int) -> Plan:
    """The quick checks come first, then the dataset is sharded if it needs to be."""
    check_ranks(config, ranks)
    layers = check_without_work(config)
    name = dataset_name(config.data)
    config = dataclasses.replace(config, data=with_shard_folders(config.data))
    train, val = open_splits(config.data)
    if not len(train.box_sizes()):
        raise UserError(f"{train.folder} has no boxes to learn from. Check the labels that it was sharded from.")

    inputs = {"data.train": train.fingerprint, "data.val": val.fingerprint}
    if is_cfg(config.model.name):
        inputs["model.name"] = fingerprint(layers)
    if config.model.weights:
        inputs["model.weights"] = file_sha256(Path(config.model.weights))
    inputs = {key: content_name(digest) for key, digest in inputs.items()}
    run_dir = config.run.dir or f"runs/{name}-{Path(recipe).stem}-{_settings_hash(config, inputs)}"
    if (trial := sweep_trial()) and Path(run_dir).name != trial:  # A sweep may try the same settings twice.
        run_dir = str(Path(run_dir, trial))
    config = dataclasses.replace(config, run=dataclasses.replace(config.run, dir=run_dir))

    plan = Plan(config, train, val, design_model(config, layers, train), inputs)
    plan.run.check_resumable(config, inputs)
    return plan


def _settings_hash(config: Config, inputs: dict[str, str]) -> str:
    """Over what differs from the defaults, so that a release with one more setting finds the same folder."""
    defaults = identity(Config(), {})
    return fingerprint({key: value for key, value in identity(config, inputs).items() if value != defaults[key]})[:8]
