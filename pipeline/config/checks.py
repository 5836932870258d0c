"""What types alone cannot say about a config: ranges, lengths and settings that contradict each other."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, get_args

from pipeline.config.plugins import is_import_path
from pipeline.config.schema import BUILT_IN_LOSSES, Config, EvalConfig, Scorer, settings
from pipeline.errors import UserError, did_you_mean


def check_config(config: Config) -> None:
    for key, value, declared in settings(config):
        low, high = declared.metadata["low"], declared.metadata["high"]
        for number in _numbers(value):
            if not (low <= number <= high and math.isfinite(number)):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{key} cannot be {value}. Give a number {allowed}.")
    for problem in _contradictions(config):
        raise UserError(problem)


def eval_settings(defaults: EvalConfig, given: dict[str, Any]) -> EvalConfig:
    """The defaults with other values for some keys, checked."""
    for key in given.keys() - vars(defaults):
        raise UserError(f"Evaluation has no setting '{key}'.{did_you_mean(key, vars(defaults))}")
    changed = dataclasses.replace(defaults, **given)
    if isinstance(changed.size, tuple):
        changed.size = list(changed.size)
    if changed.scorer not in get_args(Scorer):
        raise UserError(f"eval.scorer cannot be '{changed.scorer}'. Use {' or '.join(get_args(Scorer))}.")
    check_config(Config(eval=changed))
    return changed


def check_ranks(config: Config, ranks: int) -> None:
    if config.train.batch_size is not None and config.train.batch_size < ranks:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is smaller than the {ranks} ranks, so one would have no "
            f"image. It is the batch of the whole job: raise it to {ranks} or more, or use fewer ranks."
        )


def _numbers(value: object) -> Iterator[float]:
    if isinstance(value, list):
        for item in value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value


def _contradictions(config: Config) -> Iterator[str]:
    model, scales, tracking = config.model, config.augment.multi_scale, config.tracking
    for key, size in (("model.size", model.size), ("eval.size", config.eval.size)):
        if isinstance(size, list) and len(size) != 2:
            yield f"{key}={size} is not a size. Give one number or [width,height]."
    if any(len(anchor) != 2 for anchor in model.anchors):
        yield "model.anchors holds something other than pairs. Write [[width,height],[width,height],...]."
    if model.pixel_range and (len(model.pixel_range) != 2 or model.pixel_range[0] >= model.pixel_range[1]):
        yield f"model.pixel_range={model.pixel_range} is not a range. Write [black,white], such as [0,4095]."
    if isinstance(classes := config.data.classes, dict) and not all(name.strip() for name in classes.values()):
        yield f"data.classes={classes} lacks a new name. Write {{old: new}}, with a space after each colon."
    if scales and (len(scales) != 2 or scales[0] > scales[1]):
        yield f"augment.multi_scale={scales} is not a range. Write [least,most], such as [320,608]."
    if config.train.freeze_batch_norm and not model.weights:
        yield "train.freeze_batch_norm=true would keep statistics that were never measured. Give model.weights."
    if config.train.freeze_backbone and not (model.starts_trained or model.is_custom):
        yield "train.freeze_backbone=true would keep random weights. Give model.weights or a pretrained backbone."
    if config.loss.name not in BUILT_IN_LOSSES and not is_import_path(config.loss.name):
        yield f"loss.name cannot be '{config.loss.name}'. Use {', '.join(BUILT_IN_LOSSES)} or an import path."
    if config.optimizer.name == "nesterov" and not config.optimizer.momentum:
        yield "optimizer.name=nesterov needs momentum. Raise optimizer.momentum above 0, or use sgd."
    if re.search(r"[/\\#?%:]|.{129}", tracking.project):
        yield f"tracking.project='{tracking.project}' is refused by W&B. Use up to 128 characters, none of /\\#?%:"
    if any(not 1 <= len(tag) <= 64 for tag in tracking.tags):
        yield f"tracking.tags={tracking.tags} is refused by W&B. Give each tag 1 to 64 characters."
