"""Writing a model file as ONNX or as Darknet's files. An ONNX file is checked before it is put in place."""

import logging
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import get_args

import torch

from pipeline.config.schema import as_size
from pipeline.errors import UserError, missing_extra
from pipeline.evaluation.evaluator import DataChoice, Evaluator
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import atomic_write
from pipeline.imaging.tones import FULL_RANGE
from pipeline.inference.detector import Detector, overridden
from pipeline.inference.end_to_end import THRESHOLDS
from pipeline.inference.onnx_runtime import open_session, session_predict
from pipeline.inference.predictor import Predictor, difference
from pipeline.model.darknet.cfg import Cfg, format_cfg
from pipeline.model.darknet.parts import join_layers
from pipeline.model.darknet.weights import write_weights
from pipeline.store.model_card import SUFFIX, Card
from pipeline.store.model_file import load_model
from pipeline.store.onnx_card import OnnxCard, OnnxPrecision, is_onnx_file
from pipeline.store.results import as_text

logger = logging.getLogger(__name__)

_TOLERANCE = {"fp32": 2e-3, "fp16": 0.1, "int8": 2e-3}  # For int8 it is of the graph that is then quantised.


@dataclass(frozen=True)
class OnnxOptions:
    precision: OnnxPrecision = "fp32"
    data: str = ""
    end_to_end: bool = False
    thresholds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.precision not in get_args(OnnxPrecision):
            raise UserError(f"The precision of an export cannot be '{self.precision}'. Use fp32, fp16 or int8.")
        if self.precision == "int8" and not self.data:
            raise UserError("int8 is calibrated on images like yours. Name the model's dataset with --data.")
        if unknown := self.thresholds.keys() - set(THRESHOLDS):
            raise UserError(f"An export has no option {min(unknown)}. The thresholds are {', '.join(THRESHOLDS)}.")
        if self.thresholds and not self.end_to_end:
            raise UserError(f"{min(self.thresholds)} is for NMS, which only --end-to-end has. Add that, or drop it.")


def export_darknet(model: Place, out: Place, size: int | Sequence[int] | None, plugins: Collection[str]) -> None:
    card, network = load_model(model, plugins)
    card = overridden(card, size)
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


def export_onnx(
    model: Place, out: Place, size: int | Sequence[int] | None, plugins: Collection[str], options: OnnxOptions
) -> None:
    if out.is_dir() or out.name.lower().endswith(SUFFIX) or (options.data and not is_onnx_file(out)):
        raise UserError(f"{out} is not a place for an ONNX model. Name a file such as {model.stem}.onnx.")
    if not (find_spec("onnxruntime") and find_spec("onnxscript")):
        raise missing_extra("ONNX export", "onnx")
    from pipeline.deployment.onnx_graph import as_file, end_to_end_graph, plain_graph
    from pipeline.deployment.quantisation import quantised

    own, network = load_model(model, plugins)
    own, precision = overridden(own, size), options.precision
    card = OnnxCard(
        own.classes, own.category_ids, own.size, own.resize, own.tiling, own.tones, precision, options.end_to_end
    )
    predictor = Predictor(network, card.size, torch.device("cpu"), torch.float32)
    detector = Detector(card, predictor.predict, **options.thresholds)  # type: ignore[arg-type]
    sized = {} if size is None else {"size": list(as_size(size))}
    evaluator = Evaluator.open(DataChoice(options.data), sized, plugins, "cpu") if options.data else None

    shape, generator = (3, card.size[1], card.size[0], 3), torch.Generator().manual_seed(0)
    canvases = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    expected = predictor.predict(canvases)
    if precision == "fp16":
        predictor = Predictor(network, card.size, torch.device("cpu"), torch.float16)
    graph = plain_graph(predictor, card.size)
    found = difference(session_predict(open_session(graph.SerializeToString()))(canvases), expected)
    if not found <= _TOLERANCE[precision]:
        raise UserError(
            f"{out} was not written: ONNX Runtime's outputs differ from torch's by {found:.2g}. "
            "Check that the model predicts well in fp32, export in fp32, and upgrade onnxscript and onnxruntime."
        )
    if precision == "int8":
        graph = quantised(graph, detector, options.data)
    if options.end_to_end:
        graph = end_to_end_graph(graph, card, detector.conf, detector.iou, detector.max_detections)
    with atomic_write(out) as draft:
        draft.write_bytes(as_file(graph, card))
        open_session(draft.read_bytes())
    agreement = "" if precision == "int8" else f" ONNX Runtime agrees with torch to {found:.1e}."
    logger.info(f"Wrote {out}, {out.stat().st_size / 1e6:.1f} MB.{agreement} {_preprocessing(card)}")
    if evaluator:
        before, after = (as_text(evaluator.score(path, None)["AP"]) for path in (model, out))
        logger.info(f"AP is {after} in {precision}, and {before} for the model file.")


def _preprocessing(card: Card) -> str:
    ends = card.tones.pixel_range
    depth = "" if ends == FULL_RANGE else f"Spread 16-bit values from {ends or 'the least to the most'} over 0 to 255. "
    if isinstance(card, OnnxCard) and card.end_to_end:
        return f"{depth}It takes an RGB image of any size."
    if card.tiling is None:
        return f"{depth}Resize images by {card.resize}."
    width, height = card.size
    return f"{depth}It takes one tile: scale images by {card.tiling.scale:g}, and cut tiles of {width}x{height}."
