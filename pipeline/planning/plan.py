"""Everything about a run that is settled, and checked, before its first step."""

import dataclasses
import itertools
import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pipeline.config.checks import check_ranks
from pipeline.config.load import to_yaml
from pipeline.config.plugins import import_object
from pipeline.config.schema import AUTO, GENERATED_SCENES, Config, ModelConfig, settings, with_values
from pipeline.data.custom_augment import keeping_global_generators
from pipeline.data.dataset import TrainDataset
from pipeline.data.order import SampleOrder
from pipeline.data.shard_reader import ShardSet
from pipeline.data.splits import dataset_name, open_splits, require_validation_boxes, with_shard_folders
from pipeline.errors import UserError
from pipeline.filesystem.buckets import place
from pipeline.filesystem.files import file_sha256, fingerprint
from pipeline.filesystem.urls import is_url, local_path
from pipeline.model import specs
from pipeline.model.darknet.parts import has_darknet_form, join_layers
from pipeline.model.names import describe, is_cfg
from pipeline.model.shapes import largest_stride
from pipeline.planning.choices import CPU_MODEL, Choices, Machine, applied, check_boxes_survive, choose, open_keys
from pipeline.planning.missing_source import resume_without_source, runs_with_missing_source
from pipeline.planning.model_design import checked_architecture, design_model
from pipeline.planning.parent import inherited
from pipeline.store.model_card import ModelCard, is_model_file, model_path, read_header
from pipeline.store.published import is_published
from pipeline.store.run_folder import RunFolder, content_name, identity
from pipeline.tracking.sinks import check_sinks
from pipeline.tracking.wandb_sink import sweep_trial

logger = logging.getLogger(__name__)

_TRIAL_STEPS = 8


@dataclass(frozen=True)
class Plan:
    config: Config  # with the folders and the choices filled in; only a run by the clock may still lack its steps
    train: ShardSet
    val: ShardSet
    card: ModelCard
    inputs: dict[str, str]
    choices: Choices  # those made now, which a resumed run has few of

    @property
    def run(self) -> RunFolder:
        return RunFolder(place(self.config.run.dir))

    @property
    def needs_timing(self) -> bool:
        return "train.steps" in open_keys(self.config)

    @property
    def dataset(self) -> TrainDataset:
        return train_dataset(self.train, self.config, largest_stride(self.card.architecture))

    def with_choices(self, choices: Choices) -> "Plan":
        return dataclasses.replace(self, config=applied(self.config, choices), choices=self.choices | choices)


def train_dataset(shards: ShardSet, config: Config, stride: int) -> TrainDataset:
    train = config.train
    assert train.steps or train.epochs, "the length has not been chosen yet"
    order = SampleOrder(len(shards), train.global_batch, config.run.seed, shards.run_length)
    total_steps = train.steps or (train.epochs or 0) * order.steps_per_epoch
    return TrainDataset(shards, order, total_steps, config.augment, config.model, stride)


def _check_data_and_extras(config: Config) -> None:
    data = config.data
    sources = [("data.source", source) for source in data.sources if not data.train and source != GENERATED_SCENES]
    for key, path in (*sources, ("data.train", data.train), ("data.val", data.val)):
        if path and not is_url(path) and not Path(path).exists():
            raise UserError(f"{key}: there is no file or folder {path}. Check the path.")
    local_path(data.cache_dir, "data.cache_dir")
    place(config.run.dir, "run.dir")
    (place if is_model_file(config.model.weights) else local_path)(config.model.weights, "model.weights")
    check_sinks(config.tracking)
    if config.augment.custom:
        import_object(config.augment.custom, "augment.custom")


def check_without_work(config: Config) -> specs.Architecture:
    """The checks that write nothing and take no time. Gives the network as its source describes it."""
    _check_data_and_extras(config)
    model = config.model
    stand_ins = {
        "model.name": CPU_MODEL if model.name == AUTO else model.name,
        "model.size": model.size or ModelConfig().size,
    }
    return checked_architecture(applied(with_values(config, stand_ins), inherited(config)))


def preview(config: Config) -> str:
    """The config as a recipe, under comments that say what it builds."""
    network, config = describe(check_without_work(config)), applied(config, inherited(config))
    comments = [f"Network: {network}" + " on a CPU" * (config.model.name == AUTO)]
    comments += [f"Parent model: {config.model.weights!r}"] * bool(config.model.weights)
    comments += [f"Chosen at the first start: {', '.join(open_keys(config))}"] * bool(open_keys(config))
    return "".join(f"# {comment}\n" for comment in comments) + to_yaml(config)


