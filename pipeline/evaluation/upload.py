"""What an evaluator sends to W&B. Images and weights go only when the config asks."""

from contextlib import ExitStack
from typing import Any

from pipeline.config.schema import TrackingConfig
from pipeline.evaluation.diagnosis import LEVELS, Box, read_diagnosis
from pipeline.filesystem.buckets import Place
from pipeline.filesystem.files import fingerprint, local_copy
from pipeline.store.results import Result, best_step, figures
from pipeline.store.run_folder import RunFolder
from pipeline.tracking.metrics_log import Row

_SENT = "results_sent"  # a key of the W&B run's summary
_CURVE_STRIDE = 5  # 21 points a class keep 1,000 classes well inside a table's limit of rows.


def scalars(step: int, result: Result) -> Row:
    return {"step": step} | {name: value for name, value in figures(result).items() if value is not None}


def send_results(
    run: RunFolder, results: dict[int, Result], new_steps: list[int], tracking: TrackingConfig, wandb_run: Any
) -> int:
    """Log those that W&B lacks, and give their count. An offline segment cannot ask, so it takes only the new ones."""
    names, summary = {step: f"{step}-{fingerprint(result)[:8]}" for step, result in results.items()}, wandb_run.summary
    sent = list(summary.get(_SENT, []))
    if not sent and summary.get("AP") is not None:  # Release 0.1.0 kept no list.
        sent = [name for step, name in names.items() if step <= summary.get("step", 0)]
    steps = new_steps if wandb_run.offline else [step for step in results if names[step] not in sent]
    for step in steps:
        wandb_run.log(scalars(step, results[step]))
        _log_details(step, results[step], run.result_dir(step), tracking, wandb_run)
        summary[_SENT] = sent = [*sent, names[step]]
    if tracking.upload_model and (best := best_step(results)) in steps:
        _log_model(run.model_file(best), best, results[best], wandb_run)
    return len(steps)


def _log_details(step: int, result: Result, folder: Place, tracking: TrackingConfig, wandb_run: Any) -> None:
    import wandb

    diagnosis = read_diagnosis(folder)
    points = [
        [name, recall, precision]
        for name, curve in diagnosis.precisions.items()
        for recall, precision in list(zip(LEVELS.round(2).tolist(), curve, strict=True))[::_CURVE_STRIDE]
    ]
    curves = wandb.Table(["class", "recall", "precision"], points)
    details: dict[str, Any] = {
        "step": step,
        "per_class": wandb.Table(["class", "AP"], [list(pair) for pair in result["per_class"].items()]),
        "precision_recall": wandb.plot.line(curves, "recall", "precision", "class", "Precision and recall at IoU 0.5"),
    }
    labels = dict(enumerate(diagnosis.classes))
    with ExitStack() as copies:
        if tracking.upload_images and diagnosis.worst:
            details["worst_images"] = [
                wandb.Image(
                    str(copies.enter_context(local_copy(folder / image.picture))),
                    caption=image.file_name,
                    boxes={
                        kind: {"box_data": list(map(_overlay, boxes)), "class_labels": labels}
                        for kind, boxes in (("labelled", image.truth), ("predicted", image.predicted))
                    },
                )
                for image in diagnosis.worst
            ]
        wandb_run.log(details)


def _log_model(model: Place, step: int, result: Result, wandb_run: Any) -> None:
    import wandb

    artifact = wandb.Artifact(f"model-{wandb_run.id}", "model", metadata=scalars(step, result))
    with local_copy(model) as file:
        artifact.add_file(str(file), "model.safetensors")
    wandb_run.log_artifact(artifact, aliases=["best", f"step-{step}"])


def _overlay(box: Box) -> dict[str, Any]:
    position = dict(zip(("minX", "minY", "maxX", "maxY"), box.corners, strict=True))
    scores = {} if box.score is None else {"scores": {"confidence": box.score}}
    return {"position": position, "domain": "pixel", "class_id": box.class_index, **scores}
