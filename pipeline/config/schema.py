"""Every setting, with its default, its meaning and its range. docs/config.md lists the same keys."""

import copy
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pipeline.config.fields import as_written, setting
from pipeline.config.plugins import is_import_path, module_of

Precision = Literal["auto", "bf16", "fp16", "fp32"]
Scorer = Literal["hotcoco", "pycocotools"]

GENERATED_SCENES = "scenes"
TIMM_PREFIX = "timm/"
AUTO = "auto"
BUILT_IN_LOSSES = ("default", "classic", "paper")
MAX_SIDE = 8192
MAX_WIDTH = 2048
MAX_DETECTIONS = 10_000
MAX_TILE_SCALE, MAX_TILE_OVERLAP = 4.0, 0.75


def as_size(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@dataclass
class DataConfig:
    source: str = setting(
        "", "A dataset, or `[several,of,them]`, to shard when `data.train` is empty; `scenes` generates one", free=True
    )
    shards_dir: str = setting("shards", "Where the shards of `data.source` go", free=True)
    train: str = setting("", "Folder or URL of the training shards")
    val: str = setting("", "Folder or URL of the validation shards; when empty, training images are held out")
    classes: list[str] | dict[str, str] = setting(
        [], "`[car,truck]` keeps these classes, and `{car: vehicle, truck: vehicle}` also renames and merges them"
    )
    holdout: float = setting(0.1, "Share of the training images held out when there is no `data.val`", 0.001, 0.9)
    workers: int | None = setting(
        None, "Dataloader workers per rank; by default 0 on a CPU, and a GPU's spare cores up to 8", 0, 256, free=True
    )
    timeout_seconds: float = setting(30.0, "Longest wait for one read of remote shards", 0.01, free=True)
    retries: int = setting(6, "Least further tries of a read that failed, after growing pauses", 0, 1000, free=True)
    outage_minutes: float = setting(
        30.0, "How long to wait when the shards or the run folder stop answering", 0, 10**4, free=True
    )
    cache_dir: str = setting("", "A local folder that keeps what was read of remote shards", free=True)
    cache_gb: float = setting(20.0, "Most that `data.cache_dir` may hold", 0, free=True)

    @property
    def sources(self) -> list[str]:
        if self.source.startswith("[") and self.source.endswith("]") and not os.path.exists(self.source):  # noqa: PTH110
            return [str(source) for source in as_written("data.source", self.source)]
        return [self.source] * bool(self.source)


@dataclass
class ModelConfig:
    name: str = setting(
        "yolov3-tiny",
        "A built-in, a `.cfg` path, `timm/<name>`, your backbone's import path, or `auto` to suit the machine",
    )
    head: Literal["anchors", "anchor-free"] | None = setting(
        None, "By default the network's own, and for a timm backbone the anchor-free one unless a setting needs anchors"
    )
    width: int | None = setting(
        None,
        "Channels of a timm backbone's neck and of the anchor-free head; by default sized to the backbone",
        8,
        MAX_WIDTH,
    )
    size: int | list[int] | None = setting(
        320, "Input size in pixels: one number, `[width,height]`, or `null` to fit it to the data", 32, MAX_SIDE
    )
    tile_scale: float | None = setting(
        None,
        "Scale images by this and cut them into tiles of `model.size`, or 0 for whole images; by default as needed",
        0,
        MAX_TILE_SCALE,
    )
    tile_overlap: float = setting(0.2, "Least share of a tile that its neighbour has too", 0, MAX_TILE_OVERLAP)
    resize: Literal["letterbox", "stretch"] = setting("letterbox", "How an image is fitted to the input")
    pixel_range: list[int] | None = setting(
        None, "The 16-bit values `[black,white]`, or `[]` for each image's own; by default from the data", 0, 65535
    )
    background: int | None = setting(
        None, "The grey behind transparent pixels, or -1 to ignore transparency; by default from the data", -1, 255
    )
    weights: str = setting("", "A model file or `darknet/<name>` to fine-tune, or Darknet weights for `model.name`")
    plugins: list[str] = setting([], "Modules that the model file in `model.weights` may import", free=True)
    pretrained: bool | None = setting(
        None, "Download a timm backbone's weights; by default when its name has a tag, as `resnet18.a1_in1k` has"
    )
    anchors: list[list[float]] = setting([], "`[[width,height],...]` in input pixels, smallest first", 0.1, MAX_SIDE)
    fit_anchors: bool | None = setting(
        None, "Fit anchors to the dataset when none are given; by default, unless a cfg or a trained head has its own"
    )

    @property
    def is_custom(self) -> bool:
        return is_import_path(self.name) and not self.name.lower().endswith(".cfg")

    @property
    def allowed_plugins(self) -> list[str]:
        return self.plugins + [module_of(self.name)] * self.is_custom

    @property
    def downloads_backbone(self) -> bool:
        wanted = "." in self.name or self.name == AUTO if self.pretrained is None else self.pretrained
        return wanted and (self.name.startswith(TIMM_PREFIX) or self.name == AUTO) and not self.weights

    @property
    def starts_trained(self) -> bool:
        return self.downloads_backbone or bool(self.weights)

    @property
    def needs_anchors(self) -> bool:
        return self.head == "anchors" or bool(self.anchors) or self.fit_anchors is not None

    @property
    def input_size(self) -> tuple[int, int]:
        assert self.size is not None, "the size has not been chosen yet"
        return as_size(self.size)


@dataclass
class AugmentConfig:
    mosaic: float = setting(1.0, "Chance that a sample is a mosaic of four images", 0, 1)
    mosaic_on_objects: bool = setting(
        False, "Each part of a mosaic shows one of its image's objects, not a random spot"
    )
    mixup: float = setting(0.0, "Chance that a mosaic is blended with a fifth image", 0, 1)
    mosaic_until: float = setting(0.85, "Share of the run after which there are no mosaics", 0, 1)
    scale: float = setting(0.3, "An image is scaled by 1 plus or minus up to this", 0, 0.9)
    shift: float = setting(0.1, "A lone image moves by up to this share of the input", 0, 0.45)
    flip: float = setting(0.5, "Chance of a left-right flip", 0, 1)
    vertical_flip: float = setting(0.0, "Chance of a top-bottom flip", 0, 1)
    quarter_turn: float = setting(0.0, "Chance of a quarter turn, to the left or the right", 0, 1)
    rotation: float = setting(0.0, "A sample turns by up to this many degrees either way", 0, 45)
    hue: float = setting(0.015, "Hue turns by up to this share of a full circle", 0, 0.5)
    saturation: float = setting(1.5, "Saturation is multiplied or divided by up to this", 1, 10)
    brightness: float = setting(1.3, "Brightness is multiplied or divided by up to this", 1, 10)
    multi_scale: list[int] = setting(
        [], "`[least,most]` for the input's longer side, drawn anew during training", 32, MAX_SIDE
    )
    multi_scale_every_steps: int = setting(10, "Steps between draws of the input size", 1)
    custom: str = setting("", "Import path of your own augmentation, which runs after the others")


@dataclass
class LossConfig:
    name: str = setting("default", "`default`, `classic`, `paper`, or the import path of your own loss")
    box: float = setting(5.0, "Weight of the box terms", 0)
    objectness: float = setting(1.0, "Weight of the objectness term", 0)
    negatives: float = setting(1.0, "Weight of negatives within the objectness term", 0)
    classes: float = setting(2.0, "Weight of the class term", 0)
    ignore_iou: float = setting(
        0.5, "`classic` and `paper`: a prediction that overlaps a box by more is no negative", 0, 1
    )
    anchor_ratio: float = setting(4.0, "`default`: an anchor takes boxes whose sides are within this factor", 1)


@dataclass
class OptimizerConfig:
    name: Literal["sgd", "nesterov", "adam", "adamw", "amsgrad", "rmsprop", "muon"] = setting(
        "muon", "The update rule; `muon` is for convolutions, and leaves the rest to AdamW"
    )
    lr: float = setting(0.006, "Peak learning rate", 0)
    backbone_lr: float | None = setting(None, "Peak rate of the backbone; by default `optimizer.lr`", 0)
    momentum: float = setting(0.9, "Momentum, or the first beta of the Adam family", 0, 0.9999)
    weight_decay: float = setting(0.05, "Decoupled in `adamw` and `muon`; added to the gradient in the others", 0)
    decay_all: bool = setting(False, "Decay biases and BatchNorm too, not only weights")
    clip_norm: float = setting(10.0, "Largest gradient norm; 0 for no clipping", 0)


@dataclass
class ScheduleConfig:
    name: Literal["linear", "cosine", "step", "multistep"] = setting("linear", "How the rate decays")
    peak: float = setting(1.0, "Share of the optimizer's rates that the schedule climbs to", 0, 1)
    warmup_steps: int | None = setting(None, "Steps of warm-up; by default a tenth of the run, up to 2,000", 0)
    warmup_power: float = setting(1.0, "The rate climbs as this power of the step", 0)
    final: float = setting(0.01, "`linear` and `cosine`: the last rate, as a share of the peak", 0, 1)
    factor: float = setting(0.1, "`step` and `multistep`: what each drop multiplies the rate by", 0, 1)
    every_epochs: int = setting(20, "`step`: epochs between drops", 1)
    milestones: list[float] = setting([0.8, 0.9], "`multistep`: shares of the run at which the rate drops", 0, 1)


@dataclass
class TrainConfig:
    epochs: int | None = setting(30, "Passes over the training images, or `null` to fit them to the data", 1)
    minutes: float | None = setting(
        None, "Choose `train.steps` so that training takes this long; overrides `train.epochs`", 0.01, 10**6
    )
    steps: int | None = setting(None, "Length of the run in steps; overrides `train.epochs`", 1)
    batch_size: int | None = setting(
        8, "Images per step, over all ranks, or `null` to fit them to the machine", 1, 65536
    )
    reference_batch: int | None = setting(
        None, "The batch that a built-in recipe's rates and decays are for; with another batch they are scaled", 1
    )
    micro_batch_size: int | None = setting(
        None, "Most images in one forward pass of a rank; by default as many as fit on its GPU", 1, free=True
    )
    freeze_backbone: bool = setting(False, "Keep the backbone's weights and BatchNorm statistics as loaded")
    freeze_stride: int = setting(0, "Keep the layers of a loaded backbone as they are, up to this stride", 0)
    freeze_until: float | None = setting(
        0.0, "Share of the run for which all of a loaded backbone stays as it is, or `null` to fit it to the run", 0, 1
    )
    freeze_batch_norm: bool = setting(False, "Keep all BatchNorm statistics as loaded, as small batches may need")
    sync_batch_norm: bool | None = setting(
        None, "CUDA: take BatchNorm statistics over all ranks; by default when a rank has under 8 images"
    )
    average_decay: float = setting(0.9998, "Decay of the weights' EMA, which model files hold; 0 for no EMA", 0, 1)
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "By default CUDA when there is a GPU", free=True)
    precision: Precision = setting(
        "auto", "Mixed precision (AMP); by default the fastest that the hardware has", free=True
    )
    compile: bool | None = setting(
        None, "Compile the network and the loss; by default on CUDA, for 5,000 steps or 30 minutes or more", free=True
    )

    @property
    def global_batch(self) -> int:
        assert self.batch_size is not None, "the batch has not been chosen yet"
        return self.batch_size


