"""`yolov3 score`: a results file from any detector against COCO labels."""

import logging
from pathlib import Path
from typing import Any

from pipeline.config.checks import eval_settings
from pipeline.config.schema import EvalConfig
from pipeline.data.sources.coco import read_labels
from pipeline.data.validation import refuse_bad_labels
from pipeline.errors import UserError
from pipeline.evaluation.scene import Detection, Scene
from pipeline.evaluation.scoring import score_scene
from pipeline.evaluation.table import scores_text
from pipeline.filesystem.files import pretty_json, read_json

logger = logging.getLogger(__name__)


def score(labels: Path, results: Path, given: dict[str, Any], as_json: bool) -> None:
    settings = eval_settings(EvalConfig(), given)
    truth = read_labels(labels)
    refuse_bad_labels(truth)
    detections = read_json(results, list[Detection], "a COCO results file")
    for fault in truth.bad_labels:
        logger.warning(f"left out {fault}")
    named = {found.category_id for found in detections}
    if unknown := sorted(named.difference(truth.category_ids)):
        problem = f"{results} has category ids that {labels} lacks: {unknown[:10]}"
        if named <= set(range(len(truth.classes))):
            raise UserError(f"{problem}. They look like class indices. Write the labels' own category ids.")
        logger.warning(f"{problem}. They are not scored.")
    scores = score_scene(Scene.of(truth, detections), settings.scorer, settings.max_detections)
    if as_json:
        print(pretty_json(scores))
    else:
        print(scores_text(scores))
