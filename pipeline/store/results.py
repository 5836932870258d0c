"""The results in a run folder. Each names what it measured, so a change to any of that voids it."""

import contextlib
import re
from typing import Any

from pipeline.config.schema import AUTO, EvalConfig
from pipeline.data.classes import describe_classes
from pipeline.errors import UserError
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import fingerprint, read_json
from pipeline.store.model_card import read_header
from pipeline.store.run_folder import METRICS, RunFolder

VERSION = 1
DETECTIONS, DIAGNOSIS = "detections.json", "diagnosis.json"

Result = dict[str, Any]


def conditions(data_fingerprint: str, settings: EvalConfig) -> Result:
    names = "conf", "iou", "max_detections", "size", "tile_scale", "tile_overlap"
    given = {
        "data_fingerprint": data_fingerprint,
        "precision": None if settings.precision == AUTO else settings.precision,
    }
    return given | {name: getattr(settings, name) for name in names}


def variant_name(measured: Result, own: Result) -> str:
    """How some conditions differ from a run's own, as `conf=0.5,size=640x480`. Empty if they do not."""

    def text(key: str, value: Any) -> str:
        if key == "data_fingerprint":
            return f"data={fingerprint(value)[:8]}"
        return f"{key}=" + re.sub(r"[^\w.+-]+", "x", AUTO if value is None else str(value).strip("[]"))

    return ",".join(text(key, measured.get(key)) for key in own if measured.get(key) != own[key])


def of_model(model: Place) -> Result:
    return of_hash(read_header(model).sha256)


def of_hash(sha256: str) -> Result:
    return {"version": VERSION, "model_sha256": sha256}


def standing_result(folder: Place, wanted: Result) -> Result | None:
    """The result in a folder, if it was measured under these conditions."""
    try:
        result = read_json(folder / METRICS, dict, "a result")
    except (UserError, FileNotFoundError):
        return None
    return result if all(result.get(key) == value for key, value in wanted.items()) else None


def run_results(run: RunFolder, under: Result | None = None) -> dict[int, Result]:
    """By step, those that describe the model which is there now. `under` narrows them to certain conditions."""
    results = {}
    for step in run.model_steps():
        with contextlib.suppress(UserError):
            if result := standing_result(run.result_dir(step), (under or {}) | of_model(run.model_file(step))):
                results[step] = result
    return results


def best_step(results: dict[int, Result]) -> int:
    return max(results, key=lambda step: (results[step]["AP"] or 0, step))


def figures(result: Result) -> dict[str, float | None]:
    """COCO's twelve."""
    return {name: value for name, value in result.items() if name.startswith(("AP", "AR"))}


def as_text(figure: float | None) -> str:
    return "absent" if figure is None else f"{figure:.4f}"


def interval_text(result: Result) -> str:
    """Results of release 0.1.0 have no interval."""
    return " (95% interval {:.3f} to {:.3f})".format(*ends) if (ends := result.get("interval")) else ""


def unshared_text(result: Result) -> str:
    sides = {"the model": result.get("only_in_model"), "the data": result.get("only_in_data")}
    parts = [f"Only {side} has {describe_classes(names)}." for side, names in sides.items() if names]
    return " ".join(["The figures are over the classes that the model and the data share.", *parts]) if parts else ""
