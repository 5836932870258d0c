"""Darknet's published COCO detectors by name: fetched from their publishers once, checked, and kept as model files."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from pipeline.data.coco_classes import COCO_CLASSES
from pipeline.data.download import download
from pipeline.errors import UserError, did_you_mean
from pipeline.filesystem.files import cache_dir, file_sha256
from pipeline.filesystem.locks import locked
from pipeline.filesystem.urls import without_secrets
from pipeline.imaging.images import Resize

PREFIX = "darknet/"
_REDMON = "https://data.pjreddie.com/files"
_YOLO_FASTEST = (
    "https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70/"
    "ModelZoo/yolo-fastest-1.1_coco"
)


class File(NamedTuple):
    name: str
    bytes: int
    sha256: str


class Published(NamedTuple):
    site: str
    weights: File
    cfg: File | None  # None for the built-in network of the same name
    side: int
    resize: Resize = "letterbox"
    finest_mask: tuple[int, ...] | None = None


MODELS = {
    "darknet/yolov3": Published(
        _REDMON,
        File("yolov3.weights", 248_007_048, "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297"),
        None,
        608,
    ),
    "darknet/yolov3-spp": Published(
        _REDMON,
        File("yolov3-spp.weights", 252_209_544, "87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4"),
        None,
        608,
    ),
    "darknet/yolov3-tiny": Published(
        _REDMON,
        File("yolov3-tiny.weights", 35_434_956, "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c"),
        None,
        416,
        finest_mask=(1, 2, 3),  # The weights were trained so, and the cfg was changed later (pjreddie/darknet #851).
    ),
    "darknet/yolo-fastest": Published(
        _YOLO_FASTEST,
        File("yolo-fastest-1.1.weights", 1_384_268, "1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890"),
        File("yolo-fastest-1.1.cfg", 9_685, "f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70"),
        320,
        "stretch",
    ),
}


def is_published(name: str) -> bool:
    """Or meant to be. A file in the user's own `darknet` folder has a suffix."""
    return name.startswith(PREFIX) and "." not in name and not Path(name).exists()


def published_model(name: str) -> Path:
    if name not in MODELS:
        raise UserError(f"There is no published model {name}.{did_you_mean(name, MODELS)} Use {', '.join(MODELS)}.")
    path = cache_dir() / f"{name}.safetensors"
    if not path.exists():
        with locked(cache_dir() / ".darknet.lock", wait=True):  # The ranks of a node all ask at once.
            if not path.exists():
                _convert(name, path)
    return path


def _convert(name: str, path: Path) -> None:
    from msgspec.structs import replace

    from pipeline.model.builtins import BUILT_INS
    from pipeline.model.darknet.cfg import Cfg, read_cfg
    from pipeline.store.model_file import save_darknet_model  # Only this needs torch.

    model = MODELS[name]
    with tempfile.TemporaryDirectory(prefix="yolov3-") as scratch:
        fetched = [_fetch(model.site, file, path.parent, Path(scratch)) for file in (model.weights, model.cfg) if file]
        layers = read_cfg(fetched[1]).layers if model.cfg else BUILT_INS[name.removeprefix(PREFIX)]()
        if model.finest_mask:
            layers = *layers[:-1], replace(layers[-1], mask=model.finest_mask)
        cfg = Cfg(layers, (model.side, model.side), model.resize)
        save_darknet_model(path, cfg, fetched[0], list(COCO_CLASSES.values()), list(COCO_CLASSES))


def _fetch(site: str, file: File, cache: Path, scratch: Path) -> Path:
    """A copy that the user has put in the cache comes first."""
    url, by_hand = f"{(os.environ.get('YOLOV3_MIRROR') or site).rstrip('/')}/{file.name}", cache / file.name
    remedy = f"Name another site in YOLOV3_MIRROR, or get the file elsewhere and put it at {by_hand}"
    if by_hand.exists():
        origin, path = str(by_hand), by_hand
    else:
        origin, path = without_secrets(url), scratch / file.name
        download(url, path, file.bytes, remedy)
    if file_sha256(path) != file.sha256:
        raise UserError(f"{origin} is not the published file, whose SHA-256 is {file.sha256}. {remedy}")
    return path
