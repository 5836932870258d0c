"""What a folder of shards says about itself."""

from typing import Annotated

import msgspec

from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.filesystem.files import parse_json, require_version

VERSION = 1
MANIFEST = "manifest.json"
INDEX = "index.safetensors"
FINDINGS = "findings.json"


class DamagedShards(UserError):
    """Shards that are missing, cut short or altered."""


class Shard(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.tar$")]  # Both become paths, and may come from a server.
    images: int
    bytes: int
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class Manifest(msgspec.Struct):
    version: int
    images: int
    boxes: int  # those that training uses: no crowd, and none that clipping leaves without area
    classes: list[str]
    category_ids: list[int]
    shards: list[Shard]
    index_sha256: str
    fingerprint: str  # of the content
    source_stamp: str  # of the files that it was made from

    @property
    def class_of_category(self) -> dict[int, int]:
        return {category: index for index, category in enumerate(self.category_ids)}

    @property
    def file_names(self) -> set[str]:
        return {MANIFEST, INDEX, FINDINGS, *(shard.name for shard in self.shards)}


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(folder: Folder) -> Manifest:
    try:
        content = folder.read(MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        splits = [str(folder / name) for name in ("train", "val", "test") if (folder / name).has(MANIFEST)]
        remedy = f"Name one split: {' or '.join(splits)}" if splits else "Make shards with: yolov3 shard DATASET OUT"
        raise DamagedShards(f"{folder} has no {MANIFEST}. {remedy}.") from None
    origin = folder / MANIFEST
    require_version(parse_json(content, _Versioned, origin, "a shard manifest").version, VERSION, origin)
    return parse_json(content, Manifest, origin, "a shard manifest")
