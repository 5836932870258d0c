"""From the `model` settings and a dataset to the description of the network that is trained."""

import math
from pathlib import Path

from msgspec.structs import replace

from pipeline.config.schema import TIMM_PREFIX, Config, ModelConfig
from pipeline.data.anchors import fit_anchors, sizes_in_input
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError
from pipeline.imaging.tiling import Tiling
from pipeline.imaging.tones import Tones
from pipeline.loss import AnchorLoss
from pipeline.loss.factory import named_loss
from pipeline.model import specs
from pipeline.model.builtins import neck_and_head
from pipeline.model.custom_backbone import describe_custom
from pipeline.model.darknet.parts import split_after_backbone, split_layers
from pipeline.model.darknet.weights import covered_layers
from pipeline.model.names import darknet_layers, is_cfg
from pipeline.model.shapes import check_sides, check_size, feature_shapes
from pipeline.model.specs import AnchorFreeHead, AnchorHead, Architecture
from pipeline.planning.initial_weights import trained_classes
from pipeline.store.model_card import ModelCard, is_model_file, model_path, read_header

_COCO_CLASSES = 80
_DARKNET_53_PARAMETERS, _DARKNET_53_WIDTH = 40e6, 128  # the width of YOLOv3's neck at stride 8


def named_architecture(model: ModelConfig, with_anchors: bool = False) -> Architecture:
    """The network of `model.name`, with its own classes or COCO's. `with_anchors` says that the loss needs them."""
    anchor_free = model.head == "anchor-free" or not (with_anchors or model.needs_anchors)
    if model.is_custom:
        check_sides(specs.FEATURE_STRIDES[-1], model.input_size, "model.size")
        return _on_backbone(*describe_custom(model.name, model.input_size), anchor_free, model.width)
    if model.name.startswith(TIMM_PREFIX):
        from pipeline.model.backbone import describe_timm  # timm takes seconds to import.

        described = describe_timm(model.name.removeprefix(TIMM_PREFIX), model.input_size, with_detail=anchor_free)
        return _on_backbone(*described, anchor_free, model.width)
    architecture, _ = split_layers(darknet_layers(model.name))
    if model.head != "anchor-free":
        if model.width:
            raise UserError(f"model.width does not apply to {model.name}, whose layers are fixed. Leave it out.")
        return architecture
    narrowest = min(shape.channels for shape in feature_shapes(architecture, model.input_size)[1])
    head = AnchorFreeHead(architecture.head.classes, model.width or min(narrowest, _DARKNET_53_WIDTH))
    return replace(architecture, head=head)


def _on_backbone(
    backbone: specs.TimmBackbone | specs.CustomBackbone, parameters: int, anchor_free: bool, width: int | None
) -> Architecture:
    """With a neck and a head that are sized to it."""
    relative_size = parameters / _DARKNET_53_PARAMETERS
    if anchor_free:
        width = width or _rounded_width(_DARKNET_53_WIDTH * relative_size**0.25)
        return Architecture(backbone, specs.PathAggregation(width), AnchorFreeHead(_COCO_CLASSES, width))
    # This neck's weights grow as the square of its width, so it keeps YOLOv3's proportion to the backbone.
    width = width or _rounded_width(_DARKNET_53_WIDTH * math.sqrt(relative_size))
    _, neck, head, _ = split_after_backbone(neck_and_head(3, stride_8=0, stride_16=1, width=width), start=3)
    return Architecture(backbone, neck, head)


def _rounded_width(channels: float) -> int:
    return 32 * max(1, round(channels / 32))


def checked_architecture(config: Config) -> Architecture:
    """The network as its source describes it, once the other settings are known to suit it."""
    model, loss = config.model, named_loss(config.loss.name)
    if is_model_file(model.weights):
        architecture = read_header(model_path(model.weights)).card.architecture
    else:
        architecture = named_architecture(model, with_anchors=bool(loss and loss.needs_anchors))
    check_size(architecture, model.input_size, "model.size")
    for side in config.augment.multi_scale:
        check_size(architecture, (side, side), "augment.multi_scale")
    _check_head(model, architecture.head)
    if loss and loss.needs_anchors != isinstance(architecture.head, AnchorHead):
        raise UserError(
            f"loss.name={config.loss.name} does not suit this network's head. Leave it out, or train a new network "
            f"with model.head={'anchors' if loss.needs_anchors else 'anchor-free'}."
        )
    if model.weights and not is_model_file(model.weights):
        if not isinstance(architecture.backbone, specs.Graph):
            raise UserError(
                f"model.weights: Darknet weights do not fit {model.name}. Set model.name to their built-in or cfg."
            )
        covered_layers(darknet_layers(model.name), model.input_size, Path(model.weights), backbone_suffices=True)
    return architecture


def _check_head(model: ModelConfig, head: AnchorHead | AnchorFreeHead) -> None:
    is_anchor_free = isinstance(head, AnchorFreeHead)
    if is_model_file(model.weights) and (model.width or model.head == ("anchors" if is_anchor_free else "anchor-free")):
        raise UserError(f"{model.weights} brings its own network. Leave out model.head and model.width.")
    if is_anchor_free and (model.anchors or model.fit_anchors):
        raise UserError(
            "An anchor-free head takes no model.anchors or model.fit_anchors. "
            "Leave those out, or train a new network with model.head=anchors."
        )
    if isinstance(head, AnchorHead) and model.anchors and len(model.anchors) != head.anchor_count:
        raise UserError(
            f"model.anchors has {len(model.anchors)} anchors. Give the {head.anchor_count} that the network has."
        )


def design_model(config: Config, train: ShardSet) -> ModelCard:
    """Fit the head to the dataset."""
    model, classes, architecture = config.model, train.manifest.classes, checked_architecture(config)
    tiling, head = Tiling.of(model.tile_scale, model.tile_overlap), architecture.head
    if isinstance(head, AnchorHead):
        has_own_geometry = bool(trained_classes(model, classes)) or is_cfg(model.name)
        anchors = tuple((width, height) for width, height in model.anchors)
        if not anchors and (not has_own_geometry if model.fit_anchors is None else model.fit_anchors):
            sizes = sizes_in_input(train.box_sizes(), model.input_size, model.resize, tiling)
            anchors = tuple(fit_anchors(sizes, head.anchor_count))
        # The default loss also trains the cells beside a centre, so they must be able to reach it.
        scale_xy = (
            None
            if has_own_geometry
            else 2.0
            if issubclass(named_loss(config.loss.name) or AnchorLoss, AnchorLoss)
            else 1.0
        )
        head = head.refitted(len(classes), anchors, scale_xy)
    else:
        head = replace(head, classes=len(classes))
    architecture = replace(architecture, head=head)
    check_size(architecture, model.input_size, "model.size")
    tones = Tones.of(model.pixel_range, model.background)
    return ModelCard(architecture, classes, train.manifest.category_ids, model.input_size, model.resize, tiling, tones)
