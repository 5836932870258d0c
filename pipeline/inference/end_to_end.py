"""A detector whose ONNX graph does all the work, from a decoded image to its boxes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.config.schema import MAX_DETECTIONS
from pipeline.imaging.images import ImageSource, Placement, load_picture
from pipeline.inference.detector import Detections, Detector, Prepared
from pipeline.inference.merging import Found
from pipeline.inference.onnx_runtime import open_session

if TYPE_CHECKING:
    from onnx import ModelProto

THRESHOLDS = "conf", "iou", "max_detections"  # constants of the graph
_AS_IT_IS = Placement(np.ones(4), np.zeros(4))


def threshold_inputs(conf: float, iou: float, max_detections: int) -> dict[str, np.ndarray]:
    values = np.array([conf], np.float32), np.array([iou], np.float32), np.array([max_detections])
    return dict(zip(THRESHOLDS, values, strict=True))


def open_with_thresholds(model: "ModelProto", device: str) -> Any:
    """A session in which the graph's thresholds are inputs, so that evaluation can lower them."""
    from onnx.helper import make_tensor_value_info

    constants = (tensor for tensor in model.graph.initializer if tensor.name in THRESHOLDS)
    model.graph.input.extend(make_tensor_value_info(each.name, each.data_type, each.dims) for each in constants)
    return open_session(model.SerializeToString(), device)


@dataclass
class EndToEndDetector(Detector):
    predict: Any  # a session from `open_with_thresholds`

    @property
    def images_ahead(self) -> int:
        return 2

    def prepare_image(self, source: ImageSource, file: Path | None) -> Prepared:
        picture = load_picture(source, tones=self.card.tones)
        return Prepared([(picture.pixels, _AS_IT_IS)], 1, picture.size, file)

    def detect(self, images: Iterable[Prepared]) -> Iterator[Detections]:
        limit = MAX_DETECTIONS if self.skipped_classes else self.max_detections
        thresholds = threshold_inputs(self.conf, self.iou, limit)
        for image in images:
            ((pixels, _),) = image.canvases
            found = Found(*self.predict.run(None, {"image": pixels, **thresholds}))
            wanted = np.flatnonzero(~np.isin(found.classes, self.skipped_classes))[: self.max_detections]
            yield self._detections(image, Found(*(column[wanted] for column in found)))
