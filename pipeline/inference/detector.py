"""The Python way to predict: `Detector.load(path)(images)`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline import boxes
from pipeline.config.schema import Precision
from pipeline.drawing import draw_boxes
from pipeline.errors import UserError
from pipeline.images import ImageSource, Placement, Size, fit, load_picture
from pipeline.inference.cpu_kernels import use_cpu_kernels
from pipeline.inference.postprocess import select_detections
from pipeline.inference.predictor import Predictor
from pipeline.parallel import map_ahead
from pipeline.runtime.hardware import choose_device, choose_dtype
from pipeline.store.model_card import ModelCard
from pipeline.store.model_file import load_model


@dataclass(frozen=True)
class Detections:
    """What was found in one image, best first."""

    boxes: np.ndarray  # (N, 4) as x1, y1, x2, y2 in the pixels of the upright original
    scores: np.ndarray  # (N,)
    class_ids: np.ndarray  # (N,) as indices into `Detector.classes`
    names: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def drawn_on(self, image: ImageSource) -> Image.Image:
        """The image that these came from, upright, with boxes, names and scores."""
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        return draw_boxes(load_picture(image).pixels, self.boxes, self.class_ids, captions)


@dataclass(frozen=True)
class Prepared:
    canvas: np.ndarray
    placement: Placement
    original_size: Size


@dataclass
class Detector:
    card: ModelCard
    predict: Callable[[Tensor], tuple[Tensor, Tensor]]  # as `Predictor.predict`
    conf: float = 0.25
    iou: float = 0.45
    max_detections: int = 300
    batch_size: int = 16

    def __post_init__(self) -> None:
        if not (0 <= self.conf <= 1 and 0 <= self.iou <= 1):
            raise UserError(f"conf={self.conf} and iou={self.iou} must both be from 0 to 1. Change the one outside.")
        if min(self.max_detections, self.batch_size) < 1:
            raise UserError("max_detections and batch_size must both be at least 1. Raise the one below.")

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        device: str = "auto",
        precision: Precision = "auto",
        conf: float = conf,
        iou: float = iou,
        max_detections: int = max_detections,
        batch_size: int = batch_size,
    ) -> "Detector":
        """Open a model file. `device` is auto, cpu, cuda or cuda:N; `precision` is auto, bf16, fp16 or fp32."""
        chosen = choose_device(str(device))
        dtype = choose_dtype(precision, chosen)
        card, network = load_model(Path(path))
        predictor = Predictor(network, card.size, chosen, dtype)
        if chosen.type == "cpu":
            use_cpu_kernels(network, card.size, dtype)
        return cls(card, predictor.predict, conf, iou, max_detections, batch_size)

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @overload
    def __call__(self, images: ImageSource) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageSource]) -> list[Detections]: ...
    def __call__(self, images: ImageSource | Iterable[ImageSource]) -> Detections | list[Detections]:
        """A path, encoded bytes, RGB array or PIL image gives one result. Several of them give a list."""
        if isinstance(images, ImageSource) and getattr(images, "ndim", 3) != 4:
            return next(self.detect([self.prepare(images)]))
        return list(self.stream(images))  # type: ignore[arg-type]

    def stream(self, images: Iterable[ImageSource]) -> Iterator[Detections]:
        """Results one by one, in order, holding two batches at most."""
        if isinstance(images, Sized) and len(images) == 1:  # Starting a thread would only add to its wait.
            return self.detect(map(self.prepare, images))
        return self.detect(map_ahead(self.prepare, images, torch.get_num_threads(), ahead=self.batch_size))

    def prepare(self, image: ImageSource) -> Prepared:
        picture = load_picture(image, self.card.size, self.card.resize)
        return Prepared(*fit(picture, self.card.size, self.card.resize), picture.size)

    def detect(self, images: Iterable[Prepared]) -> Iterator[Detections]:
        remaining = iter(images)
        while batch := list(itertools.islice(remaining, self.batch_size)):
            all_corners, all_scores = self.predict(torch.from_numpy(np.stack([image.canvas for image in batch])))
            for image, corners, scores in zip(batch, all_corners, all_scores, strict=True):
                selected = select_detections(corners, scores, self.conf, self.iou, self.max_detections)
                yield self._in_original(image, *(tensor.cpu().numpy() for tensor in selected))

    def _in_original(self, image: Prepared, corners: np.ndarray, scores: np.ndarray, classes: np.ndarray) -> Detections:
        corners = boxes.clip(image.placement.to_original(corners), (0, 0, *image.original_size))
        inside = (boxes.sizes(corners) > 0).all(axis=1)  # A box may lie wholly in the grey bars.
        names = [self.classes[index] for index in classes[inside].tolist()]
        return Detections(corners[inside].astype(np.float32), scores[inside], classes[inside], names)
