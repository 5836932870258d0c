"""What a folder of shards says about itself."""

from pathlib import Path

import msgspec

from pipeline.errors import UserError
from pipeline.files import read_json, require_version

VERSION = 1
MANIFEST = "manifest.json"
INDEX = "index.safetensors"


class Shard(msgspec.Struct):
    name: str
    images: int
    bytes: int
    sha256: str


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
    left_out: list[str]

    @property
    def file_names(self) -> set[str]:
        return {MANIFEST, INDEX, *(shard.name for shard in self.shards)}


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        splits = sorted(str(found.parent) for found in folder.glob(f"*/{MANIFEST}"))
        remedy = f"Name one split: {' or '.join(splits)}" if splits else "Make shards with: yolov3 shard DATASET OUT"
        cause = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {cause}. {remedy}.")
    require_version(read_json(path, _Versioned, "a shard manifest").version, VERSION, path)
    return read_json(path, Manifest, "a shard manifest")
