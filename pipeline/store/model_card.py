"""What a model file says about itself. It is read from the file's header, with no torch and no weights."""

from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from pipeline.errors import UserError
from pipeline.files import require_version
from pipeline.images import Resize, Size
from pipeline.model import specs
from pipeline.model.shapes import check_size, output_shapes

VERSION = 1
SUFFIX = ".safetensors"


class ModelCard(msgspec.Struct, frozen=True):
    layers: specs.Layers  # with the anchors
    classes: list[str]
    category_ids: list[int]
    size: Size
    resize: Resize


class Header(msgspec.Struct, frozen=True):
    card: ModelCard
    sha256: str  # of the card and the weights together

    def as_metadata(self) -> dict[str, str]:
        card = {key: msgspec.json.encode(value).decode() for key, value in msgspec.structs.asdict(self.card).items()}
        return {"format": "pt", "version": str(VERSION), "sha256": self.sha256, **card}


def read_header(path: Path) -> Header:
    if not path.is_file():
        raise UserError(f"{path}: no such model file. Check the path.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if not metadata.keys() >= {"version", "layers"}:
            raise ValueError("it has no description of a network")
        require_version(int(metadata["version"]), VERSION, path)
        fields = {key: msgspec.json.decode(metadata[key]) for key in ModelCard.__struct_fields__}
        header = Header(msgspec.convert(fields, ModelCard), metadata["sha256"])
        _check(header.card, path)
    except (SafetensorError, msgspec.MsgspecError, KeyError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged or not one of our model files: {error}. Copy it again, "
            "or convert Darknet files with yolov3 import."
        ) from None
    return header


def _check(card: ModelCard, path: Path) -> None:
    counts = {head.classes for head in specs.heads(card.layers).values()}
    if counts != {len(card.classes)} or len(card.classes) != len(card.category_ids):
        raise ValueError("its heads do not fit its classes")
    check_size(card.layers, card.size, str(path))
    output_shapes(card.layers, card.size)
