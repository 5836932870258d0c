"""The weights that a new run starts from."""

from pathlib import Path

from torch import Tensor

from pipeline.config.schema import ModelConfig
from pipeline.data.classes import paired_classes
from pipeline.model import specs
from pipeline.model.darknet.weights import covered_layers, read_weights
from pipeline.model.names import darknet_layers
from pipeline.model.network import Network
from pipeline.store.model_card import is_model_file, model_path, read_header
from pipeline.store.model_file import load_model


def initialise(network: Network, model: ModelConfig, classes: list[str]) -> str:
    """Give a new network its first weights, and say where they came from."""
    network.head.start_from_priors()
    if model.downloads_backbone:
        network.backbone.load_pretrained()
        return f"Loaded the pretrained backbone {model.name}; the neck and head are new."
    if model.is_custom and not model.weights:
        return f"The backbone {model.name} has its own first weights; the neck and head are new."
    if not model.weights:
        hint = " For a pretrained backbone, give model.weights or a timm/<name>." if model.pretrained else ""
        return f"Starting from random weights.{hint}"

    path = model.weights
    if is_model_file(path):
        _, parent = load_model(model_path(path), model.allowed_plugins)
        weights, loaded = parent.state_dict(), "the network in"
    else:
        layers = darknet_layers(model.name)
        count = covered_layers(layers, model.input_size, Path(path), backbone_suffices=True)
        weights = read_weights(layers, model.input_size, Path(path), count)
        loaded = f"the first {count} of {len(layers)} layers from" if count < len(layers) else "the network in"
    for name in ("backbone", "neck"):
        part = network.get_submodule(name)
        part.load_state_dict(part.state_dict() | _of_part(weights, name))

    kept = trained_classes(model, classes)
    # Without a class in common, an anchor head gets new anchors, and its box rows would not suit them.
    if kept or (is_model_file(model.weights) and isinstance(network.architecture.head, specs.AnchorFreeHead)):
        network.head.load_for_classes(_of_part(weights, "head"), kept)
    if len(kept) == len(classes):
        return f"Loaded {loaded} {path}, with its head."
    if kept:
        return f"Loaded {loaded} {path}, with its head for {len(kept)} of the {len(classes)} classes."
    return f"Loaded {loaded} {path}, with a new head for {len(classes)} classes."


def trained_classes(model: ModelConfig, classes: list[str]) -> dict[int, int]:
    """For each of the dataset's classes that the head in `model.weights` knows, its index there."""
    path = model.weights
    if is_model_file(path):
        return paired_classes(read_header(model_path(path)).card.classes, classes)
    if not model.weights or model.head == "anchor-free":
        return {}
    layers = darknet_layers(model.name)
    is_whole = covered_layers(layers, model.input_size, Path(path), backbone_suffices=True) == len(layers)
    # Darknet weights carry no names, so only the count can be compared.
    same_count = all(yolo.classes == len(classes) for yolo in specs.yolo_layers(layers).values())
    return {index: index for index in range(len(classes))} if is_whole and same_count else {}


def _of_part(weights: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{part}."): tensor for name, tensor in weights.items() if name.startswith(f"{part}.")}