@dataclass
class RunConfig:
    dir: str = setting("", "A folder, `s3://` or `gs://`; by default `runs/<dataset>-<recipe>-<hash>`", free=True)
    seed: int = setting(0, "Decides the first weights, the sample order and the augmentation", 0, 2**32 - 1)
    restarts: int = setting(5, "Most restarts after a worker or a node has died", 0, free=True)
    timeout_seconds: int = setting(
        900, "Longest wait for one step; the nodes get three minutes more to meet", 1, 10**6, free=True
    )


@dataclass
class CheckpointConfig:
    every_steps: int = setting(500, "Steps between checkpoints; the last step always has one", 1, free=True)
    every_minutes: float = setting(15.0, "Longest time between checkpoints", 0.0001, free=True)
    keep: int | None = setting(
        None, "How many of the newest checkpoints stay; by default 2, and 1 once the run has finished", 1, free=True
    )


@dataclass
class EvalConfig:
    every_steps: int | None = setting(
        None, "Steps between model files, or 0 for the last alone; by default a fifth of the run", 0, free=True
    )
    conf: float = setting(0.001, "Least score of a detection", 0, 1, free=True)
    iou: float = setting(0.45, "NMS drops a box that overlaps a better one of its class by more", 0, 1, free=True)
    max_detections: int | None = setting(
        None,
        "Detections kept and scored per image; by default 100, or more for crowded images",
        11,
        MAX_DETECTIONS,
        free=True,
    )
    size: int | list[int] | None = setting(None, "Input size; by default the model's own", 32, MAX_SIDE, free=True)
    tile_scale: float | None = setting(
        None, "As `model.tile_scale`; by default the model's own", 0, MAX_TILE_SCALE, free=True
    )
    tile_overlap: float | None = setting(
        None, "As `model.tile_overlap`; by default the model's own", 0, MAX_TILE_OVERLAP, free=True
    )
    batch_size: int = setting(16, "Images per forward pass", 1, 4096, free=True)
    precision: Precision = setting("auto", "By default the fastest that the hardware has", free=True)
    scorer: Scorer = setting("hotcoco", "The library that matches detections to labels", free=True)

    def model_interval(self, total_steps: int) -> int:
        return max(100, math.ceil(total_steps / 5)) if self.every_steps is None else self.every_steps


