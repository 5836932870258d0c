"""`yolov3 score`: a results file from any detector against COCO labels."""

import logging
from pathlib import Path
from typing import Any

from pipeline.config.checks import eval_settings
from pipeline.config.schema import EvalConfig
from pipeline.data.sources.coco import read_labels
from pipeline.data.validation import refuse_bad_labels
from pipeline.errors import UserError
from pipeline.evaluation.foreign_results import read_results
from pipeline.evaluation.scene import Scene
from pipeline.evaluation.scoring import score_scene
from pipeline.evaluation.table import scores_text
from pipeline.filesystem.files import pretty_json

logger = logging.getLogger(__name__)


def score(labels: Path, results: Path, given: dict[str, Any], as_json: bool) -> None:
    settings = eval_settings(EvalConfig(), given)
    truth = read_labels(labels)
    refuse_bad_labels(truth)
    if truth.sizes == "relative":
        raise UserError(f"{labels} has boxes as fractions, and not the size of each image. Add width and height.")
    for note in truth.notes:
        logger.warning(f"{labels}: {note}")
    detections = read_results(results, truth)
    for fault in truth.bad_labels:
        logger.warning(f"left out {fault}")
    scores = score_scene(Scene.of(truth, detections), settings.scorer, settings.max_detections)
    if as_json:
        print(pretty_json(scores))
    else:
        print(scores_text(scores))
