"""Running a graph in ONNX Runtime: one of our files, or a network that is traced as it is loaded."""

import io
import logging
import os
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.imaging.images import Size
from pipeline.inference.cuda_graphs import Predict
from pipeline.inference.predictor import Predictor, difference

logger = logging.getLogger(__name__)

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It would report to Microsoft, from its import on.

_CUDA, _CPU, _ERRORS_ONLY = "CUDAExecutionProvider", "CPUExecutionProvider", 3
_SAME_AS_TORCH = 1e-3


def open_session(graph: bytes, device: str = "cpu") -> Any:
    """`device` is auto, cpu, cuda or cuda:N."""
    import onnxruntime

    (kind, _, index), options = device.partition(":"), onnxruntime.SessionOptions()
    has_cuda = _CUDA in onnxruntime.get_available_providers() and torch.cuda.is_available()
    if kind == "cuda" and not has_cuda:
        raise UserError("ONNX Runtime cannot use a GPU here. Install onnxruntime-gpu, or give the device cpu.")
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ERRORS_ONLY
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Decoding needs the cores between runs.
    on_gpu = [(_CUDA, {"device_id": int(index or 0)})] if has_cuda and kind != "cpu" else []
    return onnxruntime.InferenceSession(graph, options, providers=[*on_gpu, _CPU])


def network_feed(canvases: np.ndarray) -> dict[str, np.ndarray]:
    return {"images": np.divide(canvases.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")}


def session_predict(session: Any) -> Predict:
    """A CPU takes the images one by one, since its caches then hold the maps."""

    def run(canvases: Tensor) -> list[np.ndarray]:
        return session.run(None, network_feed(canvases.numpy()))

    def predict(canvases: Tensor) -> tuple[Tensor, Tensor]:
        outputs = map(run, canvases.split(len(canvases) if _CUDA in session.get_providers() else 1))
        corners, scores = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*outputs, strict=True))
        return corners, scores

    return predict


def traced_predict(predictor: Predictor, size: Size) -> Predict | None:
    """None if ONNX Runtime is missing or cannot give torch's outputs. The caller then stays with torch."""
    if not (find_spec("onnxruntime") and find_spec("onnx")):
        return None
    generator = torch.Generator().manual_seed(0)
    traced_on, checked_on = torch.randint(256, (2, 1, size[1], size[0], 3), dtype=torch.uint8, generator=generator)
    try:
        # torch's older exporter takes under a second, and its newer one over ten.
        with warnings.catch_warnings(action="ignore"):
            images, graph = traced_on.permute(0, 3, 1, 2) / 255, io.BytesIO()
            torch.onnx.export(predictor.eval(), (images,), graph, input_names=["images"], dynamo=False)  # type: ignore[arg-type]
        predict = session_predict(open_session(graph.getvalue()))
        return predict if difference(predict(checked_on), predictor.predict(checked_on)) <= _SAME_AS_TORCH else None
    except Exception as error:  # The exporter and the runtime raise many kinds, and a later torch may lack this one.
        logger.debug(f"Predicting in torch, since ONNX Runtime did not take the network: {error}")
        return None
