"""What a model file says about itself. It is read from the file's header, with no torch and no weights."""

from collections.abc import Collection
from typing import Any

import msgspec

from pipeline.config.plugins import module_of
from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place, place
from pipeline.filesystem.files import file_sha256, file_size, read_span, require_version
from pipeline.imaging.images import Resize, Size
from pipeline.imaging.tiling import Tiling
from pipeline.imaging.tones import AS_STORED, Tones
from pipeline.model import specs
from pipeline.model.darknet.parts import Origins
from pipeline.model.shapes import check_size
from pipeline.store import version_1
from pipeline.store.onnx_card import OnnxCard, is_onnx_file, read_onnx
from pipeline.store.published import is_published, published_model

VERSION = 2
SUFFIX = ".safetensors"
_MAX_HEADER_BYTES = 10**8  # safetensors' own limit


class ModelCard(msgspec.Struct, frozen=True):
    architecture: specs.Architecture  # with any anchors
    classes: list[str]
    category_ids: list[int]
    size: Size
    resize: Resize
    tiling: Tiling | None = None
    tones: Tones = AS_STORED


class Header(msgspec.Struct, frozen=True):
    card: ModelCard
    sha256: str  # of the card and the weights together
    origins: Origins | None = None  # of a version 1 file, whose tensors need new names

    def as_metadata(self) -> dict[str, str]:
        card = {key: msgspec.json.encode(value).decode() for key, value in msgspec.structs.asdict(self.card).items()}
        return {"format": "pt", "version": str(VERSION), "sha256": self.sha256, **card}


Card = ModelCard | OnnxCard


def is_model_file(name: str) -> bool:
    return name.lower().endswith(SUFFIX) or is_published(name)


def model_path(name: str | Place) -> Place:
    """A published model is fetched, if it is not in the cache yet."""
    return published_model(str(name)) if is_published(str(name)) else place(name)


def identify(path: Place) -> tuple[Card, str]:
    """The card and the hash of a model file or an ONNX file."""
    if is_onnx_file(path):
        return read_onnx(path)[0], file_sha256(path)
    header = read_header(path)
    return header.card, header.sha256


def require_plugin(card: ModelCard, plugins: Collection[str], origin: object) -> None:
    """A file may name code, but only the user may have it imported."""
    backbone = card.architecture.backbone
    if isinstance(backbone, specs.CustomBackbone) and (module := module_of(backbone.path)) not in plugins:
        raise UserError(
            f"{origin} needs the backbone {backbone.path!r}, and a file alone never causes an import. "
            f"If you trust that code, pass --plugin {module}, or in Python plugins=[{module!r}]."
        )


def parse_card(fields: dict[str, Any], version: int) -> tuple[ModelCard, Origins | None]:
    origins = None
    if version == 1:
        architecture, origins = version_1.split_layer_list(fields["layers"])
        fields = fields | {"architecture": architecture}
    return msgspec.convert(fields, ModelCard), origins


def read_header(path: Place) -> Header:
    if (size := file_size(path)) is None:
        raise UserError(f"{path}: no such model file. Check the path.")
    if is_onnx_file(path):
        raise UserError(f"{path}: only eval, predict and Detector take an ONNX file. Name the {SUFFIX} file here.")
    try:
        metadata = _read_metadata(path, size)
        if not metadata.keys() >= {"version", "classes"}:
            raise ValueError("it has no description of a network")
        require_version(version := int(metadata["version"]), VERSION, path)
        fields = {key: msgspec.json.decode(metadata[key]) for key in metadata.keys() - {"format", "sha256"}}
        card, origins = parse_card(fields, version)
        if not card.architecture.head.classes == len(card.classes) == len(card.category_ids):
            raise ValueError("its head does not fit its classes")
        check_size(card.architecture, card.size, str(path))
        return Header(card, metadata["sha256"], origins)
    except (msgspec.MsgspecError, LookupError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged or not one of our model files: {error}. Copy it again, "
            "or convert Darknet files with yolov3 import."
        ) from None


class _HeaderPart(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


def _read_metadata(path: Place, size: int) -> dict[str, str]:
    """safetensors' own reader would need the whole of a remote file. The header is its length, and then JSON."""
    length = int.from_bytes(read_span(path, range(8)), "little") if size else 0
    if not 0 < length <= min(_MAX_HEADER_BYTES, size - 8):
        raise ValueError("it does not start with a safetensors header")
    header = msgspec.json.decode(read_span(path, range(8, 8 + length)), type=dict)
    metadata = msgspec.convert(header.pop("__metadata__", {}), dict[str, str])
    tensors = msgspec.convert(list(header.values()), list[_HeaderPart])
    if 8 + length + max((tensor.data_offsets[1] for tensor in tensors), default=0) != size:
        raise ValueError("its length is not that of its tensors")
    return metadata