def plan_run(config: Config, recipe: str, machine: Machine) -> Plan:
    """The quick checks come first, then the dataset is sharded if it needs to be."""
    check_ranks(config, machine.ranks)
    stem = f"runs/{dataset_name(config.data)}-{Path(recipe).stem}"
    if started := runs_with_missing_source(config, stem):
        _check_data_and_extras(config)
        sharded, train, val = _with_data(config)
        if resumed := resume_without_source(sharded, _data_inputs(train, val), started):
            check_ranks(resumed.config, machine.ranks)
            return Plan(resumed.config, train, val, resumed.card, resumed.inputs, {})
    source_network = check_without_work(config)
    config, train, val = _with_data(config)
    choices = inherited(config, train.manifest.classes)
    config = applied(config, choices)

    # The folder follows from the request alone, so the same command finds the run on other hardware.
    inputs = _inputs(config, train, val, source_network)
    run_dir = config.run.dir or f"{stem}-{_settings_hash(config, inputs)}"
    if (trial := sweep_trial()) and Path(run_dir).name != trial:  # A sweep may try the same settings twice.
        run_dir = str(place(run_dir) / trial)
    config, run = with_values(config, {"run.dir": run_dir}), RunFolder(place(run_dir))

    if as_started := _with_recorded_choices(config, inputs, run):
        config = as_started
    else:
        choices |= choose(config, train, machine)
        config = applied(config, choices)
    check_ranks(config, machine.ranks)
    card = design_model(config, train)
    if not run.has_results():
        check_boxes_survive(config, train)
        if config.data.val:
            require_validation_boxes(val)
        _fetch_backbone(config, card)
    if config.augment.custom:
        _try_augmentation(
            train_dataset(train, with_values(config, {"train.steps": _TRIAL_STEPS}), largest_stride(card.architecture))
        )
    return Plan(config, train, val, card, inputs, choices)


def _with_data(config: Config) -> tuple[Config, ShardSet, ShardSet]:
    config = dataclasses.replace(config, data=with_shard_folders(config.data))
    train, val = open_splits(config.data)
    if not len(train.box_sizes()):
        raise UserError(f"{train.folder} has no boxes to learn from. Check the labels that it was sharded from.")
    return config, train, val


def _data_inputs(train: ShardSet, val: ShardSet) -> dict[str, str]:
    return {"data.train": content_name(train.fingerprint), "data.val": content_name(val.fingerprint)}


def _inputs(config: Config, train: ShardSet, val: ShardSet, network: specs.Architecture) -> dict[str, str]:
    digests = {}
    if is_cfg(config.model.name):
        digests["model.name"] = fingerprint(join_layers(network) if has_darknet_form(network) else network)
    if weights := config.model.weights:
        # Each machine converts a published model for itself, and safetensors orders its metadata at random.
        path = model_path(weights)
        digests["model.weights"] = read_header(path).sha256 if is_published(weights) else file_sha256(path)
    return _data_inputs(train, val) | {key: content_name(digest) for key, digest in digests.items()}


def _settings_hash(config: Config, inputs: dict[str, str]) -> str:
    """Over what differs from the defaults, so that a release with one more setting finds the same folder."""
    defaults = identity(Config(), {})
    return fingerprint({key: value for key, value in identity(config, inputs).items() if value != defaults[key]})[:8]


def _with_recorded_choices(config: Config, inputs: dict[str, str], run: RunFolder) -> Config | None:
    """The config with its open settings as they were at the first start, if the folder holds this run."""
    if run.config_file.exists():
        recorded = {key: value for key, value, _ in settings(run.read_config()[0])}
        config = with_values(config, {key: recorded[key] for key in open_keys(config)})
    return config if run.check_resumable(config, inputs) else None


def _try_augmentation(dataset: TrainDataset) -> None:
    """A wrong result raises. The last images are made twice, the second time as a resumed run makes them."""

    def images_from(step: int) -> list[bytes]:
        with closing(dataset.parts(range(1), step)) as parts:
            return [images.numpy().tobytes() for images, _ in itertools.islice(parts, _TRIAL_STEPS - step)]

    with keeping_global_generators():
        if images_from(0)[1:] != images_from(1):
            logger.warning(
                f"augment.custom: {dataset.augment.custom} draws from a generator of its own, so this run cannot be "
                "repeated or resumed exactly. Seed that generator from `rng` in each call."
            )


def _fetch_backbone(config: Config, card: ModelCard) -> None:
    """Before a job is queued or a folder is made. A cluster's nodes often share the cache and have no network."""
    if config.model.downloads_backbone and isinstance(backbone := card.architecture.backbone, specs.TimmBackbone):
        from pipeline.model.backbone import pretrained_weights  # timm takes seconds to import.

        pretrained_weights(backbone)
