"""The Python way to predict: `Detector.load(path)(images)`."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image

from pipeline.config.checks import check_config
from pipeline.config.schema import MAX_DETECTIONS, Config, EvalConfig, ModelConfig, Precision, as_size
from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.imaging import boxes
from pipeline.imaging.drawing import draw_boxes
from pipeline.imaging.images import ImageSource, Placement, Size, fit, load_picture, on_canvas, resized
from pipeline.imaging.tiling import Tiling
from pipeline.imaging.tones import AS_STORED, Tones
from pipeline.inference.cpu_kernels import use_cpu_kernels
from pipeline.inference.cuda_graphs import GraphedPredict, Predict
from pipeline.inference.media import VideoFrame, images_in
from pipeline.inference.merging import Found, merge_tiles
from pipeline.inference.onnx_runtime import open_session, session_predict, traced_predict
from pipeline.inference.postprocess import Selected, select_detections
from pipeline.inference.predictor import Predictor
from pipeline.model.network import Network
from pipeline.model.shapes import check_size
from pipeline.model.specs import CustomBackbone
from pipeline.runtime.hardware import choose_device, choose_dtype
from pipeline.runtime.parallel import map_ahead, usable_cores
from pipeline.store.model_card import Card, ModelCard, model_path
from pipeline.store.model_file import load_model
from pipeline.store.onnx_card import OnnxCard, is_onnx_file, read_onnx

_GPU_DECODING_THREADS = 8


@dataclass(frozen=True)
class Detections:
    """What was found in one image, best first."""

    boxes: np.ndarray  # (N, 4) as x1, y1, x2, y2 in the pixels of the upright original
    scores: np.ndarray  # (N,)
    class_ids: np.ndarray  # (N,) as indices into `Detector.classes`
    names: list[str]
    file: Path | None = None  # when the image came from one
    frame: int | None = None  # in a video, counted from 0
    size: Size = (0, 0)  # of the upright original
    tones: Tones = dataclasses.field(default=AS_STORED, repr=False)

    def __len__(self) -> int:
        return len(self.names)

    def drawn_on(self, image: ImageSource) -> Image.Image:
        """The image that these came from, upright, with boxes, names and scores."""
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        return draw_boxes(load_picture(image, tones=self.tones).pixels, self.boxes, self.class_ids, captions)


@dataclass(frozen=True)
class Prepared:
    """An image as the network takes it: one canvas, or tiles that are cut as they are needed."""

    canvases: Iterable[tuple[np.ndarray, Placement]]
    count: int
    original_size: Size
    file: Path | None
    frame: int | None = None


@dataclass
class Detector:
    card: Card
    predict: Predict  # as `Predictor.predict`
    conf: float = 0.25
    iou: float = 0.45
    max_detections: int = MAX_DETECTIONS
    batch_size: int = 16
    skipped_classes: Sequence[int] = ()  # These then take no place among an image's detections.

    def __post_init__(self) -> None:
        if not (0 <= self.conf <= 1 and 0 <= self.iou <= 1):
            raise UserError(f"conf={self.conf} and iou={self.iou} must both be from 0 to 1. Change the one outside.")
        if min(self.max_detections, self.batch_size) < 1:
            raise UserError("max_detections and batch_size must both be at least 1. Raise the one below.")

    @classmethod
    def load(
        cls,
        path: str | Place,
        *,
        device: str = "auto",
        precision: Precision = "auto",
        conf: float = conf,
        iou: float = iou,
        max_detections: int = max_detections,
        batch_size: int = batch_size,
        size: int | Sequence[int] | None = None,
        tile_scale: float | None = None,
        tile_overlap: float | None = None,
        plugins: Collection[str] = (),
    ) -> "Detector":
        """Open a model file, one of our ONNX files, or a published model such as darknet/yolov3.

        `device` is auto, cpu, cuda or cuda:N; `precision` is auto, bf16, fp16 or fp32.
        `size`, `tile_scale` and `tile_overlap` replace the model's own. A `tile_scale` of 0 takes images whole.
        `plugins` names the module of a custom backbone, which the file alone cannot have imported.
        """
        file, options = model_path(path), (conf, iou, max_detections, batch_size)
        if is_onnx_file(file):
            return _load_onnx(file, str(device), precision, (size, tile_scale, tile_overlap), options)
        chosen = choose_device(str(device))
        dtype = choose_dtype(precision, chosen)
        card, network = load_model(file, plugins)
        card = overridden(card, size, tile_scale, tile_overlap)
        return cls(card, _fastest_predict(network, card.size, chosen, dtype), *options)

    @property
    def classes(self) -> list[str]:
        return self.card.classes

    @overload
    def __call__(self, images: ImageSource) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageSource]) -> list[Detections]: ...
    def __call__(self, images: ImageSource | Iterable[ImageSource]) -> Detections | list[Detections]:
        """A path, encoded bytes, RGB array or PIL image gives one result. Several of them give a list."""
        if _is_one_source(images):
            return next(self.detect([self.prepare(images)]))  # type: ignore[arg-type]
        if isinstance(images, Sized) and len(images) == 1:  # Starting a thread would only add to its wait.
            return list(self.detect(map(self.prepare, images_in(images))))  # type: ignore[arg-type]
        return list(self.stream(images))

    def stream(self, source: ImageSource | Iterable[ImageSource | VideoFrame]) -> Iterator[Detections]:
        """Results one by one, in order and in constant memory, for a video, a folder, an image or several of them."""
        images = images_in([source] if _is_one_source(source) else source)  # type: ignore[arg-type,list-item]
        return self.detect(map_ahead(self.prepare, images, self.decoding_threads, self.images_ahead))

    @property
    def decoding_threads(self) -> int:
        """Beside a GPU, torch's own threads are often limited to one, and have nothing to do."""
        return (
            min(usable_cores(), _GPU_DECODING_THREADS)
            if isinstance(self.predict, GraphedPredict)
            else torch.get_num_threads()
        )

    @property
    def images_ahead(self) -> int:
        """How many to prepare in advance. An image that is to be tiled waits at its full size."""
        return 2 if self.card.tiling else self.batch_size

    def prepare(self, source: ImageSource | VideoFrame) -> Prepared:
        if isinstance(source, VideoFrame):
            return dataclasses.replace(self.prepare(source.pixels), file=source.file, frame=source.number)
        return self.prepare_image(source, Path(source) if isinstance(source, str | Path) else None)

    def prepare_image(self, source: ImageSource, file: Path | None) -> Prepared:
        """Every kind of source is first decoded whole, so that all give the same boxes."""
        picture, size, tiling = load_picture(source, tones=self.card.tones), self.card.size, self.card.tiling
        if tiling is None:
            return Prepared([fit(picture, size, self.card.resize)], 1, picture.size, file)
        original, regions = picture.size, tiling.regions(picture.size, size)
        pixels = resized(picture, tiling.scaled(original))
        tiles = (on_canvas(pixels, original, (-left, -top), size) for left, top, _, _ in regions)
        return Prepared(tiles, len(regions), original, file)

    def detect(self, images: Iterable[Prepared]) -> Iterator[Detections]:
        canvases = ((image, *canvas) for image in images for canvas in image.canvases)
        parts: list[Found] = []
        regions: list[np.ndarray] = []
        while batch := list(itertools.islice(canvases, self.batch_size)):
            corners, scores = self.predict(torch.from_numpy(np.stack([canvas for _, canvas, _ in batch])))
            if self.skipped_classes:
                scores = scores.index_fill(2, torch.tensor(self.skipped_classes, device=scores.device), 0)
            selections = select_detections(corners, scores, self.conf, self.iou, self.max_detections)
            for (image, _, placement), selected in zip(batch, selections, strict=True):
                regions.append(
                    placement.to_original(np.array([0, 0, *self.card.size])).clip(0, image.original_size * 2)
                )
                parts.append(_in_original(selected, placement, regions[-1]))
                if len(parts) == image.count:
                    found = parts[0]
                    if len(parts) > 1:
                        found = merge_tiles(parts, np.array(regions), self.iou, self.max_detections)
                    yield self._detections(image, found)
                    parts, regions = [], []

    def _detections(self, image: Prepared, found: Found) -> Detections:
        names = [self.classes[index] for index in found.classes.tolist()]
        origin = image.file, image.frame, image.original_size, self.card.tones
        return Detections(found.corners.astype(np.float32), found.scores, found.classes, names, *origin)


