"""What one of our ONNX files says about itself, as JSON in its metadata."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

import msgspec

from pipeline.errors import UserError, missing_extra
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import read_bytes, require_version
from pipeline.imaging.images import PADDING, Resize, Size
from pipeline.imaging.tiling import Tiling
from pipeline.imaging.tones import AS_STORED, Tones

if TYPE_CHECKING:
    from onnx import ModelProto

VERSION = 1
_MAX_BYTES = 2**31  # protobuf's limit
_STEPS = [
    "Decode the whole image, and turn it upright by its EXIF tag.",
    "The target is `size` for stretch, round(side * min(size / sides)) for letterbox, and round(side * scale) for "
    "tiling. Sizes are width and height, and halves round to even.",
    "While both sides are at least twice the target's, resize to (width // 2, height // 2).",
    "Resize to the target. Each resizing is OpenCV's INTER_LINEAR on 8-bit pixels.",
    "Letterbox: paste at (size - target) // 2 on a canvas of `padding`.",
    "Tiling: along each axis, 1 + ceil(spare / (size * (1 - overlap))) tiles start at round(linspace(0, spare)), where "
    "spare is max(0, target - size). Paste each at the top left of a canvas of `padding`.",
]

OnnxPrecision = Literal["fp32", "fp16", "int8"]


class OnnxCard(msgspec.Struct, frozen=True):
    """As a `ModelCard`, with the graph in place of the architecture."""

    classes: list[str]
    category_ids: list[int]
    size: Size
    resize: Resize
    tiling: Tiling | None = None
    tones: Tones = AS_STORED
    precision: OnnxPrecision = "fp32"
    end_to_end: bool = False

    def as_metadata(self) -> dict[str, str]:
        preprocessing: dict[str, object] = {"size": self.size, "resize": self.resize, "padding": PADDING}
        preprocessing |= {"channels": "RGB", "divide_by": 255, **msgspec.to_builtins(self.tones), "steps": _STEPS}
        preprocessing |= {"tiling": self.tiling} if self.tiling else {}
        fields = {name: getattr(self, name) for name in ("classes", "category_ids", "precision", "end_to_end")}
        fields |= {"version": VERSION, "preprocessing": preprocessing}
        return {key: msgspec.json.encode(value).decode() for key, value in fields.items()}


def is_onnx_file(name: object) -> bool:
    return str(name).lower().endswith(".onnx")


def read_onnx(path: Place) -> tuple[OnnxCard, "ModelProto"]:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise missing_extra("An ONNX file", "onnx")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(read_bytes(path, _MAX_BYTES))
    except DecodeError:
        raise UserError(f"{path} is damaged, or is not an ONNX file. Copy it again.") from None
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        fields = {key: msgspec.json.decode(metadata[key]) for key in metadata.keys() & OnnxCard.__struct_fields__}
        preprocessing = msgspec.json.decode(metadata["preprocessing"], type=dict)
        require_version(int(metadata["version"]), VERSION, path)
        return msgspec.convert(fields | preprocessing | {"tones": preprocessing}, OnnxCard), model
    except (msgspec.MsgspecError, KeyError, ValueError):
        raise UserError(
            f"{path} is not one of our ONNX files: its metadata does not give our classes and preprocessing. "
            "Write one with yolov3 export."
        ) from None
