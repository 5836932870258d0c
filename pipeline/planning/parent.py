"""What a run takes over from the model file that it trains on from. A value that the user gave stays."""

from pipeline.config.schema import Config
from pipeline.data.classes import shared_classes
from pipeline.data.fitted_tones import WHITE
from pipeline.imaging.tones import AS_STORED, FULL_RANGE
from pipeline.model.names import name_of
from pipeline.model.specs import AnchorHead
from pipeline.planning.choices import Choice, Choices
from pipeline.store.model_card import is_model_file, model_path, read_header, require_plugin

# Of the recipe's rates. At the full ones, a trained model forgets more in the first steps than a short run restores.
_PEAK_FOR_KNOWN_CLASSES, _PEAK_WITH_NEW_CLASSES = 0.1, 0.25


def inherited(config: Config, classes: list[str] | None = None) -> Choices:
    """The rate is among them once the dataset's `classes` are known."""
    if not is_model_file(config.model.weights):
        return {}
    parent, reason = read_header(model_path(config.model.weights)).card, "as in the parent model"
    require_plugin(parent, config.model.allowed_plugins, config.model.weights)
    values: dict[str, object] = {"model.name": name_of(parent.architecture), "model.resize": parent.resize}
    if config.model.head:  # the recipe's
        values["model.head"] = "anchors" if isinstance(parent.architecture.head, AnchorHead) else "anchor-free"
    if not config.augment.multi_scale:  # A range of sizes belongs with the recipe's own size.
        values["model.size"] = parent.size[0] if parent.size[0] == parent.size[1] else list(parent.size)
    if parent.tiling:
        values |= {"model.tile_scale": parent.tiling.scale, "model.tile_overlap": parent.tiling.overlap}
    if parent.tones.pixel_range != FULL_RANGE:
        values["model.pixel_range"] = list(parent.tones.pixel_range or ())
    if parent.tones.background not in (AS_STORED.background, WHITE):
        values["model.background"] = parent.tones.background
    choices = {key: Choice(value, reason) for key, value in values.items()}
    known = len(shared_classes(parent.classes, classes or []))
    if classes and known and not config.given & {"optimizer.lr", "optimizer.backbone_lr"}:
        peak = _PEAK_FOR_KNOWN_CLASSES if known == len(classes) else _PEAK_WITH_NEW_CLASSES
        choices["schedule.peak"] = Choice(peak, f"the parent model knows {known} of the {len(classes)} classes")
    return {key: choice for key, choice in choices.items() if key not in config.given}
