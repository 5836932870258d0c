"""Model files: safetensors with the card in the metadata. Loading one runs no code from it."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import atomic_write, local_copy
from pipeline.model.darknet.cfg import Cfg
from pipeline.model.darknet.parts import by_part, split_layers
from pipeline.model.darknet.weights import covered_layers, read_weights
from pipeline.model.network import Network
from pipeline.store.model_card import Header, ModelCard, read_header, require_plugin


def save_model(path: Place, card: ModelCard, weights: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    metadata = Header(card, sha256="").as_metadata()
    metadata["sha256"] = _digest(metadata, tensors)
    with atomic_write(path) as draft:
        # Written by us, not by `save_file`, so that it gets the usual permissions and a full disk is an OSError.
        draft.write_bytes(safetensors.torch.save(tensors, metadata))


@torch.random.fork_rng(devices=[])
def save_darknet_model(path: Path, cfg: Cfg, weights: Path, classes: list[str], category_ids: list[int]) -> None:
    architecture, layer_count = split_layers(cfg.layers)[0], covered_layers(cfg.layers, cfg.size, weights)
    network = Network(architecture, cfg.size)
    network.load_state_dict(network.state_dict() | read_weights(cfg.layers, cfg.size, weights, layer_count))
    save_model(path, ModelCard(architecture, classes, category_ids, cfg.size, cfg.resize), network.state_dict())


@torch.random.fork_rng(devices=[])  # Building the network draws first weights.
def load_model(path: Place, plugins: Collection[str] = ()) -> tuple[ModelCard, Network]:
    """`plugins` are the modules that the user allows the file to import."""
    header = read_header(path)
    require_plugin(header.card, plugins, path)
    try:
        with local_copy(path) as copy, safetensors.safe_open(copy, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is not a dict.
            if _digest(file.metadata(), tensors) != header.sha256:
                raise RuntimeError("its content does not match its hash")
        network = Network(header.card.architecture, header.card.size)
        network.load_state_dict(by_part(tensors, header.origins) if header.origins else tensors)
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged: {str(error).splitlines()[0]}. Copy it again.") from None
    return header.card, network.eval()


def _digest(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    """Over the metadata as text, so that a later release with more fields still finds the same hash."""
    described = {key: text for key, text in metadata.items() if key != "sha256"}
    digest = hashlib.sha256(msgspec.json.encode(described, order="sorted"))
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
