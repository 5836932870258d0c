"""A model file as other tools' files."""

import logging
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from pipeline.errors import UserError
from pipeline.filesystem.files import atomic_write
from pipeline.imaging.tones import FULL_RANGE
from pipeline.inference.onnx import export_onnx
from pipeline.model.darknet.cfg import Cfg, format_cfg
from pipeline.model.darknet.parts import join_layers
from pipeline.model.darknet.weights import write_weights
from pipeline.store.model_card import SUFFIX, ModelCard
from pipeline.store.model_file import load_model

logger = logging.getLogger(__name__)


def export_darknet(model: Path, out: Path, plugins: Collection[str]) -> None:
    card, network = load_model(model, plugins)
    text = format_cfg(Cfg(join_layers(card.architecture), card.size, card.resize))
    with ExitStack() as drafts:
        cfg, weights, names = (
            drafts.enter_context(atomic_write(out / f"{model.stem}{suffix}"))
            for suffix in (".cfg", ".weights", ".names")
        )
        cfg.write_text(text, "utf-8")
        write_weights(network, weights)
        names.write_text("".join(f"{' '.join(name.split()) or '_'}\n" for name in card.classes), "utf-8")
    logger.info(f"Wrote {out / model.stem}.cfg, .weights and .names. {_preprocessing(card)}")


def export_to_onnx(model: Path, out: Path, plugins: Collection[str]) -> None:
    if out.is_dir() or out.suffix.lower() == SUFFIX:
        raise UserError(f"{out} is not a place for an ONNX model. Name a file such as {model.stem}.onnx.")
    card, network = load_model(model, plugins)
    difference = export_onnx(network, card, out)
    logger.info(f"Wrote {out}. ONNX Runtime agrees with torch to {difference:.1e}. {_preprocessing(card)}")


def _preprocessing(card: ModelCard) -> str:
    ends = card.tones.pixel_range
    depth = "" if ends == FULL_RANGE else f"Spread 16-bit values from {ends or 'the least to the most'} over 0 to 255. "
    if card.tiling is None:
        return f"{depth}Resize images by {card.resize}."
    return (
        depth
        + f"It takes one tile: scale images by {card.tiling.scale:g}, and cut tiles of {card.size[0]}x{card.size[1]}."
    )
