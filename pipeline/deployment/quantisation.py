"""Static int8 quantisation, with ranges that are measured on training images.

Some networks, such as MobileNets, lose much of their AP when their first layers are rounded. So ever more of the first
convolutions stay in fp32, until the AP on those images is close to the original's.
"""

import dataclasses
import itertools
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto
from onnxruntime import quantization

from pipeline.config.schema import EvalConfig
from pipeline.data.shard_reader import ShardSet
from pipeline.data.splits import open_for_calibration
from pipeline.evaluation.detection import detect_all
from pipeline.evaluation.scene import detection_limit
from pipeline.evaluation.scoring import score_scene
from pipeline.inference.detector import Detector
from pipeline.inference.onnx_runtime import network_feed, open_session, session_predict

logger = logging.getLogger(__name__)

_CALIBRATION_CANVASES, _SCORED_IMAGES, _SCORED_CANVASES = 64, 256, 1024
_SHARES_IN_FP32 = (0, 0.05, 0.15, 0.3, 0.5, 0.7)
_ALLOWED_LOSS = 0.005
_INTEGER_OPERATORS = ["Conv", "Relu", "Clip", "LeakyRelu", "Add", "Concat", "MaxPool", "Resize"]


class _Canvases(quantization.CalibrationDataReader):
    def __init__(self, canvases: list[np.ndarray]) -> None:
        self._feeds = (network_feed(canvas[None]) for canvas in canvases)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def quantised(graph: ModelProto, detector: Detector, data: str) -> ModelProto:
    shards, canvases = _sample(detector, open_for_calibration(data))
    body, original = _body(graph.graph), _ap(graph, detector, shards)
    convs = [index for index, node in enumerate(body) if node.op_type == "Conv"]
    for share in _SHARES_IN_FP32:
        kept = round(share * len(convs))
        rounded = _quantise(graph, body[convs[kept] :], canvases)
        ap = _ap(rounded, detector, shards)
        logger.info(
            f"With the first {kept} of {len(convs)} convolutions in fp32, AP on {len(shards)} calibration images goes "
            f"from {original:.4f} to {ap:.4f}."
        )
        if ap >= original - _ALLOWED_LOSS:
            return rounded
    logger.warning(f"This model loses {original - ap:.4f} AP in int8. If that is too much, export it in fp32.")
    return rounded


def _sample(detector: Detector, shards: ShardSet) -> tuple[ShardSet, list[np.ndarray]]:
    """The images to score, and canvases from all over them. Shards hold their images in a shuffled order."""
    tiles = detector.prepare(next(iter(shards)).image).count
    count = min(len(shards), _SCORED_IMAGES, max(1, _SCORED_CANVASES // tiles))
    shards = shards.part(slice(0, count))
    canvases = (canvas for sample in shards for canvas, _ in detector.prepare(sample.image).canvases)
    return shards, list(itertools.islice(canvases, 0, None, max(1, count * tiles // _CALIBRATION_CANVASES)))


def _body(graph: GraphProto) -> list[NodeProto]:
    """The nodes that lead to a convolution. The last convolutions and the decoding need all their precision."""
    needed: set[str] = set()
    body = []
    for node in reversed(graph.node):
        if is_inside := not needed.isdisjoint(node.output):
            body.append(node)
        if is_inside or node.op_type == "Conv":
            needed.update(node.input)
    return body[::-1]


def _quantise(graph: ModelProto, nodes: list[NodeProto], canvases: list[np.ndarray]) -> ModelProto:
    with tempfile.TemporaryDirectory(prefix="yolov3-") as scratch, _without_advice():
        onnx.save(graph, source := Path(scratch, "fp32.onnx"))
        quantization.quantize_static(
            source,
            target := Path(scratch, "int8.onnx"),
            _Canvases(canvases),
            op_types_to_quantize=_INTEGER_OPERATORS,
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,  # 7-bit weights, since sums of products overflow on CPUs that lack VNNI
        )
        return onnx.load(target)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser asks the root logger to optimise the graph first, which the exporter has done."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _ap(graph: ModelProto, detector: Detector, shards: ShardSet) -> float:
    predict, limit = session_predict(open_session(graph.SerializeToString())), detection_limit(shards.box_counts())
    detector = dataclasses.replace(detector, predict=predict, conf=EvalConfig().conf, max_detections=limit)
    return score_scene(detect_all(detector, shards), max_detections=limit)["AP"] or 0.0
