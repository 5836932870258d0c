"""`yolov3 import` and `yolov3 export`: between a model file and other tools' files."""

from contextlib import ExitStack
from pathlib import Path

from pipeline.errors import UserError
from pipeline.files import published, read_lines
from pipeline.images import Resize
from pipeline.inference.onnx import export_onnx
from pipeline.model.darknet.cfg import Cfg, format_cfg, read_cfg
from pipeline.model.darknet.parts import join_layers, split_layers
from pipeline.model.darknet.weights import covered_layers, read_weights, write_weights
from pipeline.model.network import Network
from pipeline.store.model_card import SUFFIX, ModelCard
from pipeline.store.model_file import load_model, save_model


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


def export_darknet(model: Path, out: Path) -> None:
    card, network = load_model(model)
    text = format_cfg(Cfg(join_layers(card.architecture), card.size, card.resize))
    with ExitStack() as drafts:
        cfg, weights, names = (
            drafts.enter_context(published(out / f"{model.stem}{suffix}")) for suffix in (".cfg", ".weights", ".names")
        )
        cfg.write_text(text, "utf-8")
        write_weights(network, weights)
        names.write_text("".join(f"{' '.join(name.split()) or '_'}\n" for name in card.classes), "utf-8")
    print(f"Wrote {out / model.stem}.cfg, .weights and .names. {_preprocessing(card)}")


def export_to_onnx(model: Path, out: Path) -> None:
    if out.is_dir() or out.suffix.lower() == SUFFIX:
        raise UserError(f"{out} is not a place for an ONNX model. Name a file such as {model.stem}.onnx.")
    card, network = load_model(model)
    difference = export_onnx(network, card, out)
    print(f"Wrote {out}. ONNX Runtime agrees with torch to {difference:.1e}. {_preprocessing(card)}")


def _preprocessing(card: ModelCard) -> str:
    if card.tiling is None:
        return f"Resize images by {card.resize}."
    return f"It takes one tile: scale images by {card.tiling.scale:g}, and cut tiles of {card.size[0]}x{card.size[1]}."
