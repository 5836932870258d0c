"""ONNX export, with decoding inside the graph, checked against torch before the file is put in place."""

import json
import logging
import warnings
from pathlib import Path

import msgspec
import torch

from pipeline.errors import UserError, missing_extra
from pipeline.filesystem.files import atomic_write
from pipeline.imaging.images import PADDING
from pipeline.inference.predictor import Predictor
from pipeline.model.network import Network
from pipeline.store.model_card import ModelCard

VERSION = 1
_TOLERANCE = 2e-3  # of a score, or of a box's own extent


def export_onnx(network: Network, card: ModelCard, path: Path) -> float:
    """Write the file, and return its largest difference from torch."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  # torch's exporter needs it.
    except ImportError:
        raise missing_extra("ONNX export", "onnx") from None

    predictor = Predictor(network, card.size, torch.device("cpu"), torch.float32).eval()
    images = torch.rand(3, 3, card.size[1], card.size[0], generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            predictor,
            (images[:2],),  # Traced at one batch size and checked at another.
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update({key: json.dumps(value) for key, value in _metadata(card).items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported it.
    with atomic_write(path) as draft:
        program.save(draft, external_data=False)
        session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        corners, scores = map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
        our_corners, our_scores = predictor(images)
        extent = our_corners.abs().amax(dim=2, keepdim=True).clamp(min=max(card.size))
        difference = float(
            torch.maximum(((corners - our_corners) / extent).abs().max(), (scores - our_scores).abs().max())
        )
        if not difference <= _TOLERANCE:
            raise UserError(
                f"{path} was not written: ONNX Runtime's outputs differ from torch's by {difference:.2g}. "
                "Check that the model predicts well in fp32, and upgrade onnxscript and onnxruntime."
            )
    return difference


def _metadata(card: ModelCard) -> dict[str, object]:
    preprocessing = {"size": card.size, "resize": card.resize, "padding": PADDING, "channels": "RGB", "divide_by": 255}
    preprocessing |= msgspec.to_builtins(card.tones)
    if card.tiling:
        preprocessing["tiling"] = msgspec.to_builtins(card.tiling)
    return {
        "version": VERSION,
        "classes": card.classes,
        "category_ids": card.category_ids,
        "preprocessing": preprocessing,
    }
