"""Settings that are left open, chosen from the data and the machine. A run chooses once, and records the values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline.config.schema import AUTO, Config, settings, with_values
from pipeline.data.anchors import sizes_in_input
from pipeline.data.augment import LEAST_SIDE_PIXELS
from pipeline.data.fitted_tones import WHITE, fit_tones
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError
from pipeline.imaging.images import Size
from pipeline.imaging.tiling import Tiling
from pipeline.imaging.tones import FULL_RANGE
from pipeline.planning.scaling import SCALED_KEYS, scaled_values

CPU_MODEL, GPU_MODEL = "timm/mobilenetv3_large_100.ra_in1k", "timm/resnet50.a1_in1k"
_SIDES_ON_CPU, _SIDES_ON_GPU = (320, 512), (640, 1024)  # the least and the most for the input's longer side
_STRIDE = 32
# A box's size is the square root of its area, in input pixels. The finest cells are 8 pixels a side.
_WANTED_BOX = 16  # for the lower quartile
_TILED_BELOW_BOX = 8  # for the median
_LEAST_LEARNABLE_BOX = 4
_LEAST_STEPS = 300


class Machine(NamedTuple):
    ranks: int = 1
    has_gpus: bool = False


class Choice(NamedTuple):
    value: Any
    reason: str


Choices = dict[str, Choice]


def applied(config: Config, choices: Choices) -> Config:
    return with_values(config, {key: choice.value for key, choice in choices.items()})


def open_keys(config: Config) -> list[str]:
    values, train = {key: value for key, value, _ in settings(config)}, config.train
    length = [] if train.steps else ["train.steps"] if train.minutes else ["train.epochs"]
    keys = ["model.name", "model.tile_scale", "model.size", "train.batch_size", "train.freeze_until", *length]
    keys += ["model.pixel_range", "model.background"]
    scaled = [key for key in SCALED_KEYS if train.reference_batch and key not in config.given]
    return [key for key in keys if values[key] in (None, AUTO)] + scaled


def choose(config: Config, train: ShardSet, machine: Machine) -> Choices:
    """All but `train.steps`, which has to be timed. Each rule may use the values chosen before it."""
    rules: dict[str, Callable[[Config, ShardSet, Machine], Choice]] = {
        "model.name": _model,
        "model.tile_scale": _tile_scale,
        "model.size": _size,
        "train.batch_size": _batch_size,
        "train.freeze_until": _freeze_until,
        "train.epochs": _epochs,
    }
    choices = _tones(config, train)
    for key in filter(rules.__contains__, open_keys(config)):
        choices[key] = rules[key](applied(config, choices), train, machine)
    chosen = applied(config, choices)
    reason = f"the recipe's value is for a batch of {config.train.reference_batch}, not {chosen.train.batch_size}"
    scaled = scaled_values(chosen).items()
    return choices | {key: Choice(value, reason) for key, value in scaled if key not in config.given}


def check_boxes_survive(config: Config, train: ShardSet) -> None:
    model = config.model
    sides = sizes_in_input(train.box_sizes(), model.input_size, model.resize, Tiling.of(model.tile_scale, 0))
    lost = ((sides.min(axis=1) <= LEAST_SIDE_PIXELS) | (_box_sizes(sides) < _LEAST_LEARNABLE_BOX)).mean()
    if lost > 0.5:
        raise UserError(
            f"{lost:.0%} of the training boxes would be under {_LEAST_LEARNABLE_BOX} pixels in the input, too "
            "small to learn. Raise model.size, or train on tiles with model.tile_scale=1 or more. If the boxes should "
            "be larger, check their units in the labels."
        )


def _tones(config: Config, train: ShardSet) -> Choices:
    """What suits ordinary photographs has no reason, and so is not printed."""
    if None not in (config.model.pixel_range, config.model.background):
        return {}
    tones = fit_tones(train)
    span = "the 16-bit images span these values" if tones.pixel_range else "each 16-bit image has a range of its own"
    choices = {
        "model.pixel_range": Choice(list(tones.pixel_range or ()), span * (tones.pixel_range != FULL_RANGE)),
        "model.background": Choice(
            tones.background, "the drawings on transparency are pale" * (tones.background != WHITE)
        ),
    }
    return {key: choice for key, choice in choices.items() if key in open_keys(config)}


def _model(_config: Config, _train: ShardSet, machine: Machine) -> Choice:
    return Choice(GPU_MODEL, "it trains on a GPU") if machine.has_gpus else Choice(CPU_MODEL, "it trains on a CPU")


def _tile_scale(config: Config, train: ShardSet, machine: Machine) -> Choice:
    rows, model = train.box_sizes(), config.model
    size = model.input_size if model.size else _in_image_shape(rows, _sides(machine)[1])
    whole, native = np.median(_box_sizes(sizes_in_input(rows, size, model.resize))), _box_sizes(rows[:, 2:])
    tile_side = min(model.input_size) if model.size else _sides(machine)[0]
    large_boxes_fit = tile_side / np.quantile(rows[:, 2:].max(axis=1), 0.95)
    scale = min(1.0, math.ceil(100 * min(_WANTED_BOX / np.quantile(native, 0.25), large_boxes_fit)) / 100)
    reason = f"the median box would be {whole:.0f} pixels in a whole image at {size[0]}x{size[1]}"
    # Tiles cost several passes an image, so they must at least double the boxes.
    return Choice(scale if whole < _TILED_BELOW_BOX and scale * np.median(native) >= 2 * whole else 0.0, reason)


def _size(config: Config, train: ShardSet, machine: Machine) -> Choice:
    rows, (least, most) = train.box_sizes(), _sides(machine)
    if config.model.tile_scale:
        return Choice(least, "the size of a tile")
    longer_sides = rows[:, :2].max(axis=1)
    small_share = np.quantile(_box_sizes(rows[:, 2:]) / longer_sides, 0.25)
    side = max(least, min(_WANTED_BOX / small_share, np.median(longer_sides), most))
    size = _in_image_shape(rows, side)
    return Choice(list(size), f"the images' shape, with three boxes in four over {small_share * max(size):.0f} pixels")


def _batch_size(config: Config, _train: ShardSet, machine: Machine) -> Choice:
    if machine.has_gpus:
        least = config.train.reference_batch or 32
        return Choice(max(least, 16 * machine.ranks), f"16 images for each GPU, and {least} at least")
    return Choice(max(8, 4 * machine.ranks), "4 images for each CPU rank, and 8 at least")


def _freeze_until(config: Config, _train: ShardSet, machine: Machine) -> Choice:
    if not config.model.starts_trained:
        return Choice(0.0, "the backbone starts from random weights")
    if machine.has_gpus:
        return Choice(0.1, "a GPU has the time to train the backbone too")
    return Choice(1.0, "a CPU's time is better spent on more steps of the neck and head")


def _epochs(config: Config, train: ShardSet, machine: Machine) -> Choice:
    """Small datasets need more passes, but gain less from each further image seen."""
    samples = float(len(train))
    if tiling := Tiling.of(config.model.tile_scale, config.model.tile_overlap):
        tiles = np.median(train.box_sizes()[:, :2].prod(axis=1)) * tiling.scale**2 / math.prod(config.model.input_size)
        samples *= max(1, tiles)
    seen = max(600 * math.sqrt(samples), 12 * len(train)) * (3 if machine.has_gpus else 1)
    steps_per_epoch = max(1, len(train) // config.train.global_batch)
    steps = max(seen / config.train.global_batch, _LEAST_STEPS)
    return Choice(
        math.ceil(steps / steps_per_epoch), f"for {len(train):,} images on a {'GPU' if machine.has_gpus else 'CPU'}"
    )


def _sides(machine: Machine) -> tuple[int, int]:
    return _SIDES_ON_GPU if machine.has_gpus else _SIDES_ON_CPU


def _in_image_shape(rows: np.ndarray, longer_side: float) -> Size:
    """The smallest input that holds five images in six at this longer side."""
    shapes = rows[:, :2] / rows[:, :2].max(axis=1, keepdims=True)
    cells = np.ceil(np.quantile(shapes, 5 / 6, axis=0) * round(longer_side / _STRIDE) - 0.01).clip(min=1)
    return int(cells[0]) * _STRIDE, int(cells[1]) * _STRIDE


def _box_sizes(sides: np.ndarray) -> np.ndarray:
    return np.sqrt(sides.prod(axis=1))