# The settings above that `Detector.load` takes under the same names.
DETECTOR_OPTIONS = "precision", "conf", "iou", "max_detections", "batch_size", "size", "tile_scale", "tile_overlap"


@dataclass
class TrackingConfig:
    every_steps: int = setting(10, "Steps between rows of metrics; the last step always has one", 1, free=True)
    mode: Literal["auto", "offline", "disabled"] = setting(
        "auto", "W&B: `auto` obeys `WANDB_MODE`, and is otherwise online only when you are logged in", free=True
    )
    project: str = setting("", "W&B project; by default `WANDB_PROJECT`, or `yolov3`", free=True)
    entity: str = setting("", "W&B user or team; by default your own", free=True)
    name: str = setting("", "W&B run name; by default the run folder's", free=True)
    tags: list[str] = setting([], "W&B tags", free=True)
    upload_images: bool = setting(False, "Send the worst validation images to W&B, with their boxes", free=True)
    upload_model: bool = setting(False, "Send the best model to W&B as an artifact", free=True)
    tensorboard: bool = setting(False, "Also write the scalars to `RUN/tensorboard`", free=True)


@dataclass
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    # The keys that the user set, as against the defaults and the built-in recipes.
    given: frozenset[str] = field(default=frozenset(), compare=False, metadata={"omegaconf_ignore": True})

    @property
    def import_paths(self) -> list[str]:
        """The user's own code that training uses."""
        paths = self.augment.custom, self.loss.name, self.model.name * self.model.is_custom
        return list(filter(is_import_path, paths))

    @property
    def frozen_share(self) -> float:
        """Random weights are never frozen."""
        assert self.train.freeze_until is not None, "the share has not been chosen yet"
        return self.train.freeze_until if self.model.starts_trained else 0.0


def sections(config: Config) -> dict[str, Any]:
    return {name: values for name, values in vars(config).items() if dataclasses.is_dataclass(values)}


def settings(config: Config) -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """Each dotted key with its value and its declaration."""
    for section, values in sections(config).items():
        for declared in dataclasses.fields(values):
            yield f"{section}.{declared.name}", getattr(values, declared.name), declared


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """A copy with other values at these dotted keys."""
    changed = copy.deepcopy(config)
    for key, value in values.items():
        section, _, name = key.partition(".")
        setattr(getattr(changed, section), name, value)
    return changed