def _in_original(selected: Selected, placement: Placement, region: np.ndarray) -> Found:
    found = Found(*(tensor.numpy() for tensor in selected))
    corners = boxes.clip(placement.to_original(found.corners), tuple(region))
    inside = (boxes.sizes(corners) > 0).all(axis=1)  # A box may lie wholly in the grey bars.
    return Found(corners[inside], found.scores[inside], found.classes[inside])


def _is_one_source(source: object) -> bool:
    return isinstance(source, ImageSource) and getattr(source, "ndim", 3) != 4


def _fastest_predict(network: Network, size: Size, device: torch.device, dtype: torch.dtype) -> Predict:
    predictor = Predictor(network, size, device, dtype)
    if device.type == "cuda":
        return GraphedPredict(predictor.predict, device)
    # A trace follows one way through the code, and the user's own backbone may have several.
    can_trace = dtype == torch.float32 and not isinstance(network.architecture.backbone, CustomBackbone)
    if can_trace and (traced := traced_predict(predictor, size)):
        return traced
    use_cpu_kernels(network, size, dtype)
    return predictor.predict


def _load_onnx(file: Place, device: str, precision: Precision, overrides: tuple, options: tuple) -> Detector:
    from pipeline.inference.end_to_end import EndToEndDetector, open_with_thresholds  # It builds on this module.

    choose_device(device)
    own, model = read_onnx(file)
    card = overridden(own, *overrides)
    if precision not in ("auto", own.precision) or card.size != own.size or (own.end_to_end and card != own):
        fixed = "precision, size and tiles" if own.end_to_end else "precision and size"
        raise UserError(f"The {fixed} of {file} are part of its graph. Leave them out, or export it again with them.")
    if card.end_to_end:
        return EndToEndDetector(card, open_with_thresholds(model, device), *options)
    return Detector(card, session_predict(open_session(model.SerializeToString(), device)), *options)


def overridden[Own: (ModelCard, OnnxCard)](
    card: Own, size: int | Sequence[int] | None, scale: float | None = None, overlap: float | None = None
) -> Own:
    sides = size if size is None or isinstance(size, int) else list(size)
    check_config(Config(eval=EvalConfig(size=sides, tile_scale=scale, tile_overlap=overlap)))
    if sides is not None:
        card = replace(card, size=as_size(sides))
        if isinstance(card, ModelCard):
            check_size(card.architecture, card.size, "size")
    own = card.tiling or Tiling(0, ModelConfig().tile_overlap)
    tiling = Tiling.of(own.scale if scale is None else scale, own.overlap if overlap is None else overlap)
    return replace(card, tiling=tiling)
