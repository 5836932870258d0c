"""Which results of a run still hold. A result names what it measured, so a change to any of that voids it."""

from pathlib import Path
from typing import Any

from pipeline.config.schema import EvalConfig
from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.store.model_card import read_header

VERSION = 1
METRICS = "metrics.json"
DETECTIONS = "detections.json"


def conditions(model: Path, data_fingerprint: str, settings: EvalConfig) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model_sha256": read_header(model).sha256,
        "data_fingerprint": data_fingerprint,
        "conf": settings.conf,
        "iou": settings.iou,
        "max_detections": settings.max_detections,
    }


def standing_result(folder: Path, wanted: dict[str, Any]) -> dict[str, Any] | None:
    """The result in a folder, if it was measured under these conditions."""
    try:
        result = read_json(folder / METRICS, dict, "a result")
    except UserError:
        return None
    return result if all(result.get(key) == value for key, value in wanted.items()) else None
