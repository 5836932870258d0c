"""`yolov3 import`: a model file from Darknet's files."""

from pathlib import Path

from pipeline.errors import UserError
from pipeline.filesystem.files import read_lines
from pipeline.imaging.images import Resize
from pipeline.model.darknet.cfg import read_cfg
from pipeline.model.darknet.parts import split_layers
from pipeline.model.darknet.weights import covered_layers, read_weights
from pipeline.model.network import Network
from pipeline.store.model_card import SUFFIX, ModelCard
from pipeline.store.model_file import save_model


def import_darknet(cfg_file: Path, weights: Path, out: Path, names_file: Path | None, resize: Resize | None) -> None:
    if out.suffix.lower() != SUFFIX:
        raise UserError(f"{out}: a model file's name ends in {SUFFIX}. Use {out.with_suffix(SUFFIX)}.")
    cfg = read_cfg(cfg_file)
    architecture, _ = split_layers(cfg.layers)
    count = architecture.head.classes
    names = [name for _, name in read_lines(names_file)] if names_file else [str(index) for index in range(count)]
    if len(names) != count:
        raise UserError(
            f"{names_file} has {len(names)} names, and {cfg_file} has {count} classes. Give one name a line."
        )
    layer_count = covered_layers(cfg.layers, cfg.size, weights)
    network = Network(architecture, cfg.size)
    network.load_state_dict(network.state_dict() | read_weights(cfg.layers, cfg.size, weights, layer_count))
    card = ModelCard(architecture, names, list(range(count)), cfg.size, resize or cfg.resize)
    save_model(out, card, network.state_dict())
    print(f"Wrote {out}: {layer_count} layers, {count} classes, {card.resize} to {cfg.size[0]}x{cfg.size[1]}")
