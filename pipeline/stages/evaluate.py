"""`yolov3 eval`: score one model file, or every model of a run that has no standing result."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config.schema import EvalConfig
from pipeline.data.shard_reader import ShardSet, open_validation
from pipeline.data.storage import Folder
from pipeline.errors import UserError
from pipeline.evaluation.pending import DETECTIONS, METRICS, conditions, standing_result
from pipeline.evaluation.table import as_text, print_scores
from pipeline.files import copy_file, write_bytes, write_json
from pipeline.locks import locked
from pipeline.store.model_card import read_header
from pipeline.store.run_folder import RunFolder, content_name


def evaluate_file(model: Path, data: str, out: Path, settings: EvalConfig, device: str) -> None:
    _evaluate(model, ShardSet(Folder(data)), out, settings, device)


def _evaluate(model: Path, shards: ShardSet, out: Path, settings: EvalConfig, device: str) -> dict[str, Any]:
    # Imported here, so that a run with nothing to score is answered without torch.
    from pipeline.evaluation.evaluator import detect_all
    from pipeline.evaluation.scoring import score_detections
    from pipeline.inference.detector import Detector
    from pipeline.runtime.hardware import keep_freed_memory

    keep_freed_memory()
    measured = conditions(model, shards.fingerprint, settings)
    detector = Detector.load(
        model,
        device=device,
        precision=settings.precision,
        conf=settings.conf,
        iou=settings.iou,
        max_detections=settings.max_detections,
        batch_size=settings.batch_size,
    )
    truth, detections = detect_all(detector, shards)
    result = score_detections(truth, detections, settings.scorer, settings.max_detections) | measured
    write_bytes(out / DETECTIONS, msgspec.json.encode(detections))
    write_json(out / METRICS, result)  # Last, since it marks the model as scored.
    print(f"{model} on {len(shards):,} images")
    print_scores(result)
    return result


def evaluate_run(run: RunFolder, settings: EvalConfig, moved_data: str | None, device: str) -> int:
    """A damaged model is reported, the others are still scored, and the exit status is then 1."""
    shards, results, status = _validation_shards(run, moved_data), {}, 0
    with locked(run.evaluator_lock, wait=True):
        for step in run.model_steps():
            model, out = run.model_file(step), run.result_dir(step)
            try:
                standing = standing_result(out, conditions(model, shards.fingerprint, settings))
                results[step] = standing or _evaluate(model, shards, out, settings, device)
            except UserError as error:
                print(f"error: {error}", file=sys.stderr)
                status = 1
        if results:
            _choose_best(run, results)
        elif not status:
            print(f"{run.path} has published no model yet.")
    return status


def _validation_shards(run: RunFolder, moved_data: str | None) -> ShardSet:
    config, provenance = run.read_config()
    if not moved_data:
        return open_validation(config.data)
    shards = open_validation(dataclasses.replace(config.data, **{"val" if config.data.val else "train": moved_data}))  # type: ignore[arg-type]
    if content_name(shards.fingerprint) != provenance.inputs["data.val"]:
        raise UserError(f"{shards.folder} is not the data of {run.path}. For other data, name a model file and --out.")
    return shards


def _choose_best(run: RunFolder, results: dict[int, dict[str, Any]]) -> None:
    step = max(results, key=lambda step: (results[step]["AP"] or 0, step))
    best, result = run.model_file("best"), results[step]
    try:
        is_current = read_header(best).sha256 == result["model_sha256"]
    except UserError:
        is_current = False
    if not is_current:
        copy_file(run.model_file(step), best)
    print(f"Best: AP {as_text(result['AP'])}, AP50 {as_text(result['AP50'])} at step {step}")
    print(f"  model    {best}\n  results  {run.result_dir(step) / METRICS}")
