"""From the `model` settings and a dataset to the network that training starts from."""

from pathlib import Path

import torch

from pipeline.config.schema import TIMM_PREFIX, Config, ModelConfig
from pipeline.data.anchors import fit_anchors, sizes_in_input
from pipeline.data.classes import ClassMatch, match_classes
from pipeline.data.shard_reader import ShardSet
from pipeline.errors import UserError, nearest
from pipeline.images import Size
from pipeline.model import specs
from pipeline.model.builtins import BUILT_INS
from pipeline.model.darknet.cfg import read_cfg
from pipeline.model.darknet.weights import covered_layers, read_weights
from pipeline.model.graph import Network
from pipeline.model.shapes import check_size, output_shapes
from pipeline.store.model_card import SUFFIX, ModelCard, read_header
from pipeline.store.model_file import load_model


def is_cfg(name: str) -> bool:
    return name.lower().endswith(".cfg")


def is_model_file(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def named_layers(name: str, size: Size) -> specs.Layers:
    if is_cfg(name):
        return read_cfg(Path(name)).layers
    if name.startswith(TIMM_PREFIX):
        from pipeline.model.backbone import timm_layers  # timm takes seconds to import.

        return timm_layers(name.removeprefix(TIMM_PREFIX), size)
    if name not in BUILT_INS:
        raise UserError(
            f"model.name: there is no model '{name}'. Did you mean {nearest(name, BUILT_INS)}? "
            f"Use {', '.join(BUILT_INS)}, a .cfg path or timm/<name>."
        )
    return BUILT_INS[name]()


def checked_layers(config: Config) -> specs.Layers:
    """The network as its source describes it, once the other settings are known to suit it."""
    model = config.model
    from_file = is_model_file(model.weights)
    layers = read_header(Path(model.weights)).card.layers if from_file else named_layers(model.name, model.input_size)
    check_size(layers, model.input_size, "model.size")
    for side in config.augment.multi_scale:
        check_size(layers, (side, side), "augment.multi_scale")
    output_shapes(layers, model.input_size)
    fixed_size = layers[0].fixed_size if isinstance(layers[0], specs.TimmBackbone) else None
    if fixed_size and (fixed_size != model.input_size or config.augment.multi_scale):
        raise UserError(
            f"This backbone takes one input size. Set model.size={list(fixed_size)} and augment.multi_scale=[]."
        )
    if model.anchors and len(model.anchors) != _anchor_count(layers):
        raise UserError(
            f"model.anchors has {len(model.anchors)} anchors. Give the {_anchor_count(layers)} that the network has."
        )
    if model.weights and not from_file:
        if isinstance(layers[0], specs.TimmBackbone):
            raise UserError(f"model.weights: Darknet weights do not fit {model.name}. Use a built-in or a cfg.")
        covered_layers(layers, model.input_size, Path(model.weights), backbone_suffices=True)
    return layers


def design_model(config: Config, layers: specs.Layers, train: ShardSet) -> ModelCard:
    """Fit the heads to the dataset."""
    model, classes = config.model, train.manifest.classes
    has_own_geometry = _trained_head(model, layers, classes) is not None or is_cfg(model.name)
    anchors = tuple((width, height) for width, height in model.anchors)
    if not anchors and (not has_own_geometry if model.fit_anchors is None else model.fit_anchors):
        sizes = sizes_in_input(train.box_sizes(), model.input_size, model.resize)
        anchors = tuple(fit_anchors(sizes, _anchor_count(layers)))
    # The default loss also trains the cells beside a centre, so they must be able to reach it.
    scale_xy = None if has_own_geometry else 2.0 if config.loss.name == "default" else 1.0
    layers = specs.with_heads(layers, len(classes), anchors, scale_xy)
    output_shapes(layers, model.input_size)
    return ModelCard(layers, classes, train.manifest.category_ids, model.input_size, model.resize)


def initialise(network: Network, model: ModelConfig, classes: list[str]) -> str:
    """Give a new network its first weights, and say where they came from."""
    network.start_from_priors()
    if model.downloads_backbone:
        network.blocks[0].download_weights()  # type: ignore[operator]
        return f"Loaded the pretrained backbone {model.name}; the neck and heads are new."
    if not model.weights:
        hint = " For a pretrained backbone, give model.weights or a timm/<name>." if model.pretrained else ""
        return f"Starting from random weights.{hint}"

    path = Path(model.weights)
    if is_model_file(model.weights):
        source = load_model(path)[1]
        count = len(source.layers)
    else:
        source = Network(named_layers(model.name, model.input_size), model.input_size)
        count = covered_layers(source.layers, model.input_size, path, backbone_suffices=True)
        read_weights(source, path, count)
    match = _trained_head(model, source.layers, classes)
    for index in range(count):
        if index + 1 not in network.heads:
            network.blocks[index].load_state_dict(source.blocks[index].state_dict())
        elif match:
            _copy_head(source.blocks[index], network.blocks[index], match)
    if count < len(network.layers):
        return f"Loaded the first {count} of {len(network.layers)} layers from {path}; the rest are new."
    if match is None:
        return f"Loaded the {count}-layer network in {path}, with a new head for {len(classes)} classes."
    renamed = f" Classes are matched by order, taking {', '.join(match.differences)}." if match.differences else ""
    return f"Loaded the {count}-layer network in {path}, with its head.{renamed}"


def _anchor_count(layers: specs.Layers) -> int:
    return max(len(head.anchors) for head in specs.heads(layers).values())


def _trained_head(model: ModelConfig, layers: specs.Layers, classes: list[str]) -> ClassMatch | None:
    """How the head in `model.weights` serves the dataset's classes, if there is one and it does."""
    path = Path(model.weights)
    if is_model_file(model.weights):
        return match_classes(read_header(path).card.classes, classes)
    if not model.weights or covered_layers(layers, model.input_size, path, backbone_suffices=True) < len(layers):
        return None
    # Darknet weights carry no names, so only the count can be compared.
    same_count = all(head.classes == len(classes) for head in specs.heads(layers).values())
    return match_classes(classes, classes) if same_count else None


def _copy_head(source: torch.nn.Module, target: torch.nn.Module, match: ClassMatch) -> None:
    """Copy an output convolution, putting its classes in the dataset's order."""
    fields = torch.cat([torch.arange(specs.BOX_FIELDS), specs.BOX_FIELDS + torch.tensor(match.dataset_index).argsort()])
    target.load_state_dict(
        {
            name: tensor.unflatten(0, (-1, len(fields)))[:, fields].flatten(0, 1) if tensor.ndim else tensor
            for name, tensor in source.state_dict().items()
        }
    )
