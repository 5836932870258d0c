"""`yolov3 download`, which `make data` runs: COCO 2017, fetched, verified and sharded."""

from pathlib import Path

from pipeline.data import download
from pipeline.data.sharding import shard
from pipeline.filesystem.locks import locked


def download_coco(dataset: Path, out: str, mirror: str | None) -> None:
    with locked(dataset / ".lock", wait=True):
        for archive in download.COCO_2017:
            download.fetch(archive, mirror or download.COCO_SITE, dataset)
    shard(dataset, out)
